"""compressed-tensors, which llm-compressor writes: FP8, FP4, or 4-bit integers with eight inputs in each int32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from baton.common.checkpoints.formats.fp4 import Mxfp4, Nvfp4
from baton.common.checkpoints.formats.fp8 import Activations, Fp8
from baton.common.checkpoints.formats.quantized import GROUPS, WORD, Int4, demand
from baton.common.checkpoints.formats.schemes import HEAD, Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.errors import UserError
from baton.common.models.dtypes import FLOATS
from baton.common.models.fields import Count, convert
from baton.common.models.format import Expected, Format, Part, Reader, StoredTensor

if TYPE_CHECKING:
    from baton.kernels.interface import Weight

METHOD = "compressed-tensors"
_LAYOUTS = {
    "float8": ["float-quantized", "naive-quantized", "mxfp8-quantized"],
    "float4": ["nvfp4-pack-quantized", "mxfp4-pack-quantized"],
    "int4": ["pack-quantized"],
}
_FP4_BY_GROUP = {16: Nvfp4("weight_packed", "weight_global_scale", global_divides=True), 32: Mxfp4("weight_packed")}


class _Numbers(msgspec.Struct, frozen=True):
    """How weights or activations are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    sub_block_structure: tuple[Count, Count] | None = None
    dynamic: str | bool = False
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None  # overrides that of the whole


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None


def read_settings(raw: dict[str, Any]) -> Schemes:
    settings = convert(raw, _Settings, "quantization_config")
    demand(METHOD, "the sparsity format", (settings.sparsity_config or {}).get("format", "dense"), ["dense"])
    if settings.transform_config or settings.moe_sparsity_config:
        key = "transform_config" if settings.transform_config else "moe_sparsity_config"
        raise UserError(f"{METHOD} with a {key} is not supported.")
    formats: dict[str, Format] = {}
    for group in settings.config_groups.values():
        if group.weights:
            stored = _format(group.weights, group.input_activations, group.format or settings.format)
            formats |= dict.fromkeys(group.targets, stored)
    if not formats:
        raise UserError(f"{METHOD} with 0 schemes for its weights is not supported.")
    if "Embedding" in formats:
        raise UserError(f"{METHOD} with a quantized embedding is not supported.")
    return Schemes(tuple(_by_precedence(formats)), Modules.exactly(settings.ignore))


def _by_precedence(formats: dict[str, Format]) -> Iterator[Scheme]:
    """The library tries a module's name, then the patterns in the order of their text, then the module's class."""
    patterns = sorted(target for target in formats if target.startswith("re:"))
    names = sorted(formats.keys() - {*patterns, "Linear"})
    for each in dict.fromkeys(formats.values()):
        yield Scheme(each, Modules.exactly([name for name in names if formats[name] == each]))
    for pattern in patterns:
        yield Scheme(formats[pattern], Modules.exactly([pattern]))
    if "Linear" in formats:
        yield Scheme(formats["Linear"], HEAD)
        yield Scheme(formats["Linear"])


def _format(weights: _Numbers, inputs: _Numbers | None, layout: str) -> Format:
    kind = f"{weights.type}{weights.num_bits}"
    method = f"{kind} {METHOD}"
    demand(METHOD, "weights of", kind, list(_LAYOUTS))
    demand(METHOD, "dynamic weights", weights.dynamic, [False])
    demand(METHOD, "sub_block_structure", weights.sub_block_structure, [None])
    demand(method, "format", layout, [*_LAYOUTS[kind], "mixed-precision"])
    demand(method, "actorder", weights.actorder or None, [None, "weight", "static"])
    if kind == "int4":
        demand(method, "strategy", weights.strategy or "group", ["group"])
        demand(method, "group_size", weights.group_size, GROUPS)
        assert weights.group_size is not None
        return PackedInt4(weights.group_size, weights.symmetric)

    demand(method, "symmetric", weights.symmetric, [True])
    if kind == "float4":
        demand(method, "group_size", weights.group_size, list(_FP4_BY_GROUP))
        assert weights.group_size is not None
        return _FP4_BY_GROUP[weights.group_size]
    demand(method, "strategy", weights.strategy, ["tensor", "channel", "block", "group"])
    block = weights.block_structure if weights.strategy == "block" else None
    if weights.strategy == "group":
        block = 1, weights.group_size or 0
    return Fp8(block, activations=_activations(inputs, layout))


def _activations(inputs: _Numbers | None, layout: str) -> Activations:
    """One dynamic scale for a whole batch would tie requests together, so each token gets its own."""
    if inputs is None or (inputs.type, inputs.num_bits, inputs.symmetric) != ("float", 8, True):
        return "wide"
    if inputs.dynamic:
        return "powers of two" if layout == "mxfp8-quantized" else "dynamic"
    return "static" if inputs.strategy == "tensor" else "wide"


@dataclass(frozen=True)
class PackedInt4(Int4):
    symmetric: bool = True  # every zero point is 8, and none is stored

    def describe(self, dtype: str) -> str:
        return f"4-bit {METHOD}"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.weight_packed", (outputs, inputs // WORD), ["I32"])
        yield Expected(f"{part.module}.weight_scale", (outputs, inputs // self.group), FLOATS)
        if not self.symmetric:
            yield Expected(f"{part.module}.weight_zero_point", (outputs // WORD, inputs // self.group), ["I32"])

    def can_skip(self, name: str, stored: StoredTensor) -> bool:
        return name.endswith(".weight_shape")

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        import torch

        from baton.kernels.quantized import awq

        scales = reader.join(parts, "weight_scale", "float16", per_element=(1, self.group)).T.contiguous()
        if self.symmetric:
            zeros = torch.full_like(scales, 8, dtype=torch.int32)
        else:
            words = reader.join(parts, "weight_zero_point", "int32", per_element=(WORD, self.group))
            zeros = awq.unpack(words.T, awq.IN_ORDER)
        levels = reader.join(parts, "weight_packed", "int32", per_element=(1, WORD))
        return awq.AwqWeight(awq.repack_by_output(levels.T), awq.pack(zeros), scales)
