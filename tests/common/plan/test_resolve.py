import pytest

from baton.common.checkpoints.config import read_config
from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.deploy.command.cli import parse_serve_args
from baton.kernels.arithmetic import native_is_built
from tests.support.shapes import write_shape

CPU_KV = "int16" if native_is_built() else "float16"


@pytest.mark.parametrize(
    ("shape", "flags", "gpus", "settled"),
    [
        ("smollm2-135m", {}, 0, ("cpu", "bfloat16", CPU_KV, 2, 256, "zmq")),
        ("smollm2-135m", {"kernels": "native"}, 4, ("cpu", "bfloat16", CPU_KV, 2, 256, "zmq")),
        ("qwen2.5-7b", {"prefill_replicas": 1}, 1, ("cuda", "bfloat16", "bfloat16", 1, 2048, "ipc")),
        ("qwen2.5-7b", {}, 2, ("cuda", "bfloat16", "bfloat16", 1, 2048, "torch")),
        ("qwen2.5-7b", {"dtype": "float32"}, 3, ("cuda", "float32", "float16", 2, 2048, "torch")),
        ("llama-2-13b-awq", {}, 3, ("cuda", "float16", "float16", 2, 512, "torch")),
        ("llama-2-13b-awq", {"chunked_prefill_size": 4096}, 1, ("cuda", "float16", "float16", 1, 4096, "torch")),
    ],
)
def test_open_choices_are_settled_once(tmp_path, shape, flags, gpus, settled):
    config = read_config(write_shape(tmp_path, shape))
    options = resolve(Options(**flags), config, gpus=gpus)
    fields = "device", "dtype", "kv_cache_dtype", "prefill_pp", "chunked_prefill_size", "kv_transport"
    assert tuple(getattr(options, field) for field in fields) == settled
    assert (options.context_length, options.max_total_tokens) == (config.context_length, None)
    assert resolve(options, config, gpus=gpus) == options


@pytest.mark.skipif(not native_is_built(), reason="needs the native kernels")
@pytest.mark.parametrize(
    ("flags", "settled"),
    [
        ({}, ("int16", "int16")),
        ({"cpu_arithmetic": "int16"}, ("int16", "int16")),
        ({"cpu_arithmetic": "float32"}, ("float32", "float16")),
        ({"kv_cache_dtype": "fp8"}, ("int16", "fp8")),
        ({"kv_cache_dtype": "float16"}, ("int16", "float16")),
        ({"kv_cache_dtype": "fp8", "cpu_arithmetic": "float32"}, ("float32", "fp8")),
        ({"kv_cache_dtype": "float32"}, ("float32", "float32")),
        ({"dtype": "float32"}, ("float32", "float32")),
    ],
)
def test_a_mixture_uses_integers_unless_a_flag_names_float32(tmp_path, flags, settled):
    config = read_config(write_shape(tmp_path, "qwen3-30b-a3b-fp8"))
    options = resolve(Options(**flags), config, gpus=0)
    assert (options.arithmetic, options.kv_cache_dtype) == settled


def test_a_single_layer_gets_a_single_stage(tmp_path):
    config = read_config(write_shape(tmp_path, "smollm2-135m", num_hidden_layers=1))
    assert resolve(Options(), config, gpus=0).prefill_pp == 1


@pytest.mark.parametrize(
    ("flags", "gpus", "cause"),
    [
        ({"prefill_pp": 29}, 0, "--prefill-pp 29 .* more stages than the model's 28 layers"),
        ({"decode_pp": 29}, 0, "--decode-pp 29"),
        ({"decode_tp": 8}, 0, "--decode-tp 8 does not divide the model's 28 attention heads.* 1, 2, 4, 28"),
        ({"prefill_tp": 7}, 0, "--prefill-tp 7 .* 4 KV heads"),
        ({"context_length": 32769}, 0, "--context-length 32769 .* 32768"),
        ({"max_total_tokens": 15}, 0, "less than one block"),
        ({"enable_deterministic_inference": True, "kernels": "reference"}, 1, "not --kernels reference"),
        ({"enable_deterministic_inference": True, "decode_tp": 2}, 8, "one TP width"),
        ({"kv_cache_dtype": "int16"}, 1, "int16 needs the native CPU kernels"),
        ({"kv_cache_dtype": "int16", "kernels": "reference"}, 0, "int16 needs the native CPU kernels"),
        ({"device": "cuda"}, 0, "none was found"),
        ({"kernels": "triton"}, 0, "needs an NVIDIA GPU"),
        ({"kernels": "native", "device": "cuda"}, 1, "CPU only"),
        ({"kv_transport": "torch", "prefill_replicas": 2}, 2, "a GPU for each stage"),
    ],
)
def test_an_impossible_layout_is_refused(tmp_path, monkeypatch, flags, gpus, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match=cause):
        resolve(Options(**flags), read_config(write_shape(tmp_path, "qwen2.5-7b")), gpus=gpus)


def test_tritons_interpreter_needs_no_gpu_and_keeps_float32_throughout(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    config = read_config(write_shape(tmp_path, "qwen2.5-7b"))
    for dtype, gpus, kv in [("float32", 0, "float32"), ("float16", 0, "float16"), ("float32", 3, "float16")]:
        assert resolve(Options(kernels="triton", dtype=dtype), config, gpus=gpus).kv_cache_dtype == kv


@pytest.mark.parametrize(
    ("flags", "gpus", "seconds"),
    [
        ("--kernels triton", 0, 600),
        ("--kernels triton --watchdog-timeout 30", 0, 30),
        ("--kernels triton", 1, 30),
        ("", 0, 30),
    ],
)
def test_only_the_interpreter_gets_a_patient_watchdog_by_default(tmp_path, monkeypatch, flags, gpus, seconds):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    options, config = parse_serve_args(flags.split()).options(), read_config(write_shape(tmp_path, "qwen2.5-7b"))
    assert resolve(options, config, gpus=gpus).watchdog_timeout == seconds


def test_tp_may_not_cut_an_awq_group(tmp_path):
    config = read_config(write_shape(tmp_path, "llama-2-13b-awq", head_dim=64))
    with pytest.raises(UserError, match="AWQ groups of 128"):
        resolve(Options(decode_tp=8), config, gpus=0)


def test_gemma_never_runs_in_float16_on_a_gpu(tmp_path):
    config = read_config(write_shape(tmp_path, "smollm2-135m", model_type="gemma3_text", torch_dtype="float16"))
    assert [resolve(Options(), config, gpus=gpus).dtype for gpus in (0, 1)] == ["float16", "bfloat16"]
    with pytest.raises(UserError, match="overflows float16"):
        resolve(Options(dtype="float16"), config, gpus=1)


@pytest.mark.parametrize(("transport", "falls_back"), [("auto", True), ("torch", False)])
def test_only_links_that_baton_chose_may_fall_back(tmp_path, transport, falls_back):
    options = resolve(Options(kv_transport=transport), read_config(write_shape(tmp_path, "qwen2.5-7b")), gpus=3)
    assert (options.kv_transport, options.links_fall_back) == ("torch", falls_back)
