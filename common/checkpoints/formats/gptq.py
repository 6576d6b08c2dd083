"""GPTQ: 4 bits, with eight neighbouring inputs in each int32."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import msgspec

from baton.common.checkpoints.formats.quantized import GROUPS, WORD, Int4, demand
from baton.common.checkpoints.formats.schemes import HEAD, Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.errors import UserError
from baton.common.models.dtypes import FLOATS
from baton.common.models.fields import convert
from baton.common.models.format import Expected, Part, Reader, StoredTensor

if TYPE_CHECKING:
    from baton.kernels.interface import Weight

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""By `checkpoint_format`. The first version stores each zero point less one."""


class _Settings(msgspec.Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    rotation: str | None = None
    adapter: Any = None
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, Any] | None = None  # by pattern: "-:" leaves modules out, and the rest change their settings


@dataclass(frozen=True)
class Gptq(Int4):
    zero_offset: int = 1  # added to a stored zero point

    @classmethod
    def from_settings(cls, raw: dict[str, Any]) -> Schemes:
        settings = convert(raw, _Settings, "quantization_config")
        version = settings.checkpoint_format or settings.format or "gptq"
        demand("GPTQ", "bits", settings.bits, [4])
        demand("GPTQ", "group_size", settings.group_size, GROUPS)
        demand("GPTQ", "desc_act", settings.desc_act and not settings.static_groups, [False])
        demand("GPTQ", "checkpoint_format", version, list(ZERO_OFFSETS))
        demand("GPTQ", "is_marlin_format", settings.is_marlin_format, [False])
        demand("GPTQ", "pack_dtype", settings.pack_dtype, ["int32"])
        demand("GPTQ", "rotation", settings.rotation, [None])
        demand("GPTQ", "adapter", settings.adapter, [None])
        ignored = []
        for rule in settings.dynamic or {}:
            if not rule.startswith("-:"):
                raise UserError(f"GPTQ with other settings for the modules {rule!r} is not supported.")
            ignored.append("re:" + rule.removeprefix("-:"))
        targets = None
        if settings.modules_in_block_to_quantize:
            targets = Modules.listed(name for names in settings.modules_in_block_to_quantize for name in names)
        gptq = cls(settings.group_size, ZERO_OFFSETS[version])
        schemes = [Scheme(gptq, targets)]
        if settings.lm_head:
            schemes.append(Scheme(gptq, HEAD))
        return Schemes(tuple(schemes), Modules.listed(ignored))

    def describe(self, dtype: str) -> str:
        return "4-bit GPTQ"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.qweight", (inputs // WORD, outputs), ["I32"])
        yield Expected(f"{part.module}.qzeros", (inputs // self.group, outputs // WORD), ["I32"])
        yield Expected(f"{part.module}.scales", (inputs // self.group, outputs), FLOATS)

    def can_skip(self, name: str, stored: StoredTensor) -> bool:
        if name.endswith(".g_idx"):  # each input's group, which adds nothing unless the inputs were reordered
            return stored.dtype == "I32" and stored.content() == _groups_in_order(stored.nbytes // 4, self.group)
        if name.endswith(".bias"):  # AutoGPTQ gave every matrix one, of zeros
            return not stored.content().strip(b"\0")
        return False

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        from baton.kernels.quantized import awq

        join = partial(reader.join, parts, transposed=True)
        zeros = awq.unpack(join("qzeros", "int32", per_element=(WORD, self.group)), awq.IN_ORDER)
        return awq.AwqWeight(
            qweight=awq.repack_by_output(join("qweight", "int32", per_element=(1, WORD))),
            qzeros=awq.pack((zeros + self.zero_offset) & 15),
            scales=join("scales", "float16", per_element=(1, self.group)),
        )


@cache
def _groups_in_order(inputs: int, group: int) -> bytes:
    return array("i", [index // group for index in range(inputs)]).tobytes()
