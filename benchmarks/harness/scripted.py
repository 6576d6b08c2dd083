"""A prefill and a decode pipeline that compute nothing. A router reaches them as it does real ones."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from queue import Empty, SimpleQueue

from baton.common import messages as m
from baton.common.transfer.control import Commands, ControlServer, ControlStream, FromRouter
from baton.common.transfer.credentials import Credentials

ROLES: tuple[m.Role, ...] = ("prefill", "decode")
STEP_SECONDS = 0.01
CHUNK_TOKENS = 2048
_STATUS = m.Status(m.Blocks(1, 1, 0, 0), waiting=0, running=0, counters={})


def _logprob(token: int, alternatives: int | None) -> m.Logprob | None:
    if alternatives is None:
        return None
    return m.Logprob(-1 / 7, tuple((token + rank, -(rank + 1) / 7) for rank in range(alternatives)))


class ScriptedPipelines:
    """Each step commits a chunk of every prompt that is being read, and gives every other request a token."""

    def __init__(self, credentials: Credentials) -> None:
        self.script: Sequence[int] = [100]  # every answer, repeated until its max_tokens
        self.held = False  # answers stop after their first token
        self._inbox: SimpleQueue[tuple[m.Role, FromRouter]] = SimpleQueue()
        self._servers = [ControlServer(partial(self._deliver, role), "127.0.0.1", credentials) for role in ROLES]
        self.addresses = [server.address for server in self._servers]
        self._streams: dict[m.Role, ControlStream] = {}
        self._events: dict[m.Role, list[m.Event]] = {role: [] for role in ROLES}
        self._opened: dict[int, m.Open] = {}
        self._running: dict[int, Iterator[m.Event | None]] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for server in self._servers:
            server.close()

    def _deliver(self, role: m.Role, message: FromRouter) -> None:
        self._inbox.put((role, message))

    def _run(self) -> None:
        while not self._closed.wait(STEP_SECONDS):
            self._take_commands()
            self._events["decode"] += filter(None, (next(life, None) for life in self._running.values()))
            for role, events in self._events.items():
                if events:
                    self._streams[role].send(m.Report(events, _STATUS))
                    self._events[role] = []

    def _take_commands(self) -> None:
        while True:
            try:
                role, message = self._inbox.get_nowait()
            except Empty:
                return
            self._streams[role] = message.stream
            if isinstance(message, Commands):
                for command in message.commands:
                    self._obey(role, command)

    def _obey(self, role: m.Role, command: m.Command) -> None:
        events = self._events[role]
        match command:
            case m.Open():
                self._opened[command.request] = command
                events.append(m.Granted(command.request, command.attempt, start=0, remote=True))
            case m.Read():
                events.append(m.Admitted(command.request, command.attempt, cached=0))
                self._running[command.request] = self._life(self._opened.pop(command.request))
            case m.Abort() if role == "decode":
                self._running.pop(command.request, None)
            case m.Query():
                events.append(m.Answered(command.number))

    def _life(self, opened: m.Open) -> Iterator[m.Event | None]:
        """What decode reports of a request in each step."""
        name, sampling = (opened.request, opened.attempt), opened.sampling
        for start in range(0, opened.prompt_length - 1, CHUNK_TOKENS):
            end = min(start + CHUNK_TOKENS, opened.prompt_length - 1)
            score, now = _logprob(100, opened.top_logprobs), time.time()
            scores = (score,) * (end - start) if score else ()
            yield m.Committed(*name, start, end, "prefill-0", scores, spans=((now, now), (now, now)))
        for count, token in zip(range(1, sampling.max_tokens + 1), itertools.cycle(self.script)):
            finish: m.Finish | None = "length" if count == sampling.max_tokens else None
            yield m.Generated(*name, token, _logprob(token, sampling.logprobs), finish)
            while self.held:
                yield None
