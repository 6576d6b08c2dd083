"""What a pipeline tells the routers about prefixes: those that it has, and those that it is about to have.

A *claim* is a request's prompt, from when it comes to the pipeline until it has been read. Routers hear of claims at
once, and of other changes with them or at the next tick. What they know may be stale, which costs only time.

Of the rows of every token they hear only the landmarks, which `keys.py` explains. Resume points are few, and lie at any
block's edge, so they hear of each.
"""

from collections import Counter

from baton.common import messages as m
from baton.common.scheduler.keys import is_landmark, point_name, rows_name
from baton.common.scheduler.limits import Limits


class Holdings:
    def __init__(self, limits: Limits) -> None:
        paging = limits.paging
        self.claims: dict[int, bytes] = {}  # by request, the names of its prompt's landmarks
        self.is_urgent = False  # the news should not wait for a tick
        self._rows_group = 0 if paging.keeps_every_token else None
        self._points_group = len(paging.groups) - 1 if paging.has_points else None
        self._copies: Counter[bytes] = Counter()  # by name: the pool and a tier may each have one
        self._changed: dict[bytes, None] = {}  # names that have been gained or lost, and not both, since the last news
        self._changed_claims: dict[int, None] = {}
        self._terms = None
        if limits.prefix_cache:
            self._terms = m.CacheTerms(
                page_size=paging.page_size,
                key_overlap=limits.key_overlap,
                short_context=limits.short_context,
                has_points=paging.has_points,
                least_tokens=limits.least_shared_tokens,
                chunk_tokens=limits.chunk_tokens,
                has_links=limits.has_links,
            )

    def gain(self, group: int, key: bytes) -> None:
        if name := self._name(group, key):
            self._copies[name] += 1
            if self._copies[name] == 1:
                self._note_change(name)

    def lose(self, group: int, key: bytes) -> None:
        if name := self._name(group, key):
            self._copies[name] -= 1
            if not self._copies[name]:
                del self._copies[name]
                self._note_change(name)

    def _name(self, group: int, key: bytes) -> bytes | None:
        if group == self._points_group:
            return point_name(key)
        if group == self._rows_group and is_landmark(key):
            return rows_name(key)
        return None

    def _note_change(self, name: bytes) -> None:
        if name in self._changed:
            del self._changed[name]
        else:
            self._changed[name] = None

    def claim(self, request: int, names: bytes) -> None:
        if names:
            self.claims[request] = names
            self._changed_claims[request] = None
            self.is_urgent = True

    def end_claim(self, request: int) -> None:
        if self.claims.pop(request, None):
            self._changed_claims[request] = None
            self.is_urgent = True

    def take_news(self) -> m.Prefixes | None:
        """What has changed since the last call."""
        self.is_urgent = False
        if not (self._changed or self._changed_claims):
            return None
        news = m.Prefixes(
            gained=b"".join([name for name in self._changed if name in self._copies]),
            lost=b"".join([name for name in self._changed if name not in self._copies]),
            claims=tuple([(request, self.claims.get(request, b"")) for request in self._changed_claims]),
        )
        self._changed, self._changed_claims = {}, {}
        return news

    def everything(self) -> m.Prefixes:
        """For a new stream. Call it right after `take_news`, since the next news builds on it."""
        return m.Prefixes(gained=b"".join(self._copies), claims=tuple(self.claims.items()), terms=self._terms)
