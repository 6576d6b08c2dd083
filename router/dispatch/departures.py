"""Tells pipelines that a peer has ended, so that they need not wait for its links and loans to time out."""

from collections import deque
from collections.abc import Callable

from baton.common import messages as m
from baton.router.dispatch.fleet import Fleet
from baton.router.dispatch.records import Pipeline

MOST_REPEATED = 256  # for each pipeline. Older departures are left to the timeouts.


class Departures:
    def __init__(self, fleet: Fleet, send: Callable[[Pipeline, m.Command], None]) -> None:
        self._fleet = fleet
        self._send = send
        self._notices: dict[Pipeline, deque[m.Forget]] = {}  # for each one that has been up and has not ended

    def greet(self, pipeline: Pipeline) -> None:
        """Its stream has just come up. If it had one before, that may have lost any notice."""
        for notice in self._notices.setdefault(pipeline, deque(maxlen=MOST_REPEATED)):
            self._send(pipeline, notice)

    def announce(self, ended: Pipeline) -> None:
        self._notices.pop(ended, None)
        notice, roles = m.Forget(ended.layout), _peer_roles(ended)
        for role in roles:
            for peer in self._fleet.pipelines[role]:
                self._send(peer, notice)
        for peer, notices in self._notices.items():  # also those whose stream is down
            if peer.role in roles:
                notices.append(notice)


def _peer_roles(pipeline: Pipeline) -> tuple[m.Role, ...]:
    if pipeline.role == "prefill":
        return ("decode",)
    return ("prefill", "decode") if pipeline.has_links else ("prefill",)  # decode pipelines fetch from each other
