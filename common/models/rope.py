"""A model's rotary position embedding, as its config describes it."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec

from baton.common.errors import UserError
from baton.common.models.fields import Count, Factor, convert

RopeType = Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]

_WITHOUT_EFFECT = (
    "finetuned",  # a remark in early YaRN configs
    "max_position_embeddings",  # Mistral repeats it here
    # M-RoPE shares the frequencies among an image's axes. A text token has the same position on all of them.
    "mrope_section",
    "mrope_interleaved",
)


class Rope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The config's `rope_parameters`."""

    rope_type: RopeType
    rope_theta: Annotated[float, msgspec.Meta(gt=1, lt=1e30)]
    original_max_position_embeddings: Count
    factor: Factor = 1.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    low_freq_factor: Factor = 1.0  # llama3
    high_freq_factor: Factor = 4.0
    short_factor: tuple[Factor, ...] = ()  # longrope
    long_factor: tuple[Factor, ...] = ()
    attention_factor: Factor | None = None  # longrope and yarn
    beta_fast: Factor = 32.0  # yarn, from here on
    beta_slow: Factor = 1.0
    attn_factor: Factor = 1.0  # YaRN's own name for a multiplier of the amplitude that follows from the factor
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=1000)] = 0.0  # of any type: see `query_scales`

    def rotary_size(self, head_size: int) -> int:
        """The features of a head that rotate."""
        size = int(head_size * self.partial_rotary_factor)
        return size // 2 * 2 if self.spans_whole_head else size

    @property
    def spans_whole_head(self) -> bool:
        """Whether the pairs and frequencies are those of a whole head's rotation, of which only the fastest turn."""
        return self.rope_type == "proportional"

    def check_fits(self, head_size: int) -> None:
        size = self.rotary_size(head_size)
        if size % 2 or not size or (self.spans_whole_head and head_size % 2):
            raise UserError(
                f"RoPE needs a positive even number of features, but gets {size} of the head size {head_size}."
            )
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == size // 2:
            raise UserError(
                f"The model's longrope scaling needs {size // 2} numbers in short_factor and in long_factor."
            )

    def uses_long_factors(self, context: int) -> bool:
        """Whether a sequence of that length does, for all its positions."""
        return self.rope_type == "longrope" and context > self.original_max_position_embeddings

    def context_length(self, stated: int) -> int:
        """Configs with linear or YaRN scaling usually still state the length from before it was stretched."""
        if self.rope_type not in ("linear", "yarn"):
            return stated
        stretched = math.floor(self.original_max_position_embeddings * self.factor)
        return min(max(stated, stretched), 2**31 - 1)


def short_context(ropes: Iterable[Rope], context: int) -> int:
    """The longest sequence that takes LongRoPE's short frequencies, or 0 if all within the context take the same."""
    lengths = {rope.original_max_position_embeddings for rope in ropes if rope.uses_long_factors(context)}
    if len(lengths) > 1:
        raise UserError("The model's longrope layers need the same original_max_position_embeddings.")
    return max(lengths, default=0)


def with_one_type(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keys that are not null, with `type` under its newer name. So one set can override another."""
    fields = {key: value for key, value in (given or {}).items() if value is not None}
    if "type" in fields:
        fields.setdefault("rope_type", fields.pop("type"))
    return fields


def read_rope(given: Mapping[str, Any], defaults: Mapping[str, Any], max_positions: int, head_size: int) -> Rope:
    fields = {key: value for source in (defaults, given) for key, value in source.items() if value is not None}
    fields = {key: value for key, value in fields.items() if key not in _WITHOUT_EFFECT}
    if fields.get("rope_type") == "mrope":
        del fields["rope_type"]
    kind = fields.setdefault("rope_type", "default")
    if kind == "default" and fields.get("factor", 1) != 1:
        raise UserError("The model's RoPE scaling has a factor, but no rope_type that says how to apply it.")
    if kind not in get_args(RopeType):
        raise UserError(f"RoPE scaling of type {kind!r} is not supported; Baton knows {', '.join(get_args(RopeType))}.")
    fields.setdefault("original_max_position_embeddings", max_positions)
    rope = convert(fields, Rope, "RoPE configuration")
    if kind in ("yarn", "longrope") and "factor" not in fields:
        rope = msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    elif kind in ("linear", "llama3") and "factor" not in fields:
        raise UserError(f"The model's {kind} RoPE scaling has no factor.")
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise UserError("The model's RoPE scaling needs a high_freq_factor above its low_freq_factor.")
    if kind == "longrope" and rope.llama_4_scaling_beta:
        raise UserError("Baton does not apply a llama_4_scaling_beta together with longrope.")

    rope.check_fits(head_size)
    if kind == "longrope" and rope.original_max_position_embeddings < 2:
        raise UserError("The model's longrope scaling needs an original_max_position_embeddings above 1.")
    return rope
