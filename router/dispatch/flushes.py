"""A flush reaches every pipeline, even one that starts later: its pool is empty, but the folder is not.

Pipelines report the latest flush that they know of, so it outlives the router that made it.
"""

import math
from collections.abc import Callable

from baton.common import messages as m
from baton.router.dispatch.fleet import Fleet
from baton.router.dispatch.records import Pipeline


class Flushes:
    def __init__(self, fleet: Fleet, send: Callable[[Pipeline, m.Command], None]) -> None:
        self._latest = 0.0
        self._fleet = fleet
        self._send = send

    def flush(self, now: float) -> None:
        self._latest = max(now, math.nextafter(self._latest, math.inf))  # another router's clock may be ahead
        self._tell_all(m.Flush(self._latest))

    def greet(self, pipeline: Pipeline) -> None:
        """Its stream has just come up, and has carried no request yet."""
        if self._latest:
            self._send(pipeline, m.Flush(self._latest, is_repeat=True))

    def hear(self, status: m.Status) -> None:
        if status.flushed_at > self._latest:
            self._latest = status.flushed_at
            self._tell_all(m.Flush(self._latest, is_repeat=True))

    def _tell_all(self, flush: m.Flush) -> None:
        for pipelines in self._fleet.pipelines.values():
            for pipeline in pipelines:
                self._send(pipeline, flush)
