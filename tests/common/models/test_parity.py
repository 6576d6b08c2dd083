"""Each family, RoPE scaling and layout against transformers in float32."""

import functools

import pytest

from benchmarks.harness.checkpoints import Oracle, random_prompt
from benchmarks.harness.families import WRITERS
from benchmarks.harness.quantized import write_quantized
from tests.support.native import needs_native
from tests.support.pipelines import CPU_KERNELS, LocalPipeline, assert_close, outcome

PROMPT = random_prompt(150)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def make(name, awq_group=None):
        folder = reference = WRITERS[name](tmp_path_factory.mktemp(name))
        if awq_group:
            reference = write_quantized(
                folder, tmp_path_factory.mktemp("dequantized"), "awq", awq_group, dequantized=True
            )
            folder = write_quantized(folder, tmp_path_factory.mktemp("awq"), "awq", awq_group)
        return folder, Oracle(reference).greedy(PROMPT, 6)

    return make


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize("name", WRITERS)
def test_each_family_matches_transformers(case, name, kernels):
    folder, expected = case(name)
    pipeline = LocalPipeline(folder, pp=2, kernels=kernels)
    assert {runner.kernels_name for runner in pipeline.runners} == {kernels}
    assert_close(pipeline.greedy(PROMPT, 6, chunk=37), expected)


def relay(folder, prefill, decode, **flags):
    sender = LocalPipeline(folder, "prefill", **prefill, **flags)
    receiver = LocalPipeline(folder, "decode", **decode, **flags)
    assert len({runner.fingerprint for runner in sender.runners + receiver.runners}) == 1
    scores = sender.read(0, PROMPT, chunk=80)
    sender.send(receiver, 0, len(PROMPT) - 1)
    return outcome(receiver.decode(0, PROMPT, 6), scores)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("qwen2", {"pp": 3}, {"pp": 2}),
        ("mistral", {"pp": 2}, {"pp": 4}),
        ("qwen3", {"pp": 2, "tp": 2}, {}),
        ("qwen2", {"pp": 2}, {"tp": 2}),
        ("llama-biases", {"tp": 4}, {"tp": 2}),
        ("llama2", {"tp": 2}, {"tp": 4}),
        ("gemma3", {"tp": 2}, {"pp": 3}),
        ("gemma4", {"tp": 4}, {"pp": 3, "tp": 2}),
        ("gpt-oss", {"pp": 2, "tp": 2}, {"tp": 4}),
        ("phi4-mini", {"tp": 4}, {}),
        ("granite", {"pp": 2}, {"tp": 2}),
        ("lfm2", {"pp": 4}, {"tp": 4}),
        ("lfm2-long-convolution", {"pp": 2, "tp": 2}, {"pp": 3}),
        pytest.param("qwen3-next", {"tp": 4}, {"pp": 2, "tp": 2}, marks=pytest.mark.slow),
        ("qwen3.5", {"tp": 2}, {"pp": 3, "tp": 2}),
        ("nemotron-h", {"pp": 2, "tp": 2}, {"pp": 4}),
        pytest.param("nemotron-h-moe", {"pp": 5}, {"tp": 4}, marks=pytest.mark.slow),
        ("qwen3-moe", {"tp": 2}, {"pp": 3}),
        ("qwen2-moe", {"tp": 2}, {"pp": 2}),
        ("glm4-moe", {"pp": 3}, {"tp": 2}),
        ("minimax-m2", {"tp": 2}, {"tp": 4}),
        ("granite-moe", {"pp": 2}, {"tp": 4}),
        ("deepseek-v3", {"tp": 2}, {"pp": 2, "tp": 4}),
        ("glm-moe-dsa", {"pp": 4, "tp": 2}, {"pp": 2}),
    ],
    ids=str,
)
def test_any_layout_feeds_any_other(case, name, prefill, decode, kernels):
    folder, expected = case(name)
    assert_close(relay(folder, prefill, decode, kernels=kernels), expected)


@needs_native
@pytest.mark.parametrize(("name", "prefill", "decode"), [("llama2", {"tp": 4}, {"tp": 2}), ("gemma3", {}, {"pp": 3})])
def test_integer_kv_feeds_any_layout(case, name, prefill, decode):
    folder, expected = case(name)
    assert_close(relay(folder, prefill, decode, kv_cache_dtype="int16"), expected, 1e-2)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(("name", "group", "tp"), [("llama", 128, 1), ("qwen2", 64, 2), ("llama-biases", 32, 4)])
def test_awq_matches_its_dequantized_weights(case, name, group, tp, kernels):
    folder, expected = case(name, group)
    assert_close(relay(folder, {"tp": tp}, {"pp": 2}, kernels=kernels), expected, 2e-3)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.1), ("fp8", 1), ("fp8_e5m2", 2)])
def test_narrow_kv_stays_close(case, dtype, tolerance, kernels):
    folder, expected = case("llama")
    actual = relay(folder, {}, {}, kernels=kernels, kv_cache_dtype=dtype)
    assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=tolerance)
    errors = [abs(ours - theirs) for ours, theirs in zip(actual.prompt_logprobs, expected.prompt_logprobs, strict=True)]
    assert sum(errors) / len(errors) < tolerance / 6
    assert actual.prompt_logprobs != pytest.approx(expected.prompt_logprobs, abs=tolerance / 100)
