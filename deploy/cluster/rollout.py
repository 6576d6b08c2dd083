"""Decides each action of a rollout. It is pure: `rollouts.py` carries the actions out, and so does the simulator.

With room:      Start all the new --> Serve them --> Drain the old --> Done
Without room:   Retire one old, Start one new, and so on, while the old keep a pipeline of each role. Serve the new
                once they have half of decode, or let calls wait if they have none. Drain the old, and Start the rest.

If a Start fails, the same actions lead back to the old version.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from baton.common.messages import Role


class Pipeline(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def version(self) -> str: ...
    @property
    def state(self) -> str: ...


@dataclass(frozen=True)
class Start:
    """All of these pipelines, or none. Answer with `started`, `found_no_room` or `failed`."""

    version: str
    counts: Mapping[Role, int]
    waits_for_room: bool  # there is nothing left to retire


@dataclass(frozen=True)
class Serve:
    """Give new calls to this version. With none, they wait."""

    version: str | None


@dataclass(frozen=True)
class Retire:
    """Its requests move to the other pipelines of its version."""

    pipeline: str


@dataclass(frozen=True)
class Drain:
    """Wait for the version's last call, and then retire these."""

    version: str
    pipelines: tuple[str, ...]


@dataclass(frozen=True)
class Abandon:
    """Not even the old version starts. List these pipelines as lost, so that their replacement is tried for good."""

    version: str
    counts: Mapping[Role, int]


@dataclass(frozen=True)
class Done:
    version: str  # that serves


Action = Start | Serve | Retire | Drain | Abandon | Done


class Room(Enum):
    FOR_ALL = auto()  # as far as is known
    FOR_ONE = auto()  # a pipeline has just been retired
    NONE = auto()


@dataclass
class Rollout:
    """Each action follows from this and the pipelines that there are, so a restarted supervisor can go on."""

    old: str
    new: str
    wanted: Mapping[Role, int]
    can_reread_old: bool = False  # its files are intact, so hosts could do without their copy
    keeps_old: bool = True  # hosts keep the old weights, to go back to
    failure: str | None = None  # why it is going back
    room: Room = Room.FOR_ALL
    freed: Role = "decode"  # the role of the pipeline that was retired last

    @property
    def target(self) -> str:
        return self.new if self.failure is None else self.old

    def versions_to_keep(self, pipelines: Collection[Pipeline]) -> set[str]:
        return {self.target, *(each.version for each in pipelines), *([self.old] if self.keeps_old else [])}

    def next_action(self, pipelines: Collection[Pipeline], serving: str | None) -> Action:
        others = [each for each in pipelines if each.version != self.target]
        have = Counter(each.role for each in pipelines if each.version == self.target)
        missing = Counter(self.wanted) - have
        if missing and self.room is not Room.NONE:
            if self.room is Room.FOR_ONE and others:
                role = self.freed if missing[self.freed] else next(iter(missing))
                return Start(self.target, {role: 1}, waits_for_room=False)
            return Start(self.target, dict(missing), waits_for_room=not others)
        if missing and not others:
            return Abandon(self.target, dict(missing))

        spare = _spare(others) if missing else None
        if spare is None or have["decode"] >= sum(each.role == "decode" for each in others):
            version = self.target if have["decode"] else None
            if serving != version:
                return Serve(version)
        if spare:
            return Retire(spare.id)
        if others:
            return Drain(others[0].version, tuple(each.id for each in others))
        return Done(self.target)

    # Before a Retire and a Drain. A supervisor that takes over in the middle of one must know that it makes room.

    def expect_room_of(self, role: Role) -> None:
        self.room, self.freed = Room.FOR_ONE, role

    def expect_all_room(self) -> None:
        self.room = Room.FOR_ALL

    # What came of a Start

    def started(self) -> None:
        if self.room is Room.FOR_ONE:
            self.room = Room.NONE

    def found_no_room(self, start: Start, reason: str) -> None:
        if not start.waits_for_room:
            self.room = Room.NONE
        elif self.failure is None and self.keeps_old and self.can_reread_old:
            self.keeps_old = False
        else:
            self.failed(reason)

    def failed(self, reason: str) -> None:
        if self.failure is None:
            self.failure, self.room = reason, Room.FOR_ALL
        else:
            self.room = Room.NONE


def _spare(pipelines: Collection[Pipeline]) -> Pipeline | None:
    """One whose requests have somewhere else to go, from the larger role. One that is down goes first."""
    counts = Counter(each.role for each in pipelines)
    candidates = [each for each in pipelines if counts[each.role] > 1]
    return min(candidates, key=lambda each: (each.state == "ready", -counts[each.role], each.role), default=None)
