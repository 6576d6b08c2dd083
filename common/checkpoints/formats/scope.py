"""Which modules a checkpoint quantized, from the lists in its config."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from baton.common.errors import UserError


@dataclass(frozen=True)
class Modules:
    """A name covers a module if it is a run of the module's dotted words, so mlp.gate does not cover mlp.gate_proj."""

    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()  # regular expressions, matched from the start

    @classmethod
    def listed(cls, entries: Iterable[str] | None) -> "Modules":
        """An entry is a name, a name with * in it, or "re:" and a regular expression."""
        names, patterns = [], []
        for entry in entries or ():
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
            elif "*" in entry:
                pieces = map(re.escape, entry.replace(".*", "*").split("*"))
                patterns.append(rf"(.*\.)?{'.*'.join(pieces)}(\.|$)")
            else:
                names.append(entry.replace("language_model.", "").strip("."))
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise UserError(f"The model's quantization_config has the bad pattern {pattern!r}: {error}.") from None
        return cls(tuple(names), tuple(patterns))

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        if self.names and not self._names.isdisjoint(runs):
            return True
        # A multimodal checkpoint has its text model under either of these prefixes.
        spellings = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
        return any(re.match(pattern, spelling) for pattern in self.patterns for spelling in spellings)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True)
class Scope:
    ignored: Modules = Modules()
    targets: Modules | None = None  # None: every linear layer

    def __contains__(self, module: str) -> bool:
        return (self.targets is None or module in self.targets) and module not in self.ignored
