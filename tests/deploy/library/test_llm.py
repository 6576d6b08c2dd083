"""The Python API on an engine whose answers repeat their prompts."""

import ast
import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

import baton
from baton import LLM, AsyncLLM, Logprob, SamplingParams, StructuredOutputsParams, TokensPrompt
from baton.common.messages import Error
from baton.deploy import library
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.library.settings import config_of
from baton.router.dispatch.holding import ABORTED
from benchmarks.harness.checkpoints import EOS
from tests.router.front.fake import until

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def llm(echo):
    with LLM("tiny", max_num_seqs=8) as llm:
        yield llm


def answer(llm, prompt, **params):
    (output,) = llm.generate(prompt, SamplingParams(**params), use_tqdm=False)
    return output.outputs[0]


def test_importing_the_package_imports_nothing_else():
    program = "import sys; known = set(sys.modules); import baton; print(*set(sys.modules) - known)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"baton"}
    assert [name for name in imported if name.startswith("baton.")] == []


def test_checkers_see_the_names_that_programs_do():
    stub = ast.parse(Path(baton.__file__).with_suffix(".pyi").read_text())
    typed = {alias.asname for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert typed == set(baton.__all__) == set(library.__all__)


def test_keywords_mean_what_the_flags_do(tmp_path):
    (file := tmp_path / "baton.yaml").write_text("page-size: 8\nseed: 1\n")
    flags = "m --tp 2 --max-model-len 4k --dtype half --seed 0 --no-enable-prefix-caching --log-level warning"
    keywords = {"tensor_parallel_size": 2, "max_model_len": 4000, "dtype": "half", "seed": np.int64(0)}
    keywords |= {"enable_prefix_caching": False, "trust_remote_code": True, "quantization": None, "hf_token": None}
    keywords |= {"enable_sleep_mode": True, "enable_memory_saver": True}
    keywords |= {"model": Path("m"), "config": file, "override_generation_config": {"top_k": 3}}
    flags = [*flags.split(), "--config", str(file), "--override-generation-config", '{"top_k": 3}']
    assert config_of(keywords) == parse_serve_args(flags)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"max_model_length": 8}, "the nearest is 'max_model_len'"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size should be greater"),
        ({"enable_lora": True}, "Baton has no LoRA"),
    ],
)
def test_a_bad_keyword_is_named_before_anything_starts(echo, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        LLM("tiny", **keywords)
    assert echo.configs == []


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"top_p": float("nan")},
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"logprobs": 65},
        {"output_kind": "all"},
        {"structured_outputs": StructuredOutputsParams()},
    ],
)
def test_a_bad_parameter_is_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


def test_more_prompts_than_the_engine_has_room_for_come_back_in_order(llm, echo, capsys):
    echo.most_running = 12
    prompts = [[10 + number % 200, 10 + number // 200] for number in range(300)]
    outputs = llm.generate(prompts, [SamplingParams(max_tokens=2 + number % 2) for number in range(300)])
    assert [output.outputs[0].token_ids[:2] for output in outputs] == prompts
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 3] * 150
    assert len(echo.prompts) == 300
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    "prompts",
    [
        [40, 41],
        [(40, 41)],
        np.array([40, 41]),
        np.array([[40, 41]]),
        [np.array([40, 41])],
        [np.int64(40), np.int64(41)],
    ],
)
def test_token_ids_come_in_any_container(llm, prompts):
    assert answer(llm, prompts, max_tokens=np.int32(3), top_p=np.float64(1)).token_ids == [40, 41, 40]


def test_outputs_have_vllms_shape(llm, echo):
    params = SamplingParams(n=2, max_tokens=2, logprobs=2, prompt_logprobs=0, logit_bias={7: 1.0})
    text, tokens = llm.generate(["Hello there", TokensPrompt(prompt_token_ids=[40, 50], cache_salt="s")], params)
    label = echo.service.tokenizer.label
    assert (text.request_id, text.prompt, text.finished) == ("0", "Hello there", True)
    assert text.prompt_token_ids == echo.service.tokenizer.encode("Hello there")
    assert (tokens.prompt, tokens.prompt_logprobs) == (None, [None, {50: Logprob(-1.0, None, label(50))}])
    assert [choice.index for choice in tokens.outputs] == [0, 1]
    choice = tokens.outputs[1]
    assert (choice.text, choice.cumulative_logprob, choice.finish_reason) == (label(40) + label(50), -2.0, "length")
    assert list(choice.logprobs[0].items()) == [(40, Logprob(-1.0, 2, label(40))), (41, Logprob(-0.5, 1, label(41)))]
    assert [(each.cache_salt, each.sampling.logit_bias) for each in echo.prompts] == [
        ("", ((7, 1.0),)),
        ("s", ((7, 1.0),)),
    ]
    plain = answer(llm, "Hello", detokenize=False)
    assert (plain.text, len(plain.token_ids), plain.logprobs, plain.cumulative_logprob) == ("", 16, None, None)
    assert llm.generate([]) == []


def test_an_answer_says_why_it_ended(llm):
    def ending(choice):
        return choice.token_ids, choice.finish_reason, choice.stop_reason

    assert ending(answer(llm, [40, EOS])) == ([40, EOS], "stop", None)
    assert ending(answer(llm, [40, 41], stop_token_ids=[41])) == ([40, 41], "stop", 41)
    stopped = answer(llm, "one two", stop=("two",))
    assert (stopped.text, stopped.stop_reason) == ("one ", "two")
    for max_tokens in (None, 10**6):
        assert ending(answer(llm, [40] * 250, max_tokens=max_tokens)) == ([40] * 6, "length", None)


def test_the_models_defaults_apply_only_without_sampling_params(llm, echo):
    echo.service.defaults.temperature = 0.25
    llm.generate("Hi")
    llm.generate("Hi", SamplingParams())
    assert [(each.sampling.temperature, each.sampling.max_tokens) for each in echo.prompts] == [(0.25, 16), (1.0, 16)]


def test_the_seed_repeats_a_scripts_draws(echo):
    for seed in (1, 1, 2):
        with LLM("tiny", seed=seed) as llm:
            llm.generate(["a"] * 3)
    seeds = [prompt.sampling.seed for prompt in echo.prompts]
    assert seeds[:3] == seeds[3:6] and len(set(seeds)) == 6


def test_chat_renders_one_conversation_or_many(llm, echo):
    (one,) = llm.chat(HI)
    assert "Hi" in one.prompt != "Hi"
    assert one.prompt_token_ids == echo.service.tokenizer.encode(one.prompt, add_special_tokens=False)
    first, second = llm.chat([HI, [{"role": "user", "content": "Ho"}]], add_generation_prompt=False)
    assert one.prompt.startswith(first.prompt) and one.prompt != first.prompt and "Ho" in second.prompt
    with pytest.raises(ValueError, match=r"Prompt 1: .*role"):
        llm.chat([HI, [{"content": "Hi"}]])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [([40] * 300, "maximum context length"), ([10**7], "outside the vocabulary"), ("", "empty"), ({"x": 1}, "`x`")],
)
def test_a_bad_prompt_is_named_before_any_runs(llm, echo, bad, cause):
    with pytest.raises(ValueError, match=f"Prompt 1: .*{cause}"):
        llm.generate(["Hi", bad])
    assert echo.prompts == []


@pytest.mark.parametrize("prompts", [b"Hi", [b"Hi"], bytearray(b"Hi"), [bytearray(b"Hi")]])
def test_bytes_are_not_taken_for_token_ids(llm, prompts):
    with pytest.raises(ValueError, match=r"Prompt 0: .*decode"):
        llm.generate(prompts)


def test_a_prompt_with_a_bad_grammar_is_named_before_any_runs(llm, echo):
    bad = SamplingParams(structured_outputs=StructuredOutputsParams(regex="("))
    with pytest.raises(ValueError, match=r"Prompt 40: structured_outputs\.regex cannot be compiled"):
        llm.generate(["Hi"] * 42, [SamplingParams()] * 40 + [bad] * 2)
    assert echo.prompts == []


def test_ctrl_c_aborts_the_call_and_the_next_one_works(llm, echo):
    def interrupt():
        until(lambda: len(echo.running) == 16)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    echo.held = True
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            llm.generate(["Hi"] * 100)
    finally:
        signal.signal(signal.SIGINT, before)
    until(lambda: not echo.running)
    echo.held = False
    assert answer(llm, [40], max_tokens=1).token_ids == [40]
    assert len(echo.prompts) == 17


def test_ctrl_c_while_the_bar_is_drawn_holds_up_no_other_thread(llm, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "display", interrupted)
        llm.generate("Hi")
    other = threading.Thread(target=lambda: (llm.generate("Hi"), tqdm(disable=True)), daemon=True)
    other.start()
    other.join(30)
    assert not other.is_alive()


def test_a_failed_request_raises_and_the_next_call_works(llm, echo):
    echo.error = Error("internal", "It broke.")
    with pytest.raises(RuntimeError, match="It broke"):
        llm.generate(["Hi"] * 40)
    echo.error = None
    assert answer(llm, [40], max_tokens=2).token_ids == [40, 40]
    assert not echo.running


def test_an_answer_that_a_trainer_aborts_keeps_its_tokens(llm, echo):
    echo.error = ABORTED
    choice = answer(llm, [40], logprobs=0)
    assert (choice.token_ids, len(choice.logprobs), choice.finish_reason) == ([40], 1, "abort")


def test_vllms_arguments_that_ask_for_nothing_are_taken_and_the_others_refused(llm):
    params = SamplingParams(max_tokens=1, skip_special_tokens=False, spaces_between_special_tokens=False)
    assert llm.generate([40], params, lora_request=None)[0].outputs[0].token_ids == [40]
    assert llm.chat(HI, params, chat_template=None, lora_request=None)[0].finished
    with pytest.raises(ValueError, match="merge the adapter"):
        llm.generate("Hi", lora_request=object())
    with pytest.raises(ValueError, match="give LLM its file"):
        llm.chat(HI, chat_template="{{ messages }}")


def test_the_tokenizer_is_found_under_home_and_loaded_once(echo, tiny_model, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny_model.parent))
    with LLM(f"~/{tiny_model.name}") as llm:
        assert llm.get_tokenizer() is llm.get_tokenizer()
        assert llm.get_tokenizer().encode("Hi") == echo.service.tokenizer.encode("Hi")


def test_closing_ends_the_calls_of_other_threads(llm, echo):
    echo.held = True
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(llm.generate, "Hi")
        until(lambda: echo.running)
        llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            call.result()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hi")


def test_once_the_engine_has_failed_every_call_says_why(llm, echo):
    echo.most_running = 0
    echo.stop("The disk is gone.")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="The disk is gone"):
            llm.generate("Hi")


def test_dropping_the_last_reference_ends_the_engine(echo):
    llm = LLM("tiny")
    llm.generate("Hi")
    assert echo.ready
    del llm
    assert not echo.ready


def test_a_forked_process_is_refused_and_does_not_wait_for_the_engine(llm, monkeypatch, echo):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        with pytest.raises(RuntimeError, match="forked"):
            llm.generate("Hi")
        llm.close()
    assert answer(llm, [40], max_tokens=1).token_ids == [40]


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(echo):
    async def cell():
        with LLM("tiny") as llm:
            return answer(llm, [40], max_tokens=1).token_ids

    assert asyncio.run(cell()) == [40]


@pytest.mark.parametrize("kind", ["cumulative", "delta"])
def test_a_stream_gives_tokens_before_the_end(echo, kind):
    async def read():
        outputs = []
        async with AsyncLLM("tiny") as llm:
            echo.held = True
            params = SamplingParams(max_tokens=3, logprobs=0, output_kind=kind)
            async for output in llm.generate([40, 41, 42], params, "mine"):
                outputs.append(output)
                echo.held = False
        return outputs

    outputs = asyncio.run(read())
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    choices = [output.outputs[0] for output in outputs]
    assert (outputs[0].request_id, choices[0].token_ids, choices[-1].cumulative_logprob) == ("mine", [40], -3.0)
    whole = choices if kind == "delta" else choices[-1:]
    assert [token for choice in whole for token in choice.token_ids] == [40, 41, 42]
    assert sum(len(choice.logprobs) for choice in whole) == 3
    assert "".join(choice.text for choice in whole) == echo.service.tokenizer.decode([40, 41, 42])


def test_leaving_a_stream_aborts_its_request_and_many_streams_wait_their_turn(echo):
    async def last(stream):
        return [output async for output in stream][-1].outputs[0].token_ids

    async def use():
        async with AsyncLLM("tiny", max_num_seqs=1) as llm:
            echo.held = True
            async for _ in llm.chat(HI):
                break
            await asyncio.to_thread(until, lambda: not echo.running)
            echo.held = False
            with pytest.raises(ValueError, match="vocabulary"):
                await last(llm.generate([10**7]))
            params = SamplingParams(max_tokens=1)
            return await asyncio.gather(*(last(llm.generate([token], params)) for token in range(40, 90)))

    assert asyncio.run(use()) == [[token] for token in range(40, 90)]
