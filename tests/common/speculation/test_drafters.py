"""The drafters that have weights: what they compute, and that their KV follows the model's everywhere."""

import shutil
from dataclasses import replace

import pytest
import torch

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.common.plan.sharing import stored_bytes
from baton.kernels.cpu.kernels import available
from benchmarks.harness.checkpoints import VOCAB_SIZE, Oracle, edit_config, random_prompt, write_checkpoint
from benchmarks.harness.eagle3 import Head
from benchmarks.harness.families import WRITERS
from tests.support.drafts import (
    GUESSES,
    PROMPT,
    assert_plain_logits_after_transfer,
    assert_plain_logits_and_same_answers,
    draft_after_transfer,
    record_logits,
)
from tests.support.generating import Generator, ask
from tests.support.pipelines import CPU_KERNELS, LocalPipeline

needs_native = pytest.mark.skipif(not available(), reason="the native kernels are not built")
SOME_TOKENS = list(range(1, VOCAB_SIZE, 3))
HEADS = {
    "original": {"speculators": False},
    "original with SGLang's layer ids": {"speculators": False, "taps": [1, 3, 6]},
    "speculators": {"speculators": True, "taps": [1, 4, 6], "norm_before_residual": True},
    "norm_output": {"speculators": False, "switches": ["norm_output"]},
    "EAGLE 3.1": {"speculators": True, "switches": ["fc_norm", "norm_output"]},
    "norm_before_fc": {"speculators": True, "switches": ["norm_before_fc"]},
    "Qwen3 with a window": {"speculators": True, "qwen3": True, "windows": [9]},
    "two layers": {"speculators": True, "windows": [0, 5], "norm_before_residual": True},
    "the model's LM head": {"speculators": False, "tokens": None, "windows": [7]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=7, dtype=torch.float32)


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Another family, with other heads, and a vocabulary that is padded further."""
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    return write_checkpoint(tmp_path_factory.mktemp("small"), "qwen3", vocab_size=VOCAB_SIZE + 16, **shape)


def random_head(oracle, folder, speculators=False, tokens=SOME_TOKENS, **settings):
    head = Head(oracle.model, tokens, **settings).randomize()
    return head, head.save(folder, speculators=speculators)


@pytest.fixture(scope="module")
def head(oracle, tmp_path_factory):
    return random_head(oracle, tmp_path_factory.mktemp("head"))[1]


@pytest.mark.parametrize(
    ("kind", "kernels", "prefill", "decode"),
    [
        ("original", "reference", {"pp": 3}, {"pp": 1}),
        ("norm_output", "reference", {}, {}),
        ("Qwen3 with a window", "reference", {}, {}),
        ("the model's LM head", "reference", {}, {"tp": 2}),
        pytest.param("two layers", "native", {}, {}, marks=needs_native),
        pytest.param("EAGLE 3.1", "native", {}, {}, marks=needs_native),
        pytest.param("norm_before_fc", "native", {}, {}, marks=needs_native),
        pytest.param("original with SGLang's layer ids", "native", {"pp": 1}, {"pp": 2, "tp": 4}, marks=needs_native),
        pytest.param("speculators", "native", {"pp": 7}, {"pp": 2}, marks=needs_native),
    ],
)
def test_an_eagle_head_gives_the_logits_of_plain_torch(model, oracle, tmp_path, kind, kernels, prefill, decode):
    plain, folder = random_head(oracle, tmp_path, **HEADS[kind])
    flags = {"draft": folder, "kernels": kernels, "page_size": 4}
    pipelines = LocalPipeline(model, "prefill", **prefill, **flags), LocalPipeline(model, **decode, **flags)
    draft, expected = assert_plain_logits_after_transfer(plain, *pipelines)
    tokens = HEADS[kind].get("tokens", SOME_TOKENS) or range(VOCAB_SIZE)
    assert list(draft) == [tokens[choice] for choice in expected.argmax(dim=1)]


@needs_native
@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        pytest.param(
            "llama",
            {"qwen3": True, "windows": [6], "switches": ["fc_norm", "norm_output"]},
            {"tp": 2},
            marks=pytest.mark.slow,
        ),
        ("glm-moe-dsa", {}, {"pp": 4}),  # taps and the indexer's choice cross the same edges
        pytest.param("glm-moe-dsa", {}, {}, marks=pytest.mark.slow),  # a tap cuts between layers that share a choice
        pytest.param("qwen3-next", {"qwen3": True}, {"pp": 2}, marks=pytest.mark.slow),
        pytest.param("gpt-oss", {"windows": [24], "switches": ["norm_before_fc"]}, {"pp": 2}, marks=pytest.mark.slow),
    ],
)
def test_an_eagle_head_stays_right_through_rejections_and_cache_hits_and_changes_no_bit(
    tmp_path, family, settings, layout
):
    model = WRITERS[family](tmp_path / "model")
    plain, head = random_head(Oracle(model), tmp_path / "head", tokens=None, taps=[1, 2, 3], **settings)
    flags = {"kernels": "native", "page_size": 4, "speculative_num_draft_tokens": GUESSES, **layout}
    assert_plain_logits_and_same_answers(
        plain, LocalPipeline(model, draft=head, **flags), LocalPipeline(model, **flags)
    )


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        ({"sliding_window": 512, "use_sliding_window": False}, 0),  # SpecForge's head for Gemma 3
        ({"sliding_window": 512, "use_sliding_window": True, "max_window_layers": 28}, 0),
        ({"sliding_window": 4096, "use_sliding_window": True}, 4096),  # beyond its own max_position_embeddings
        ({"sliding_window": 512, "layer_types": ["full_attention"]}, 0),
        ({"sliding_window": 512, "layer_types": ["sliding_attention"]}, 512),
        ({"model_type": "qwen3", "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}, 0),
    ],
)
def test_keys_that_a_head_took_from_its_model_count_only_if_they_are_switched_on(model, head, tmp_path, keys, window):
    edit_config(shutil.copytree(head, tmp_path / "head"), **keys)
    found = pin_checkpoint(str(model), draft=str(tmp_path / "head")).config.draft
    assert replace(found, windows=(0,)) == pin_checkpoint(str(model), draft=str(head)).config.draft
    assert found.windows == (window,)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_draft_model_gives_the_logits_of_transformers(model, small, kernels):
    flags = {"draft": small, "kernels": kernels, "page_size": 4}
    pipelines = LocalPipeline(model, "prefill", tp=2, **flags), LocalPipeline(model, pp=2, **flags)
    sample, logits = draft_after_transfer(*pipelines, PROMPT)
    with torch.no_grad():
        expected = Oracle(small).model(torch.tensor([[*PROMPT, sample.token, *sample.draft]])).logits[0]
    torch.testing.assert_close(logits, expected[len(PROMPT) : -1, :VOCAB_SIZE], atol=2e-4, rtol=0)


@needs_native
def test_a_drafters_integer_kv_travels_with_the_models(model, small):
    def logits(prefill_pp, page_size):
        flags = {"draft": small, "kernels": "native", "kv_cache_dtype": "int16"}
        sender = LocalPipeline(model, "prefill", pp=prefill_pp, page_size=page_size, **flags)
        sample, found = draft_after_transfer(sender, LocalPipeline(model, page_size=page_size, **flags), PROMPT)
        assert found.isfinite().all()  # a slot that nothing has filled reads as NaN
        return sample.draft, found.tolist()

    assert logits(prefill_pp=2, page_size=16) == logits(prefill_pp=1, page_size=5)


@needs_native
@pytest.mark.parametrize("kv", ["float32", "int16"])
def test_a_model_that_drafts_for_itself_is_always_right_through_forks_cache_hits_and_preemption(tiny_model, kv):
    """So no KV of the drafter's was ever missing or stale."""
    asks = [ask(0, PROMPT), ask(1, PROMPT, choice=1, parent=0), ask(2, PROMPT[:22] + random_prompt(9, seed=1), 40)]
    flags = {"kernels": "native", "page_size": 4, "max_total_tokens": 96, "speculative_num_draft_tokens": 3}
    flags["kv_cache_dtype"] = kv
    run = Generator(LocalPipeline(tiny_model, draft=tiny_model, pp=2, **flags))
    assert run.generate(*asks) == Generator(LocalPipeline(tiny_model, **flags)).generate(*asks)
    assert run.counters["accepted_draft_tokens"] == run.counters["draft_tokens"] > 40
    assert run.counters["preemptions"] and run.counters["cached_tokens"]


@needs_native
@pytest.mark.parametrize("drafter", ["head", "small"])
def test_a_drafters_logits_and_the_answer_do_not_depend_on_what_is_cached(model, drafter, request):
    flags = {"kernels": "native", "page_size": 4, "speculative_num_draft_tokens": 2}
    first = ask(0, PROMPT, 8)
    (answer,) = Generator(LocalPipeline(model, **flags)).generate(first)
    prompts = [
        PROMPT[:16] + random_prompt(5, seed=1),  # it parts from the first at the edge of a block
        PROMPT + [token for token, _ in answer] + [5],  # its blocks have held rejected drafts
    ]

    def drafted_logits(run):
        seen = record_logits(run.pipeline)
        for number, prompt in enumerate(prompts, 1):
            run.generate(ask(number, prompt, 5))
        return torch.cat(seen)

    cold, warm = (
        Generator(LocalPipeline(model, draft=request.getfixturevalue(drafter), **flags), prefix_cache=cached)
        for cached in (False, True)
    )
    assert warm.generate(first) == [answer]
    assert warm.counters["draft_tokens"] > warm.counters["accepted_draft_tokens"]
    assert torch.equal(drafted_logits(warm), drafted_logits(cold))
    assert warm.counters["cached_tokens"] == {"head": 12, "small": 16}[drafter] + 36


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("drafter", ["head", "small"])
def test_the_plan_counts_a_drafters_weights_and_kv_and_warm_up_runs_it(model, drafter, role, request, caplog):
    flags = {"kernels": "reference", "max_running_requests": 2, "max_total_tokens": 64, "dtype": "float32"}
    pipeline = LocalPipeline(model, role, pp=2, draft=request.getfixturevalue(drafter), **flags)
    for runner, shard in zip(pipeline.runners, pipeline.plan.shards, strict=True):
        runner.warm_up()
        parts = [runner, runner.draft_model] if shard.stage else [runner]
        kv = [place.pool.keys[place.index] for place in runner.pages.places.values()]
        assert len(kv) == sum(len(part.weights.shard.layers) for part in parts)
        assert shard.pool_bytes == runner.pages.memory.nbytes >= 2 * sum(keys.nbytes for keys in kv)
        assert shard.weight_bytes == sum(each.nbytes for part in parts for each in part.weights.by_name.values())
    last_stage = stored_bytes(pipeline.config, pipeline.options, [(role, 1)])
    assert last_stage == pipeline.plan.shards[1].weight_bytes
    assert "The drafter failed" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "is for a model with a hidden size of 64, but this one has 128"),
        ({"vocab_size": 500}, "is for a model with a vocabulary of 500, but this one has 384"),
        ({"num_hidden_layers": 2}, "lacks the tensor model.layers.1"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, "after 2, 4, 8 layers, which are not distinct places"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4]}, r"fc.weight .* has the shape \[128, 384\]"),
        ({"speculators_model_type": "mlp"}, "of the type 'mlp', and not eagle3"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "sets use_aux_hidden_state to False"),
        ({"parallel_drafting": True}, "sets parallel_drafting to True"),
        ({"eagle_config": {"norm_before_fc": True}}, "lacks the tensor .*input_norm"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_in_one_sentence(model, oracle, tmp_path, changes, message):
    edit_config(random_head(oracle, tmp_path)[1], **changes)
    with pytest.raises(UserError, match=message):
        pin_checkpoint(str(model), draft=str(tmp_path))


def test_a_head_whose_tokens_are_not_the_models_is_refused(model, oracle, tmp_path):
    plain, _ = random_head(oracle, tmp_path)
    plain.tokens[0] = -1
    with pytest.raises(UserError, match="d2t names tokens outside"):
        LocalPipeline(model, draft=plain.save(tmp_path))


def test_a_head_that_has_every_token_in_another_order_keeps_its_d2t(model, oracle, tmp_path):
    folder = Head(oracle.model, list(reversed(range(VOCAB_SIZE)))).save(tmp_path)
    drafter = LocalPipeline(model, draft=folder).runners[0].draft_model
    assert drafter._model_tokens(torch.tensor([0, 5])).tolist() == [VOCAB_SIZE - 1, VOCAB_SIZE - 6]


def test_a_draft_model_with_other_tokens_is_refused(model, tmp_path):
    other = write_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=400)
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "<|end|>"))
    with pytest.raises(UserError, match="has another tokenizer"):
        pin_checkpoint(str(model), draft=str(other))
    tokenizer.unlink()
    with pytest.raises(UserError, match="has 400 tokens, but the model has 384"):
        pin_checkpoint(str(model), draft=str(other))


def test_the_algorithm_follows_the_checkpoint_and_the_device(model, head, small):
    plain, with_head, with_small = (pin_checkpoint(str(model), draft=each) for each in (None, str(head), str(small)))

    def algorithm(checkpoint, asked="auto", gpus=0):
        return resolve(Options(speculative_algorithm=asked), checkpoint.config, gpus=gpus).speculative_algorithm

    assert [algorithm(each) for each in (plain, with_head, with_small)] == ["ngram", "eagle3", "standalone"]
    assert [algorithm(each, gpus=1) for each in (plain, with_head)] == ["none", "eagle3"]
    with pytest.raises(UserError, match="eagle3 needs --speculative-draft-model-path"):
        algorithm(plain, "eagle3")
    with pytest.raises(UserError, match="names a draft model, so --speculative-algorithm cannot be eagle3"):
        algorithm(with_small, "eagle3")
    options = resolve(Options(), plain.config, gpus=0)
    assert len({each.fingerprint(options) for each in (plain, with_head, with_small)}) == 3
