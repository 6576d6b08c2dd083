"""Simulated time, and the real processor time that the state machines take meanwhile."""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Clock:
    """Events that are due at the same time happen in the order in which they were set."""

    def __init__(self) -> None:
        self.now = 0.0
        self.processor_seconds: defaultdict[str, float] = defaultdict(float)  # real ones, by account
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when: float, act: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._order), act, arguments))

    def after(self, seconds: float, act: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + seconds, act, *arguments)

    def run(self, until: float = math.inf) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, act, arguments = heapq.heappop(self._events)
            act(*arguments)
        if until < math.inf:
            self.now = until

    def timed(self, account: str, act: Callable[..., T], *arguments: Any) -> T:
        began = time.thread_time()
        result = act(*arguments)
        self.processor_seconds[account] += time.thread_time() - began
        return result
