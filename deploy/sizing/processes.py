"""When a process gets through its work: on a device of its own, or on cores that it shares with the others.

A job has a part in Python, which takes one core, and then a part in the kernels, which takes the device.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from baton.deploy.sizing.clock import Clock

# The rules of kernels/cpu/src/turns.cpp, which explains them.
SLOT_HANDICAP = 0.1
REST_RATIO = 7
STEP_PERIOD = 0.06

# These two are fitted to a real server, which `python -m benchmarks.sizing` runs.
_CORES_LOST = 1.5  # to each process that runs Python: the thread that it displaces keeps the others waiting
_IDLE_CORES = 0.14  # to Ray, the heartbeats and the passing of turns
_LEAST_SPEED = 0.05


class Process(Protocol):
    def do(self, python_seconds: float, kernel_seconds: float, then: Callable[..., None], *arguments: Any) -> None:
        """Jobs run one after another."""


class Hardware(Protocol):
    def process(self, *, is_urgent: bool = False) -> Process: ...

    def disturb(self, seconds: float) -> None:
        """A thread that nobody waits for takes a core for that long."""


class OwnDevices:
    """No process slows another."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def process(self, *, is_urgent: bool = False) -> Process:
        return _LoneProcess(self._clock)

    def disturb(self, seconds: float) -> None:
        pass


class _LoneProcess:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._free_at = 0.0

    def do(self, python_seconds: float, kernel_seconds: float, then: Callable[..., None], *arguments: Any) -> None:
        self._free_at = max(self._clock.now, self._free_at) + python_seconds + kernel_seconds
        self._clock.at(self._free_at, then, *arguments)


class _Rank(IntEnum):
    RESTED = 0
    ORDINARY = 1
    RESTING = 2


@dataclass(eq=False)
class _Claim:
    """A process's wish for the cores, and its memory of the last one."""

    slot: int
    is_urgent: bool
    then: Callable[[], None]
    left_to_do: float = 0.0  # in seconds on idle cores
    due: float = 0.0  # urgent: when its rest ends; otherwise its place in the queue
    started: float | None = None
    used: float = 0.0
    left: float = 0.0


class SharedCores:
    """The stages of one host take turns on all its cores, and Python in any process slows the one that has the turn."""

    def __init__(self, clock: Clock, cores: int) -> None:
        self._clock = clock
        self._cores = cores
        self._slots = 0
        self._claims: list[_Claim] = []
        self._holder: _Claim | None = None
        self._in_python = 0
        self._urgent_time = 0.0  # for which urgent stages have kept others waiting, and which no rest counts
        self._updated = 0.0
        self._alarms = 0

    def process(self, *, is_urgent: bool = False) -> Process:
        """Of stages that are not urgent, one that was made earlier goes first."""
        self._slots += 1
        return _SharingProcess(self, self._slots, is_urgent)

    def disturb(self, seconds: float) -> None:
        self.interpret(seconds, lambda: None)

    def interpret(self, seconds: float, then: Callable[[], None]) -> None:
        def end() -> None:
            self._count_python(-1)
            then()

        self._count_python(1)
        self._clock.after(seconds, end)

    def enter(self, claim: _Claim, seconds: float) -> None:
        self._catch_up()
        claim.left_to_do = seconds
        if claim.is_urgent:
            rest = max(claim.used, min(claim.used * REST_RATIO, STEP_PERIOD - claim.used))
            claim.due = max(self._rest_time, claim.left + rest)
        else:
            claim.due = self._clock.now + claim.slot * SLOT_HANDICAP
        self._claims.append(claim)
        self._pass_turn()

    @property
    def _rest_time(self) -> float:
        return self._clock.now - self._urgent_time

    @property
    def _speed(self) -> float:
        return max(1 - (_IDLE_CORES + _CORES_LOST * self._in_python) / self._cores, _LEAST_SPEED)

    def _count_python(self, change: int) -> None:
        self._catch_up()
        self._in_python += change
        self._pass_turn()

    def _catch_up(self) -> None:
        if self._holder:
            self._holder.left_to_do -= (self._clock.now - self._updated) * self._speed
        self._updated = self._clock.now

    def _standing(self, claim: _Claim) -> tuple[_Rank, float]:
        if not claim.is_urgent:
            return _Rank.ORDINARY, claim.due
        if claim.started is not None or claim.due <= self._rest_time:
            return _Rank.RESTED, claim.due
        return _Rank.RESTING, claim.due

    def _pass_turn(self) -> None:
        """Gives the cores to the best claim, until it is done or a rest ends."""
        self._alarms += 1
        holder = self._holder = min(self._claims, key=self._standing, default=None)
        if holder is None:
            return
        if holder.started is None:
            holder.started = self._clock.now
            if holder.is_urgent:
                holder.due = min(holder.due, self._rest_time)
        seconds = max(holder.left_to_do, 0.0) / self._speed
        resting = [claim for claim in self._claims if claim.is_urgent and not holder.is_urgent]
        first = min(resting, key=lambda claim: claim.due, default=None)
        if first and first.due - self._rest_time < seconds:
            self._clock.after(first.due - self._rest_time, self._end_rest, self._alarms, first)
        else:
            self._clock.after(seconds, self._leave, self._alarms, holder)

    def _end_rest(self, alarm: int, claim: _Claim) -> None:
        if alarm == self._alarms:
            self._catch_up()
            claim.due = self._rest_time
            self._pass_turn()

    def _leave(self, alarm: int, claim: _Claim) -> None:
        if alarm != self._alarms:
            return
        assert claim.started is not None
        self._catch_up()
        self._claims.remove(claim)
        claim.used = self._clock.now - claim.started
        if claim.is_urgent and not all(other.is_urgent for other in self._claims):
            self._urgent_time += claim.used
        claim.left, claim.started = self._rest_time, None
        self._pass_turn()
        claim.then()


class _SharingProcess:
    def __init__(self, cores: SharedCores, slot: int, is_urgent: bool) -> None:
        self._cores = cores
        self._claim = _Claim(slot, is_urgent, then=self._finish)
        self._jobs: deque[tuple[float, float, Callable[..., None], tuple[Any, ...]]] = deque()

    def do(self, python_seconds: float, kernel_seconds: float, then: Callable[..., None], *arguments: Any) -> None:
        self._jobs.append((python_seconds, kernel_seconds, then, arguments))
        if len(self._jobs) == 1:
            self._begin()

    def _begin(self) -> None:
        self._cores.interpret(self._jobs[0][0], self._run_kernels)

    def _run_kernels(self) -> None:
        if seconds := self._jobs[0][1]:
            self._cores.enter(self._claim, seconds)
        else:
            self._finish()

    def _finish(self) -> None:
        _, _, then, arguments = self._jobs.popleft()
        if self._jobs:
            self._begin()
        then(*arguments)
