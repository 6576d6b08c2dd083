"""Which pipelines have which prefixes, as they tell it in `common/scheduler/holdings.py`.

It is one index from a name to the pipelines that have it, as a set of bits. So a look-up costs a prompt's names plus
the pipelines that have any of them, and never their product.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from baton.common import messages as m
from baton.router.dispatch.names import PromptNames
from baton.router.dispatch.records import Pipeline

Depths = dict[Pipeline, int]
"""In tokens, for the pipelines that have anything."""


def deeper(first: Depths, second: Depths) -> Depths:
    return first | {each: depth for each, depth in second.items() if depth > first.get(each, 0)}


@dataclass(slots=True)
class _Member:
    pipeline: Pipeline
    bit: int
    held: set[int] = field(default_factory=set)
    claims: dict[int, Sequence[int]] = field(default_factory=dict)  # by request
    claimants: dict[int, set[int]] = field(default_factory=dict)  # by name


class PrefixIndex:
    def __init__(self) -> None:
        self._members: dict[Pipeline, _Member] = {}
        self._of_bit: dict[int, _Member] = {}
        self._held: dict[int, int] = {}
        self._claimed: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._held) + len(self._claimed)

    # Changes

    def add(self, pipeline: Pipeline) -> None:
        if pipeline not in self._members:
            bit = next(1 << number for number in count() if 1 << number not in self._of_bit)
            self._members[pipeline] = self._of_bit[bit] = _Member(pipeline, bit)

    def remove(self, pipeline: Pipeline) -> None:
        """A new stream will bring all that it has."""
        member = self._members.pop(pipeline)
        del self._of_bit[member.bit]
        for name in member.held:
            _clear(self._held, name, member.bit)
        for name in member.claimants:
            _clear(self._claimed, name, member.bit)

    def note_holdings(self, pipeline: Pipeline, news: m.Prefixes) -> None:
        member, held = self._members[pipeline], self._held
        for name in array("Q", news.lost):
            if name in member.held:
                member.held.remove(name)
                _clear(held, name, member.bit)
        for name in array("Q", news.gained):
            member.held.add(name)
            held[name] = held.get(name, 0) | member.bit

    def set_claim(self, pipeline: Pipeline, request: int, names: Sequence[int]) -> None:
        """No names end it."""
        member = self._members.get(pipeline)
        if member is None:
            return
        for name in member.claims.pop(request, ()):
            member.claimants[name].remove(request)
            if not member.claimants[name]:
                del member.claimants[name]
                _clear(self._claimed, name, member.bit)
        if names:
            member.claims[request] = names
        for name in names:
            member.claimants.setdefault(name, set()).add(request)
            self._claimed[name] = self._claimed.get(name, 0) | member.bit

    # Look-ups

    def rows(self, names: PromptNames) -> Depths:
        return self._deepest(self._held, names.landmarks, names.rows)

    def resume_points(self, names: PromptNames) -> Depths:
        if not names.terms.has_points:
            return self.rows(names)
        return self._deepest(self._held, names.edges, names.points)

    def claims(self, names: PromptNames, counts: Callable[[int], bool]) -> Depths:
        """What is being read, or waits to be, by the requests that count."""

        def has(member: _Member, name: int) -> bool:
            return any(map(counts, member.claimants[name]))

        return self._deepest(self._claimed, names.landmarks, names.rows, has)

    def oldest_claimants(self, name: int) -> dict[Pipeline, int]:
        members = self._members_in(self._claimed.get(name, 0))
        return {member.pipeline: min(member.claimants[name]) for member in members}

    def _deepest(
        self,
        index: dict[int, int],
        depths: Sequence[int],
        names: Sequence[int],
        has: Callable[[_Member, int], bool] | None = None,
    ) -> Depths:
        found: Depths = {}
        seen = 0
        for depth, name in zip(reversed(depths), reversed(names), strict=True):
            if new := index.get(name, 0) & ~seen:
                for member in self._members_in(new):
                    if has is None or has(member, name):
                        found[member.pipeline] = depth
                        seen |= member.bit
        return found

    def _members_in(self, bits: int) -> Iterator[_Member]:
        while bits:
            lowest = bits & -bits
            yield self._of_bit[lowest]
            bits ^= lowest


def _clear(index: dict[int, int], name: int, bit: int) -> None:
    index[name] &= ~bit
    if not index[name]:
        del index[name]
