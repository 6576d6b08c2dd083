"""Copies of a checkpoint in each weight format, rounded to the nearest level.

Such a copy has a calibrated model's size and speed, not its quality.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from benchmarks.harness.checkpoints import edit_config

IN_ORDER, AWQ_ORDER = (0, 1, 2, 3, 4, 5, 6, 7), (0, 2, 4, 6, 1, 3, 5, 7)
ROUTERS = ("mlp.gate", "mixer.gate", "block_sparse_moe.gate", "mlp.router", "router.layer", "router.proj")
ROUTERS += ("mlp.shared_expert_gate",)
STACKS = ("experts.gate_up_proj", "experts.down_proj")
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ATTENTION = r".*(_attn\.|mixer\.(in|out|[qkvo])_proj)"


@dataclass(frozen=True)
class Scheme:
    settings: dict  # the config's quantization_config
    ignore_key: str | None  # where that lists the modules that are left as they are
    quantize: Callable  # a float32 matrix to its tensors by suffix, and the matrix that they stand for
    dtype: torch.dtype | None = None  # of the other tensors, if its writers change that
    others: dict = field(default_factory=dict)  # by a pattern of modules, what stands for `quantize` in them
    stacked: dict = field(default_factory=dict)  # by suffix, how a stack's name ends; empty: it leaves stacks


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


def fp8_powers_of_two(weight, block):
    """Each block's scale is a byte."""
    _, scales, _ = round_to_fp8(weight, block)
    scales = scales.log2().ceil().exp2()
    of_each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    values = (weight / of_each).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}, values.float() * of_each


def round_to_fp4(groups, scales):
    """Returns bytes of two values each, and the matrix that they stand for."""
    levels = torch.bucketize(groups.abs() / scales, (FP4_MAGNITUDES[1:] + FP4_MAGNITUDES[:-1]) / 2)
    nibbles = (levels + 8 * (groups < 0)).flatten(1).byte()
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, (FP4_MAGNITUDES[levels].copysign(groups) * scales).flatten(1)


def mxfp4_tensors(weight, values_name):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True).clamp(min=1e-8) / 6).log2().ceil()
    values, wide = round_to_fp4(groups, exponents.exp2())
    return {values_name: values, "weight_scale": (exponents[..., 0] + 127).byte()}, wide


def gpt_oss_tensors(weight):
    """Its dense stacks are transposed, and its quantized ones are not."""
    tensors, wide = mxfp4_tensors(weight.T.contiguous(), "weight")
    return tensors | {"weight": tensors["weight"].unflatten(1, (-1, 16))}, wide.T


def modelopt_nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    whole = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2, keepdim=True) / (6 * whole)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    values, wide = round_to_fp4(groups, scales.float() * whole)
    tensors = {"weight": values, "weight_scale": scales[..., 0], "weight_scale_2": whole}
    return tensors | {"input_scale": torch.ones(())}, wide


def compressed_nvfp4(weight):
    tensors, wide = modelopt_nvfp4(weight)
    scales = {"weight_global_scale": 1 / tensors["weight_scale_2"].view(1), "input_global_scale": torch.ones(1)}
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]} | scales, wide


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


def float_schemes(block):
    """FP4, scales that are powers of two, and FP8 in attention beside FP4 elsewhere."""
    fp8 = partial(fp8_tensor, scale_shape=())
    fp4 = {"type": "float", "num_bits": 4}
    nvfp4 = fp4 | {"strategy": "tensor_group", "group_size": 16}
    of_attention = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {
        "group_0": {"targets": ["Linear"], "weights": nvfp4, "format": "nvfp4-pack-quantized"},
        "group_1": {"targets": [f"re:{ATTENTION}"], "weights": of_attention, "format": "float-quantized"},
    }
    mixed = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    modelopt_stacks = {suffix: f"_{suffix}" for suffix in ("weight_scale", "weight_scale_2", "input_scale")}
    modelopt = partial(Scheme, ignore_key="ignore", quantize=modelopt_nvfp4, stacked={"weight": ""} | modelopt_stacks)
    return {
        "fp8-ue8m0": Scheme(
            {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": block},
            "modules_to_not_convert",
            partial(fp8_powers_of_two, block=block),
            stacked={"weight": "", "weight_scale_inv": "_scale_inv"},
        ),
        "mxfp4": Scheme(
            {"quant_method": "mxfp4"},
            "modules_to_not_convert",
            None,
            others={r".*\.experts\.": gpt_oss_tensors},
            stacked={"weight": "_blocks", "weight_scale": "_scales"},
        ),
        "modelopt-nvfp4": modelopt({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
        "modelopt-mixed": modelopt(
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, others={ATTENTION: fp8}
        ),
        "compressed-nvfp4": compressed("nvfp4-pack-quantized", compressed_nvfp4, **nvfp4),
        "compressed-mxfp4": compressed(
            "mxfp4-pack-quantized", partial(mxfp4_tensors, values_name="weight_packed"), **fp4, group_size=32
        ),
        "compressed-mixed": Scheme(
            mixed | {"ignore": ["lm_head"]}, "ignore", compressed_nvfp4, others={ATTENTION: fp8_channels}
        ),
    }


def schemes(group=32):
    """By name. `group` is the inputs that share a scale, and both sides of an FP8 block."""
    block = (group, group)
    fp8 = partial(compressed, "float-quantized", type="float", num_bits=8)
    int4 = partial(compressed, "pack-quantized", type="int", num_bits=4, strategy="group", group_size=group)
    return float_schemes(block) | {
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


def write_quantized(source, folder, name, group=32, *, dequantized=False, leave=(), head=False):
    """Copy a one-file checkpoint with its layers quantized or, for the oracle, with those same values in float32.

    Routers stay as they are, and so do the modules whose names end with one of `leave`, and without `head`, the head.
    """
    scheme, folder = schemes(group)[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(source).iterdir():
        if path.suffix in (".json", ".jinja", ".txt"):
            (folder / path.name).write_bytes(path.read_bytes())
    tensors, left, converted = {}, [], []
    for key, tensor in load_file(Path(source) / "model.safetensors").items():
        module = key.removesuffix(".weight")
        is_stack = key.endswith(STACKS) and bool(scheme.stacked)
        is_matrix = (".layers." in key and tensor.ndim == 2 and module != key) or (head and module == "lm_head")
        quantize = next((each for pattern, each in scheme.others.items() if re.match(pattern, key)), scheme.quantize)
        if not (is_matrix or is_stack) or not quantize or module.endswith((*ROUTERS, *leave)):
            tensors[key] = tensor.to(scheme.dtype or tensor.dtype)
            if is_matrix:
                left.append(module)
            continue
        if is_stack:
            each, wides = zip(*map(quantize, tensor.float()), strict=True)
            parts = {key + end: torch.stack([one[suffix] for one in each]) for suffix, end in scheme.stacked.items()}
            wide, module = torch.stack(wides), key.rpartition(".")[0]
        else:
            parts, wide = quantize(tensor.float())
            parts = {f"{module}.{suffix}": part for suffix, part in parts.items()}
        tensors |= {name: part.contiguous() for name, part in ({key: wide} if dequantized else parts).items()}
        converted.append(module)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    if dequantized or scheme.dtype:
        edit_config(folder, without=["torch_dtype"], dtype="float32" if dequantized else "float16")
    if not dequantized:
        edit_config(folder, quantization_config=_settings(scheme, left, converted))
    return folder


def _settings(scheme, left, converted):
    settings = dict(scheme.settings)
    if scheme.ignore_key:
        ignored = [*settings.get(scheme.ignore_key, []), *left]
        settings[scheme.ignore_key] = [module for module in ignored if module not in converted]
    elif left:
        settings["dynamic"] = {f"-:{module}$": {} for module in left}
    if settings.get("quant_algo") == "MIXED_PRECISION":
        algorithms = {module: "FP8" if re.match(ATTENTION, module) else "W4A16_NVFP4" for module in converted}
        settings["quantized_layers"] = {module: {"quant_algo": name} for module, name in algorithms.items()}
    return settings
