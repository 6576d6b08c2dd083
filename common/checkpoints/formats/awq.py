"""AWQ: 4 bits in the GEMM layout, with a scale and a zero point for each group of inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from baton.common.checkpoints.formats.quantized import GROUPS, WORD, Int4, demand
from baton.common.checkpoints.formats.schemes import Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.models.dtypes import FLOATS
from baton.common.models.fields import convert
from baton.common.models.format import Expected, Part, Reader

if TYPE_CHECKING:
    from baton.kernels.interface import Weight


class _Settings(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


@dataclass(frozen=True)
class Awq(Int4):
    @classmethod
    def from_settings(cls, raw: dict[str, Any]) -> Schemes:
        group = raw.get("group_size", raw.get("q_group_size", 128))
        demand("AWQ", "bits", raw.get("bits", raw.get("w_bit", 4)), [4])
        for key in ("version", "format", "checkpoint_format"):  # three libraries' names for the layout
            demand("AWQ", key, str(raw.get(key) or "gemm").lower(), ["gemm"])
        for key in ("desc_act", "lm_head", "rotation", "adapter"):  # GPTQModel writes AWQ too
            demand("AWQ", key, raw.get(key) or None, [None])
        demand("AWQ", "zero_point", raw.get("zero_point", True), [True])
        demand("AWQ", "backend", raw.get("backend") or "auto", ["auto", "autoawq"])
        demand("AWQ", "group_size", group, GROUPS)
        ignored = convert(raw, _Settings, "quantization_config").modules_to_not_convert
        return Schemes((Scheme(cls(int(group))),), Modules.listed(ignored))

    def describe(self, dtype: str) -> str:
        return "4-bit AWQ"

    def tensors(self, part: Part) -> Iterator[Expected]:
        outputs, inputs = part.stored_shape
        yield Expected(f"{part.module}.qweight", (inputs, outputs // WORD), ["I32"])
        yield Expected(f"{part.module}.qzeros", (inputs // self.group, outputs // WORD), ["I32"])
        yield Expected(f"{part.module}.scales", (inputs // self.group, outputs), FLOATS)

    def read(self, reader: Reader, parts: Sequence[Part]) -> Weight:
        from baton.kernels.quantized.awq import AwqWeight

        join = partial(reader.join, parts, transposed=True)
        return AwqWeight(
            qweight=join("qweight", "int32", per_element=(WORD, 1)),
            qzeros=join("qzeros", "int32", per_element=(WORD, self.group)),
            scales=join("scales", "float16", per_element=(1, self.group)),
        )
