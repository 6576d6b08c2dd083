"""Writes this folder's samples again. It needs nvidia-modelopt and compressed-tensors, which Baton does not."""

import json
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export.quant_utils import get_quant_config
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

torch.manual_seed(0)
WEIGHT = torch.randn(32, 64) * 2.0 ** torch.randint(-7, -2, (32, 4)).repeat_interleave(16, 1)


def modelopt(recipe, widen):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False))
    model[0].weight.data = WEIGHT.clone()
    mtq.quantize(model, recipe, lambda model: model(torch.randn(4, 64)))
    settings = get_quant_config(model)
    _export_quantized_weight(model[0], torch.float32)
    tensors = {name: each for name, each in model[0].state_dict().items() if "quantizer" not in name}
    return settings, tensors, widen(tensors)


def widened(kind, tensors, **scales):
    return kind(WEIGHT.shape, torch.float32, tensors["weight"]).dequantize(torch.float32, **scales)


def modelopt_samples():
    def nvfp4(tensors):
        scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"]}
        return widened(NVFP4QTensor, tensors, **scales, block_sizes={-1: 16})

    def mxfp4(tensors):
        return widened(MXFP4QTensor, tensors, scale=tensors["weight_scale"].view(-1, 1), block_sizes={-1: 32})

    def mxfp8(tensors):
        return widened(MXFP8QTensor, tensors, scale=tensors["weight_scale"])

    def fp8(tensors):
        return widened(FP8QTensor, tensors, scale=tensors["weight_scale"].view(-1, 1))

    def fp8_blocks(tensors):
        return widened(FP8QTensor, tensors, scale=tensors["weight_scale"].view(1, 2), block_sizes={-1: 32, -2: 32})

    blocks = {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": (4, 3), "block_sizes": {-1: 32, -2: 32}}}
    in_blocks = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, blocks], "algorithm": "max"}
    yield "modelopt-nvfp4", modelopt(mtq.NVFP4_DEFAULT_CFG, nvfp4)
    yield "modelopt-mxfp4", modelopt(mtq.MXFP4_DEFAULT_CFG, mxfp4)
    yield "modelopt-mxfp8", modelopt(mtq.MXFP8_DEFAULT_CFG, mxfp8)
    yield "modelopt-fp8-tensor", modelopt(mtq.FP8_DEFAULT_CFG, fp8)
    yield "modelopt-fp8-channel", modelopt(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, fp8)
    yield "modelopt-fp8-block", modelopt(in_blocks, fp8_blocks)


def compressed(preset, layout):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = layout
    state = {"weight": WEIGHT}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = generate_gparam(WEIGHT.min(), WEIGHT.max())
    low, high = WEIGHT.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    return config.model_dump(mode="json"), tensors, compressor.decompress(tensors, scheme)["weight"]


def transformers_ue8m0():
    config = FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt="ue8m0")
    quantizer = SimpleNamespace(quantization_config=config)
    values, scales = Fp8Quantize(quantizer).convert({"matrix.weight": WEIGHT}).values()
    wide = Fp8Dequantize(quantizer)._dequantize_one(values, scales)
    return config.to_dict(), {"weight": values, "weight_scale_inv": scales}, wide


def transformers_mxfp4():
    """It quantizes only on a GPU, so it reads random bytes here: a stack of one expert."""
    blocks = torch.randint(0, 256, (1, 32, 2, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (1, 32, 2), dtype=torch.uint8)
    wide = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    return Mxfp4Config().to_dict(), {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, wide


def main():
    samples = dict(modelopt_samples()) | {
        "compressed-nvfp4": compressed("NVFP4", "nvfp4-pack-quantized"),
        "compressed-mxfp4": compressed("MXFP4", "mxfp4-pack-quantized"),
        "compressed-mxfp8": compressed("MXFP8", "mxfp8-quantized"),
        "transformers-ue8m0": transformers_ue8m0(),
        "transformers-mxfp4": transformers_mxfp4(),
    }
    stored = {}
    for name, (_, tensors, wide) in samples.items():
        stored |= {f"{name}.{suffix}": tensor.detach().contiguous().clone() for suffix, tensor in tensors.items()}
        stored[f"dequantized.{name}"] = wide.detach().contiguous()
    folder = Path(__file__).parent
    save_file(stored, folder / "model.safetensors")
    writers = ", ".join(f"{name} {version(name)}" for name in ("nvidia-modelopt", "compressed-tensors", "transformers"))
    credit = f"One random matrix, quantized and dequantized again by {writers} (all Apache-2.0)."
    settings = {name: sample[0] for name, sample in samples.items()}
    (folder / "settings.json").write_text(json.dumps({"credit": credit, "settings": settings}) + "\n")


if __name__ == "__main__":
    main()
