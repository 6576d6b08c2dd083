"""What a family of models says about itself."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec

from baton.common.models.layer import Layer
from baton.common.models.stacks import STACKS, Stacks
from baton.kernels.operations import Value

Defaults = Mapping[str, object]
Window = Literal["never", "always", "with use_sliding_window"]


class Family(msgspec.Struct, frozen=True):
    """A subclass's fields are the keys of config.json that only this family reads, with transformers' defaults."""

    architecture: ClassVar[str]
    defaults: ClassVar[Defaults] = {}
    """What transformers assumes when one of the keys that all families share is absent."""
    only_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Adds to `ONLY_VALUES` in checkpoints/config.py, or overrides it."""
    window: ClassVar[Window] = "never"
    """When the config's `sliding_window` applies."""
    partial_rotation: ClassVar[bool] = False
    """Whether transformers honours a `partial_rotary_factor` for this family."""
    proportional_rope: ClassVar[bool] = False
    """Whether it may have the RoPE of that type."""
    scales_queries: ClassVar[bool] = False
    """Whether its RoPE may have a `llama_4_scaling_beta`."""
    norm_offset: ClassVar[float] = 0.0
    """Added to every norm's stored weight."""
    fits_float16: ClassVar[bool] = True
    """Whether its activations stay within float16's range."""
    stacks: ClassVar[Stacks] = STACKS
    """The tensors that hold all the experts of a layer, if its checkpoints have any."""
    own_names: ClassVar[Mapping[str, str]] = {}
    """Undoes `tensor_name` for a matrix, which a quantizer lists under the publisher's name: by regular expression."""

    def forward(self, layer: Layer, hidden: Value) -> None:
        """Record one layer, which adds to `hidden` in place."""
        raise NotImplementedError

    def slides(self, index: int) -> bool:
        """Whether a layer has the sliding window, if the config lists no `layer_types`."""
        return True

    def sliding_rope_theta(self) -> float | None:
        """If the sliding layers have a RoPE of their own: its theta, unless `rope_parameters` gives one."""
        return None

    def chosen_tokens(self) -> int:
        """With sparse attention, how many positions an indexer chooses for each token."""
        return 0

    def shares_choice(self, index: int) -> bool:
        """Whether there is such a layer, and it attends to what an earlier layer's indexer chose."""
        return False

    def mtp(self) -> "MtpModule | None":
        """If its config gives it layers for multi-token prediction."""
        return None

    def embedding_scale(self, hidden_size: int, dtype: str) -> float:
        """`dtype` is the checkpoint's."""
        return 1.0

    def logit_scale(self) -> float:
        return 1.0

    def logit_cap(self) -> float | None:
        """The bound that the logits approach softly, after their scale."""
        return None

    def logit_count(self, vocab_size: int) -> int:
        return vocab_size

    @classmethod
    def standardize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The config in the spelling that all families share."""
        return raw

    def tensor_name(self, stored: str) -> str | None:
        """A stored tensor's name in Llama's scheme, or None if the model runs without it."""
        return stored


class MtpModule(msgspec.Struct, frozen=True, kw_only=True):
    """A checkpoint's first module for multi-token prediction, by its stored names. `mtp.py` says what it computes."""

    family: Family  # records its layers, which count from 0
    prefixes: tuple[str, ...]  # of each of those layers
    embedding_norm: str
    hidden_norm: str
    fusion: str
    final_norm: str
    chooses_once: bool = False  # whether a draft's later guesses attend to what the indexer chose for its first


def is_in_layers(stored: str, first: int, count: int) -> bool:
    """Whether a tensor is of one of the `count` layers from `first` on."""
    found = re.match(r"model\.layers\.(\d{1,9})\.", stored)
    return found is not None and 0 <= int(found[1]) - first < count
