"""Which modules the lists in a checkpoint's config name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from baton.common.errors import UserError

_ONLY_IN_A_PATTERN = re.compile(r"[\\\[(|^$+]")


@dataclass(frozen=True)
class Modules:
    """A word covers a module if it is a run of the module's dotted name, so mlp.gate does not cover mlp.gate_proj."""

    words: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of whole modules, which do not cover the modules in them
    patterns: tuple[str, ...] = ()  # regular expressions, matched from the start

    @classmethod
    def listed(cls, entries: Iterable[str] | None) -> "Modules":
        """An entry is a word, which may have * in it, or a regular expression, with or without "re:" before it."""
        words, patterns = [], []
        for entry in entries or ():
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
            elif _ONLY_IN_A_PATTERN.search(entry):
                patterns.append(rf"(?:{entry})(\.|$)")
            elif "*" in (word := entry.removesuffix(".*").strip(".")):
                pieces = map(re.escape, word.split("*"))
                patterns.append(rf"(.*\.)?{'.*'.join(pieces)}(\.|$)")
            else:
                words.append(word)
        return cls(words=tuple(words), patterns=tuple(patterns))

    @classmethod
    def exactly(cls, entries: Iterable[str] | None) -> "Modules":
        """An entry is a whole name, or "re:" and a regular expression."""
        names = tuple(entry for entry in entries or () if not entry.startswith("re:"))
        patterns = tuple(entry.removeprefix("re:") for entry in entries or () if entry.startswith("re:"))
        return cls(names=names, patterns=patterns)

    def __post_init__(self) -> None:
        for pattern in self.patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise UserError(f"The model's quantization_config has the bad pattern {pattern!r}: {error}.") from None

    def __contains__(self, module: str) -> bool:
        spellings = list(_spellings(module))
        if not self._names.isdisjoint(spellings):
            return True
        if self.words and any(not self._words.isdisjoint(_runs(spelling)) for spelling in spellings):
            return True
        return any(pattern.match(spelling) for pattern in self._compiled for spelling in spellings)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.names)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(self.words)

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.patterns]

    @cached_property
    def may_tell_experts_apart(self) -> bool:
        entries = (*self.words, *self.names, *self.patterns)
        return any(re.search(r"\bexperts\W+\d", entry) for entry in entries)


def _spellings(module: str) -> Iterator[str]:
    """A multimodal checkpoint has its text model under either of two prefixes."""
    yield module
    yield f"language_model.{module}"
    if module.startswith("model."):
        yield module.replace("model.", "model.language_model.", 1)


def _runs(name: str) -> Iterator[str]:
    words = name.split(".")
    return (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
