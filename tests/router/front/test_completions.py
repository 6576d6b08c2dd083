import pytest

from baton.common.messages import Sampling
from benchmarks.harness.checkpoints import EOS, VOCAB_SIZE
from tests.router.front.fake import score

PATH = "/v1/completions"


def both_ways(front, **body):
    """The whole reply, once it has been shown to equal the joined stream."""
    whole = front.post(PATH, **body)
    *events, last = front.stream(PATH, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    joined = {}
    for event in events:
        (part,) = event["choices"]
        choice = joined.setdefault(part["index"], part)
        if choice is not part:
            assert choice["finish_reason"] is None
            choice["finish_reason"] = part["finish_reason"]
            for key in part.keys() & {"text", "token_ids"}:
                choice[key] += part[key]
            for key, values in (part["logprobs"] or {}).items():
                choice["logprobs"][key] += values
    assert [joined[index] for index in sorted(joined)] == whole["choices"]
    return whole


def test_the_openai_client_reads_a_completion_whole_and_streamed(front):
    front.say("Hello, world!")
    reply = front.openai.completions.create(model="tiny", prompt="Hi", logprobs=2)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello, world!", "stop")
    assert reply.id == front.backend.prompts[0].call_id
    assert reply.usage.completion_tokens == len(front.backend.script)


def test_a_stream_has_one_event_for_each_token_and_no_other(front):
    front.backend.script = [*front.ids("é"), 1, EOS]
    choices = [event["choices"][0] for event in front.stream(PATH, prompt="Hi")]
    assert [choice["text"] for choice in choices] == ["", "é", "", ""]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "stop"]


def test_every_sampling_parameter_reaches_the_backend(front):
    same = {"max_tokens": 9, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": -5, "min_tokens": 2}
    same |= {"presence_penalty": 1.0, "frequency_penalty": -1.0, "repetition_penalty": 1.2, "logprobs": 3}
    front.post(PATH, prompt=[5, 6], stop_token_ids=[9], logit_bias={"7": 1e30, "3": -2}, **same)
    (prompt,) = front.backend.prompts
    assert prompt.tokens == [5, 6]
    assert prompt.sampling == Sampling(**same, stop_token_ids=(EOS, 9), logit_bias=((3, -2), (7, 100)))


def test_extreme_but_meaningful_values_are_clamped(front):
    front.post(PATH, prompt="Hi", temperature=1e-40, top_k=4_000_000_000)
    front.post(PATH, prompt="Hi", top_k=-1)
    first, second = (prompt.sampling for prompt in front.backend.prompts)
    assert (first.temperature, first.top_k, second.top_k) == (0, VOCAB_SIZE, 0)


def test_a_whole_number_may_be_written_as_a_float(front):
    front.post(PATH, prompt="Hi", max_tokens=3.0, top_k=40.0, seed=7.0, temperature=1.0)
    front.post("/generate", text="Hi", sampling_params={"max_new_tokens": 3.0, "top_k": 40.0, "sampling_seed": 7.0})
    assert {
        (prompt.sampling.max_tokens, prompt.sampling.top_k, prompt.sampling.seed) for prompt in front.backend.prompts
    } == {(3, 40, 7)}


@pytest.mark.parametrize("seed", [None, -1])
def test_each_prompt_without_a_seed_draws_its_own(front, seed):
    front.post(PATH, prompt=["Hi", "Hi"], seed=seed)
    front.post(PATH, prompt="Hi", seed=seed)
    assert len({prompt.sampling.seed for prompt in front.backend.prompts}) == 3


def test_ignore_eos_runs_past_eos_unless_a_grammar_needs_it(front):
    front.backend.script = [40, EOS, 41]
    assert both_ways(front, prompt="Hi", ignore_eos=True, max_tokens=3)["choices"][0]["finish_reason"] == "length"
    front.post(PATH, prompt="Hi", ignore_eos=True, regex="a+")
    assert front.backend.prompts[-1].sampling.stop_token_ids == (EOS,)


def test_a_batch_with_n_orders_its_choices_and_counts_each_prompt_once(front):
    front.backend.cached_tokens = 1
    reply = both_ways(front, prompt=[[5, 6], [7, 8, 9]], n=3, return_token_ids=True)
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [[5, 6]] * 3 + [[7, 8, 9]] * 3
    assert reply["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 24,
        "total_tokens": 29,
        "prompt_tokens_details": {"cached_tokens": 2},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


@pytest.mark.parametrize("first", [40, EOS])
def test_echo_scores_every_prompt_token_and_the_new_one_for_every_choice(front, first):
    front.backend.script = [first]
    reply = both_ways(front, prompt=[[50, 51, 52]], echo=True, logprobs=1, max_tokens=1, n=2)
    for choice in reply["choices"]:
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"] == [None, *(score(token, 0).value for token in (51, 52, first))]
        assert [top and max(top.values()) for top in logprobs["top_logprobs"]] == logprobs["token_logprobs"]


def test_max_tokens_zero_returns_only_the_echo_even_at_the_end_of_the_context(front):
    front.backend.context_length = len(front.ids("Hello"))
    reply = both_ways(front, prompt="Hello", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("Hello", "length", 0)
    assert "".join(choice["logprobs"]["tokens"]) == "Hello"


def test_text_offsets_point_at_their_tokens(front):
    front.say(" fox é jumps")
    choice = both_ways(front, prompt="The ü brown", echo=True, logprobs=0, stop=" fox é!")["choices"][0]
    places = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))[:-1]
    assert choice["text"] == "The ü brown fox é jumps"
    assert all(choice["text"].startswith(token, at) or token.startswith("bytes:") for token, at in places)


def test_a_stop_string_across_tokens_is_never_sent_and_ends_only_its_choice(front):
    front.backend.script = front.ids("one STOP two")
    choice = both_ways(front, prompt="Hi", stop=["never", "STOP"], max_tokens=50)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("one ", "stop")
    assert front.backend.aborts == [(prompt.call_id, 0, 0) for prompt in front.backend.prompts]


def test_held_text_is_flushed_at_the_length_limit(front):
    front.backend.script = front.ids("one STO")
    choice = both_ways(front, prompt="Hi", stop="STOP", max_tokens=len(front.backend.script))["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("one STO", "length")


def test_a_stop_string_waits_for_min_tokens_and_can_be_kept(front):
    front.say("X1X2X3")
    reply = both_ways(front, prompt="Hi", stop="X", min_tokens=2, include_stop_str_in_output=True)
    assert reply["choices"][0]["text"] == "X1X"


def test_a_stop_token_is_counted_but_not_shown(front):
    front.say("X1Y2")
    reply = both_ways(front, prompt="Hi", stop_token_ids=front.ids("Y"))
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("X1", 3)


def test_output_cut_inside_a_character_is_valid_utf8(front):
    front.say("X😀")
    assert both_ways(front, prompt="Hi", max_tokens=3)["choices"][0]["text"] == "X\ufffd"


def test_unicode_line_separators_do_not_split_an_event(front):
    front.say("\u2028\x85\u2029\r")
    assert both_ways(front, prompt="Hi")["choices"][0]["text"] == "\u2028\x85\u2029\r"


def test_special_tokens_are_shown_only_on_request(front):
    front.say("<|im_start|>X")
    assert both_ways(front, prompt="Hi")["choices"][0]["text"] == "X"
    assert both_ways(front, prompt="Hi", skip_special_tokens=False)["choices"][0]["text"] == "<|im_start|>X"


def test_harmless_extras_and_nulls_pass(front):
    extras = {"user": "u", "metadata": {"a": 1}, "best_of": 1, "suffix": None, "length_penalty": 1.0, "lora_path": None}
    nulls = dict.fromkeys(("logprobs", "n", "stream", "stop", "max_tokens", "echo", "presence_penalty", "seed"))
    assert front.post(PATH, prompt="Hi", use_beam_search=False, **extras, **nulls)["choices"][0]["text"]
