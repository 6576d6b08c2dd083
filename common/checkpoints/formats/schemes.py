"""The format of each matrix of a quantized checkpoint, which may have several."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from baton.common.checkpoints.formats.scope import Modules
from baton.common.models.dense import Dense
from baton.common.models.format import Format, Formats, StoredTensor
from baton.common.models.stacks import of_first_expert

NO_MODULES = Modules()
HEAD = Modules.exactly(["lm_head"])

ACTIVATION_TENSORS = (
    ".input_global_scale",
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")),
)
"""Calibrated for quantizing activations or KV. Only FP8's input scales are used, and an FP8 KV cache has no scales."""

_SIGNS_OF_QUANTIZATION = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "qzeros")


class Scheme(NamedTuple):
    format: Format
    targets: Modules | None = None  # None: every matrix that quantizers usually convert


@dataclass(frozen=True)
class Schemes(Formats):
    """Configs leave much unsaid, so once the tensors' names are known, those alone tell what is quantized.

    No field holds a set, since stages compare their models by `repr`, and each process orders a set in its own way.
    """

    schemes: tuple[Scheme, ...]  # the first that targets a module holds
    ignored: Modules = NO_MODULES
    own_names: tuple[tuple[str, str], ...] = ()  # as `Family.own_names`
    stored: tuple[str, ...] = ()  # the modules with quantized tensors, if known; expert 0 stands for all

    def describe(self, dtype: str) -> str:
        return " and ".join(dict.fromkeys(each.describe(dtype) for each in self._formats)) or dtype

    def of_module(self, module: str, *, usually: bool = True) -> Format:
        if not self._tells_experts_apart:  # a model has tens of thousands
            module = of_first_expert(module)
        if (module, usually) not in self._found:
            self._found[module, usually] = self._find(module, usually)
        return self._found[module, usually]

    def as_stored(self, tensors: Iterable[str] | None) -> Self:
        """If nothing is quantized, the config still holds, so that the checkpoint is refused for what it lacks."""
        named = (name.rpartition(".") for name in tensors or ())
        modules = {of_first_expert(module) for module, _, suffix in named if suffix in _SIGNS_OF_QUANTIZATION}
        return replace(self, stored=tuple(sorted(modules)))

    def tensor_name(self, stored: str) -> str:
        module, _, suffix = stored.rpartition(".")
        if suffix == "activation_scale":  # transformers' name for it
            return f"{module}.input_scale"
        return self.of_module(module).tensor_name(stored) if suffix in _SIGNS_OF_QUANTIZATION else stored

    def can_skip(self, name: str, stored: StoredTensor) -> bool:
        return name.endswith(ACTIVATION_TENSORS) or any(each.can_skip(name, stored) for each in self._formats)

    def grain(self) -> int:
        grains = [grain for each in self._formats if (grain := each.grain())]
        return math.lcm(*grains) if grains else 0

    def _find(self, module: str, usually: bool) -> Format:
        names = list(self._names(module))
        if not self.stored:
            if any(name in self.ignored for name in names):
                return Dense()
        elif of_first_expert(module) not in self._stored:
            return Dense()
        elif len(self._formats) == 1:
            return self._formats[0]
        for scheme in self.schemes:
            if scheme.targets is None:
                if usually or self.stored:
                    return scheme.format
            elif any(name in scheme.targets for name in names):
                return scheme.format
        return Dense()

    def _names(self, module: str) -> Iterator[str]:
        """As the config may call it: by Baton's name or the publisher's, or by that of all its layer's experts."""
        names = {module}
        for pattern, replacement in self.own_names:  # transformers makes only some of the changes
            names |= {re.sub(pattern, replacement, name) for name in names}
        for name in names:
            yield name
            if found := re.match(r".*\.experts(?=\.\d)", name):
                yield found[0]

    @cached_property
    def _stored(self) -> frozenset[str]:
        return frozenset(self.stored)

    @cached_property
    def _formats(self) -> list[Format]:
        return list(dict.fromkeys(scheme.format for scheme in self.schemes))

    @cached_property
    def _tells_experts_apart(self) -> bool:
        lists = self.ignored, *(scheme.targets for scheme in self.schemes)
        return any(each.may_tell_experts_apart for each in lists if each)

    @cached_property
    def _found(self) -> dict[tuple[str, bool], Format]:
        return {}
