"""The order in which a pipeline's runnable requests get their turns."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic

from baton.common.scheduler.state import T

_PATIENCE = 4


class Line(Generic[T]):
    """Tenants in order of a key that is unique and does not change while they stand in line."""

    def __init__(self, key: Callable[[T], tuple[int, ...]]) -> None:
        self._key = key
        self._tenants: list[T] = []

    def __len__(self) -> int:
        return len(self._tenants)

    def __iter__(self) -> Iterator[T]:
        return iter(self._tenants)

    def __contains__(self, tenant: T) -> bool:
        index = bisect_left(self._tenants, self._key(tenant), key=self._key)
        return index < len(self._tenants) and self._tenants[index] is tenant

    @property
    def first(self) -> T:
        return self._tenants[0]

    def add(self, tenant: T) -> None:
        if tenant not in self:
            insort(self._tenants, tenant, key=self._key)

    def discard(self, tenant: T) -> None:
        if tenant in self:
            del self._tenants[bisect_left(self._tenants, self._key(tenant), key=self._key)]


def by_age() -> Line[T]:
    return Line(lambda tenant: (tenant.request,))


class Lanes(Generic[T]):
    """Streams take turns. Prompts go shortest first, but age: newcomers pass a prompt only until the pipeline
    has read four times that prompt's length since it arrived, so none starves."""

    def __init__(self) -> None:
        self.streams: OrderedDict[T, None] = OrderedDict()
        self.prompts: Line[T] = Line(lambda tenant: (tenant.rank, tenant.request))
        self.alone: Line[T] = by_age()
        self.tokens_read = 0

    def add(self, tenant: T) -> None:
        if tenant.alone:
            self.alone.add(tenant)
        elif tenant.samples and tenant.unread == 1:
            self.streams[tenant] = None
        else:
            tenant.rank = tenant.rank or self.tokens_read + _PATIENCE * tenant.unread
            self.prompts.add(tenant)

    def discard(self, tenant: T) -> None:
        if tenant in self.streams:
            del self.streams[tenant]
        else:
            self.prompts.discard(tenant)
            self.alone.discard(tenant)
