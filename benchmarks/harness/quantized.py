"""Copies of a checkpoint in each weight format, rounded to the nearest level.

Such a copy has a calibrated model's size and speed, not its quality.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from benchmarks.harness.checkpoints import edit_config

IN_ORDER, AWQ_ORDER = (0, 1, 2, 3, 4, 5, 6, 7), (0, 2, 4, 6, 1, 3, 5, 7)
ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "router.layer", "mlp.shared_expert_gate")


@dataclass(frozen=True)
class Scheme:
    settings: dict  # the config's quantization_config
    ignore_key: str | None  # where that lists the modules that are left as they are
    quantize: Callable  # a float32 matrix to its tensors by suffix, and the matrix that they stand for
    dtype: torch.dtype | None = None  # of the other tensors, if its writers change that


def round_to_fp8(weight, block):
    """Returns the values, a scale for each block, and the matrix that they stand for."""
    outputs, inputs = weight.shape
    padded = functional.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0]))
    blocks = padded.view(-1, block[0], padded.shape[1] // block[1], block[1])
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-8) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    values, wide = (each.view(padded.shape)[:outputs, :inputs] for each in (values, values.float() * scales))
    return values, scales[:, 0, :, 0], wide


def fp8_blocks(weight, block, scale_name):
    values, scales, wide = round_to_fp8(weight, block)
    return {"weight": values, scale_name: scales}, wide


def fp8_channels(weight):
    return fp8_blocks(weight, (1, weight.shape[1]), "weight_scale")


def fp8_tensor(weight, scale_shape):
    values, scales, wide = round_to_fp8(weight, weight.shape)
    return {"weight": values, "weight_scale": scales.view(scale_shape), "input_scale": torch.ones(scale_shape)}, wide


def round_to_int4(weight, group, symmetric=False):
    """Returns the levels, a zero point and a scale for each group, and the matrix that they stand for."""
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    spread = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (spread.clamp(min=1e-4) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    levels = (groups / scales + zeros).round().clamp(0, 15)
    return levels.flatten(1), zeros[..., 0], scales[..., 0], ((levels - zeros) * scales).flatten(1)


def words(numbers, order=IN_ORDER):
    """Eight neighbours of a row in each int32, from its low end."""
    return (numbers.long().unflatten(1, (-1, 8))[..., order] << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def awq_tensors(weight, group):
    levels, zeros, scales, wide = round_to_int4(weight, group)
    return {"qweight": words(levels.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER), "scales": scales.T}, wide


def gptq_tensors(weight, group):
    levels, zeros, scales, wide = round_to_int4(weight, group)
    tensors = {"qweight": words(levels).T, "qzeros": words((zeros.T - 1) % 16), "scales": scales.T}
    return tensors | {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group}, wide


def packed_tensors(weight, group, symmetric):
    levels, zeros, scales, wide = round_to_int4(weight, group, symmetric)
    tensors = {"weight_packed": words(levels), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T).T
    return tensors, wide


def compressed(layout, quantize, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}
    return Scheme(settings, "ignore", quantize)


def schemes(group=32):
    """By name. `group` is the inputs that share a scale, and both sides of an FP8 block."""
    block = (group, group)
    fp8 = partial(compressed, "float-quantized", type="float", num_bits=8)
    int4 = partial(compressed, "pack-quantized", type="int", num_bits=4, strategy="group", group_size=group)
    return {
        "fp8-block": Scheme(
            {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block},
            "modules_to_not_convert",
            partial(fp8_blocks, block=block, scale_name="weight_scale_inv"),
        ),
        "fp8-tensor": Scheme(
            {"quant_method": "fp8", "activation_scheme": "static"},
            "ignored_layers",
            partial(fp8_tensor, scale_shape=()),
        ),
        "modelopt-fp8": Scheme(
            {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
            "ignore",
            partial(fp8_tensor, scale_shape=()),
        ),
        "compressed-fp8-block": fp8(
            partial(fp8_blocks, block=block, scale_name="weight_scale"), strategy="block", block_structure=block
        ),
        "compressed-fp8-channel": fp8(fp8_channels, strategy="channel"),
        "compressed-fp8-tensor": fp8(partial(fp8_tensor, scale_shape=(1,)), strategy="tensor"),
        "compressed-int4": int4(partial(packed_tensors, group=group, symmetric=True)),
        "compressed-int4-asymmetric": int4(partial(packed_tensors, group=group, symmetric=False), symmetric=False),
        "gptq": Scheme(
            {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": False, "sym": False},
            None,
            partial(gptq_tensors, group=group),
            torch.float16,
        ),
        "awq": Scheme(
            {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True},
            "modules_to_not_convert",
            partial(awq_tensors, group=group),
            torch.float16,
        ),
    }


def write_quantized(source, folder, name, group=32, *, dequantized=False, leave=()):
    """Copy a one-file checkpoint with its layers quantized or, for the oracle, with those same values in float32.

    Routers stay as they are, and so do the modules whose names end with one of `leave`.
    """
    scheme, folder = schemes(group)[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(source).iterdir():
        if path.suffix in (".json", ".jinja", ".txt"):
            (folder / path.name).write_bytes(path.read_bytes())
    tensors, left = {}, []
    for key, tensor in load_file(Path(source) / "model.safetensors").items():
        module = key.removesuffix(".weight")
        is_matrix = ".layers." in key and tensor.ndim == 2
        if is_matrix and not module.endswith((*ROUTERS, *leave)):
            parts, wide = scheme.quantize(tensor.float())
            if dequantized:
                parts = {"weight": wide}
            tensors |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
            continue
        tensors[key] = tensor.to(scheme.dtype or tensor.dtype)
        if is_matrix:
            left.append(module)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    if dequantized or scheme.dtype:
        edit_config(folder, without=["torch_dtype"], dtype="float32" if dequantized else "float16")
    if not dequantized:
        settings = dict(scheme.settings)
        if left and scheme.ignore_key:
            settings[scheme.ignore_key] = [*settings.get(scheme.ignore_key, []), *left]
        elif left:
            settings["dynamic"] = {f"-:{module}$": {} for module in left}
        edit_config(folder, quantization_config=settings)
    return folder
