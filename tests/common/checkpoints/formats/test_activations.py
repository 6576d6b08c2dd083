"""Which checkpoints were made for FP8 activations, and what follows for their version and their plan."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import WEIGHTS
from baton.common.checkpoints.formats import read_format
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.weights import FileReader
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.kernels.interface import Fp8Activations
from benchmarks.harness.quantized import write_quantized
from tests.support.shapes import write_shape

MLP = "model.layers.0.mlp"
FP8 = {"type": "float", "num_bits": 8}


def compressed(inputs, layout="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": FP8 | {"strategy": "channel"} | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "dynamic"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "static"),
        ({"quant_method": "fp8", "activation_scheme": "none"}, "wide"),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}, "powers of two"),
        ({"quant_algo": "FP8"}, "static"),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "dynamic"),
        ({"quant_algo": "FP8_PB_WO"}, "wide"),
        ({"quant_algo": "MXFP8"}, "powers of two"),
        (compressed(None), "wide"),
        (compressed(FP8 | {"strategy": "token", "dynamic": True}), "dynamic"),
        (compressed(FP8 | {"strategy": "tensor"}), "static"),
        (compressed(FP8 | {"strategy": "tensor", "symmetric": False}), "wide"),
        (compressed({"type": "int", "strategy": "token", "dynamic": True}), "wide"),
        (compressed(FP8 | {"dynamic": True}, "mxfp8-quantized", strategy="group", group_size=32), "powers of two"),
    ],
)
def test_the_config_states_the_scheme(tmp_path, settings, expected):
    assert read_format(settings, tmp_path).of_module(f"{MLP}.up_proj").activations == expected


def test_joined_matrices_take_their_largest_calibrated_scale_which_is_part_of_the_version(tiny_model, tmp_path):
    folder, versions = write_quantized(tiny_model, tmp_path, "fp8-tensor"), set()
    tensors = load_file(folder / WEIGHTS)
    del tensors[f"{MLP}.up_proj.input_scale"]
    for name, scale, expected in ("input", 3.0, 3.0), ("activation", 0.5, 1.0), ("input", 0.0, 0.0), (None, 0.0, 0.0):
        of_up = {f"{MLP}.up_proj.{name}_scale": torch.tensor(scale).bfloat16()} if name else {}
        save_file(tensors | of_up, folder / WEIGHTS)
        checkpoint = pin_checkpoint(str(folder))
        gate_up = model_shard(checkpoint.config, (0, 1)).parameters[f"{MLP}.gate_proj"]
        weight = gate_up.format.read(FileReader(checkpoint.tensors, "bfloat16"), gate_up.parts)
        assert weight.activations == Fp8Activations(expected)
        versions.add(checkpoint.fingerprint(resolve(Options(), checkpoint.config, gpus=0)))
    assert len(versions) == 4


def test_the_plan_holds_a_chunk_of_rounded_rows(tmp_path):
    def planned(scheme):
        settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": [128, 128]}
        config = read_config(write_shape(tmp_path, "qwen2.5-7b", quantization_config=settings))
        options = resolve(Options(device="cuda", kernels="triton", chunked_prefill_size=4096), config, gpus=2)
        return plan_pipeline(config, options, "prefill", 80 << 30).shards[0].activation_bytes

    assert planned("dynamic") - planned("none") == 4096 * (18944 + 4 * 18944 // 128)
