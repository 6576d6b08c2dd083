"""compressed-tensors, which llm-compressor writes: FP8, or 4 bits with eight neighbouring inputs in each int32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.formats.quantized import GROUPS, WORD, Int4, demand
from baton.common.checkpoints.formats.scope import Modules, Scope
from baton.common.errors import UserError
from baton.common.models.dtypes import FLOATS
from baton.common.models.fields import Count, convert
from baton.common.models.format import Expected, Format, Part, Reader, StoredTensor

if TYPE_CHECKING:
    from baton.kernels.interface import Weight

METHOD = "compressed-tensors"
_LAYOUTS = {"float": ["float-quantized", "naive-quantized"], "int": ["pack-quantized"]}


class _Weights(msgspec.Struct, frozen=True):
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
    weights: _Weights | None = None
    format: str | None = None  # overrides that of the whole


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None


def read_settings(raw: dict[str, Any]) -> Format:
    settings = convert(raw, _Settings, "quantization_config")
    demand(METHOD, "the sparsity format", (settings.sparsity_config or {}).get("format", "dense"), ["dense"])
    if settings.transform_config or settings.moe_sparsity_config:
        key = "transform_config" if settings.transform_config else "moe_sparsity_config"
        raise UserError(f"{METHOD} with a {key} is not supported.")
    schemes = {group.weights for group in settings.config_groups.values() if group.weights}
    if len(schemes) != 1:
        raise UserError(f"{METHOD} with {len(schemes)} schemes for its weights is not supported, only with one.")
    targets = [target for group in settings.config_groups.values() if group.weights for target in group.targets]
    scope = Scope(Modules.listed(settings.ignore), None if "Linear" in targets else Modules.listed(targets))
    if "lm_head" in scope or "Embedding" in targets:
        raise UserError(f"{METHOD} with a quantized lm_head or embedding is not supported.")

    [weights] = schemes
    demand(METHOD, "weights of", f"{weights.type}{weights.num_bits}", ["float8", "int4"])
    demand(METHOD, "dynamic weights", weights.dynamic, [False])
    demand(METHOD, "sub_block_structure", weights.sub_block_structure, [None])
    layouts = [group.format or settings.format for group in settings.config_groups.values() if group.weights]
    for layout in layouts:
        demand(f"{METHOD} {weights.type}{weights.num_bits}", "format", layout, _LAYOUTS[weights.type])
    if weights.type == "float":
        demand(f"FP8 {METHOD}", "strategy", weights.strategy, ["tensor", "channel", "block"])
        demand(f"FP8 {METHOD}", "symmetric", weights.symmetric, [True])
        return Fp8(weights.block_structure if weights.strategy == "block" else None, scope=scope)
    demand(f"4-bit {METHOD}", "strategy", weights.strategy or "group", ["group"])
    demand(f"4-bit {METHOD}", "group_size", weights.group_size, GROUPS)
    demand(f"4-bit {METHOD}", "actorder", weights.actorder or None, [None, "weight", "static"])
    assert weights.group_size is not None
    return PackedInt4(weights.group_size, weights.symmetric, scope=scope)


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
        return name.endswith(".weight_shape") or super().can_skip(name, stored)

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
