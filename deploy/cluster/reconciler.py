"""Compares the desired state with the pipelines that there are, and decides what to start, serve and drain next.

Replacement, scaling, retiring, rollouts and cancelling are all this one comparison:

1. Start what is missing. A lost pipeline keeps its name, and is tried again after ever longer pauses.
2. Once nothing is missing, give new calls to the desired version, and drain what is not wanted.
3. Without room, drain first: one pipeline at a time, whose requests have somewhere else to go. When only the old
   version's last ones are left, close that version. New calls then wait, unless the new one has a decode pipeline.
4. If a new pipeline cannot be had, desire the last state that was reached. The same rules lead back there.

It is pure. `pipelines.py` makes processes follow its `tries` and reports on them, and so does the simulator.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from baton.common.messages import Role
from baton.router.membership import Desired, PipelineInfo, RouterInfo

ROLES: tuple[Role, ...] = ("prefill", "decode")

DRAIN_SECONDS = 5.0  # for a pipeline's requests to finish, before the routers move them
LONGEST_HOLD_SECONDS = 60.0  # for which old calls may keep new ones waiting, if a rollout has no drain_timeout
PATIENCE_SECONDS = 5.0  # for room to be found, before a pipeline is drained to make some
_FIRST_PAUSE_SECONDS = 1.0  # between tries; it doubles each time
_LONGEST_PAUSE_SECONDS = 30.0


class Obstacle(Enum):
    WAITS_FOR_ROOM = auto()  # the try goes on
    NO_ROOM = auto()
    FAILED = auto()


@dataclass
class _Start:
    """Of a pipeline that is not ready."""

    is_new: bool  # no call depends on it yet, so it may be dropped
    due: float  # when its next try begins
    pause: float = _FIRST_PAUSE_SECONDS
    obstacle: Obstacle | None = None
    reason: str = ""
    blocked_since: float = 0.0
    is_stuck: bool = False  # it is new and has failed, and there is nothing to go back to


class _Notice(NamedTuple):
    """A pipeline or a version takes no more work."""

    revision: int  # of the membership that tells the routers
    time: float


class Refusal(NamedTuple):
    desired: Desired
    reason: str


class Reconciler:
    def __init__(self, desired: Desired, watchdog_timeout: float) -> None:
        self.desired = desired
        self.reached = replace(desired, pipelines=dict.fromkeys(ROLES, 0))  # the state to go back to
        self.refusal: Refusal | None = None  # if it has gone back since the last wish
        self.serving: str | None = desired.version  # the version that new calls take; with none, they wait
        self.pipelines: dict[str, PipelineInfo] = {}
        self.tries: dict[str, int] = {}  # the pipelines that should have processes; a new number means new ones
        self.epochs: Counter[str] = Counter()  # kept after a pipeline is gone, as its name may come back
        self.now = 0.0  # of the last step
        self.wake_at = math.inf  # the next step is due then, even if nothing happens

        self._watchdog_timeout = watchdog_timeout
        self._last_try = 0
        self._revision = 0  # the one that will tell of this step
        self._starts: dict[str, _Start] = {}
        self._drains: dict[str, _Notice] = {}
        self._closed: dict[str, _Notice] = {}  # versions that have served, and may still have calls
        self._calls_wait_since = math.inf
        self._lacks_room = False
        self._freed: list[Role] = []  # of the pipelines that have gone since the last start
        self._keeps_old_weights = True
        self._can_reread_old = False

    # Wishes

    def wish(self, desired: Desired, now: float, *, insist: bool = False, can_reread_old: bool | None = None) -> None:
        """With `insist`, its numbers of pipelines are tried for good. `can_reread_old` lets hosts drop old weights."""
        if (desired.version, desired.drain_timeout) != (self.desired.version, self.desired.drain_timeout):
            self._closed = {version: each._replace(time=now) for version, each in self._closed.items()}
        if insist:
            self.reached = replace(self.reached, pipelines=desired.pipelines)
        if can_reread_old is not None:
            self._can_reread_old = can_reread_old
        self.refusal = None
        self._aim_at(desired)

    def swap_version(self, version: str, switched: Collection[str]) -> None:
        """The `switched` pipelines have taken these weights in place. The others begin again, and load them."""
        assert not self.is_rolling_out
        self.desired = replace(self.desired, version=version)
        self.reached = replace(self.reached, version=version)
        self.serving = version
        for name, info in list(self.pipelines.items()):
            info.version = version
            if name in self._starts:
                self.tries.pop(name, None)
            elif name not in switched:
                self.lost(name, "it did not take the new weights")

    def try_afresh(self, name: str) -> None:
        """What made it fail may have been mended."""
        self.tries.pop(name, None)
        start = self._starts[name]
        start.due, start.pause = self.now, _FIRST_PAUSE_SECONDS

    # What comes of a try

    def waits_for_room(self, name: str, reason: str) -> None:
        self._block(name, Obstacle.WAITS_FOR_ROOM, reason)

    def found_room(self, name: str) -> None:
        if self._starts[name].obstacle is not Obstacle.FAILED:
            self._starts[name].obstacle = None

    def started(self, name: str) -> None:
        del self._starts[name]
        self.pipelines[name].state = "ready"

    def failed(self, name: str, reason: str, *, lacks_room: bool = False) -> None:
        """Tries that fail share one epoch, since no router has used it."""
        del self.tries[name]
        self._block(name, Obstacle.NO_ROOM if lacks_room else Obstacle.FAILED, reason)
        start = self._starts[name]
        start.due = self.now + start.pause
        start.pause = min(2 * start.pause, _LONGEST_PAUSE_SECONDS)

    def lost(self, name: str, reason: str) -> None:
        info = self.pipelines[name]
        del self.tries[name]
        info.restarts += 1
        info.loss = reason
        if info.state == "draining":
            self._remove(info)
        else:
            self._begin_epoch(info, _Start(is_new=False, due=self.now))

    def _block(self, name: str, obstacle: Obstacle, reason: str) -> None:
        start = self._starts[name]
        if start.obstacle is None:
            start.blocked_since = self.now
        start.obstacle, start.reason = obstacle, reason
        self.wake_at = self.now

    # The comparison

    def step(self, routers: Collection[RouterInfo], revision: int, now: float) -> None:
        """`revision` is the last that was published. Publish the next if the step has changed anything."""
        self.now, self.wake_at, self._revision = now, math.inf, revision + 1
        self._meet_obstacles()
        self._end_drains(routers)
        self._drop_unneeded()
        self._choose_serving()
        self._drain_closed_versions(routers)
        if self.is_filled:
            self._settle()
        elif self._missing():
            self._list_missing()
            self._make_room()
        self._begin_tries()

    def _meet_obstacles(self) -> None:
        for name, start in list(self._starts.items()):
            info = self.pipelines.get(name)
            if not (info and start.is_new and start.obstacle and info in self._wanted()):
                continue
            if start.obstacle is Obstacle.FAILED:
                if not start.is_stuck:
                    start.is_stuck = not self._go_back_from_failure(start.reason)
            elif self._others_hold_room():
                if start.obstacle is Obstacle.NO_ROOM or self._has_come(start.blocked_since + PATIENCE_SECONDS):
                    self._remove(info)  # or it could take the room of a lost pipeline that calls depend on
                    self._lacks_room = True
            elif start.obstacle is Obstacle.NO_ROOM and not start.is_stuck:
                start.is_stuck = not self._go_back_for_room(start.reason)

    def _go_back_from_failure(self, reason: str) -> bool:
        """Returns whether there was anything to take back."""
        if self.desired.version != self.reached.version:
            self._refuse(replace(self.desired, version=self.reached.version, drain_timeout=None), reason)
        elif self._is_growing() or self.desired.retired & {each.id for each in self._staying()}:
            self._refuse(replace(self.desired, pipelines=self.reached.pipelines, retired=frozenset()), reason)
        else:
            return False
        return True

    def _go_back_for_room(self, reason: str) -> bool:
        """No pipeline is left to drain, but hosts may still keep the old weights."""
        if self._is_growing():
            self._refuse(replace(self.desired, pipelines=self.reached.pipelines), reason)
        elif self.desired.version == self.reached.version:
            return False
        elif self._sizes(self.desired.version)["decode"]:  # so the new weights are sound
            self.reached = replace(self.reached, version=self.desired.version)
            self._aim_at(self.desired)
        elif self._keeps_old_weights and self._can_reread_old:
            self._aim_at(self.desired)
            self._keeps_old_weights = False
        else:
            return self._go_back_from_failure(reason)
        return True

    def _refuse(self, instead: Desired, reason: str) -> None:
        self.refusal = Refusal(self.desired, reason)
        self._aim_at(instead)

    def _aim_at(self, desired: Desired) -> None:
        """What stood in the way of another state says nothing about this one."""
        self.desired = desired
        for name, start in list(self._starts.items()):
            start.is_stuck = False
            if start.is_new and name not in self.tries:
                self._remove(self.pipelines[name])
            elif start.is_new and start.obstacle is not Obstacle.WAITS_FOR_ROOM:
                start.obstacle = None
        self._lacks_room, self._keeps_old_weights = False, True

    def _end_drains(self, routers: Collection[RouterInfo]) -> None:
        for name, notice in list(self._drains.items()):
            is_idle = all(each.revision >= notice.revision and name not in each.busy for each in routers)
            if is_idle or self._has_come(notice.time + DRAIN_SECONDS):
                self._remove(self.pipelines[name])

    def _drop_unneeded(self) -> None:
        """Those that need not wait for their successors."""
        for info in self._unwanted():
            if self.is_new(info):
                self._remove(info)
        for info in self._unwanted():
            if info.version == self.desired.version:
                if info.state == "starting":
                    self._drain(info)
            elif info.id in self.desired.retired and self._has_sibling(info):
                self._drain(info)

    def _choose_serving(self) -> None:
        version = self.desired.version
        if self.serving == version:
            return
        ours, theirs = self._sizes(version), self._sizes(self.serving)
        may_yet_fail = version != self.reached.version and self._is_loading()
        awaits_prefill = theirs["prefill"] > 1 and not ours["prefill"]  # one of theirs can make room for it
        is_as_large = ours["decode"] >= theirs["decode"] and not awaits_prefill
        takes_over = ours["decode"] and (self.is_filled or (is_as_large and not may_yet_fail))
        nothing_starts = self.is_filled and not self._others_hold_room()  # routers must see that as an outage
        if takes_over or nothing_starts:
            self._serve(version)
        elif not theirs["decode"]:
            self._serve(None)

    def _drain_closed_versions(self, routers: Collection[RouterInfo]) -> None:
        if self.serving is None and any(each.holds_calls for each in routers):
            self._calls_wait_since = min(self._calls_wait_since, self.now)
        for info in self._unwanted():
            if info.version in (self.serving, self.desired.version):
                continue
            if self._is_over(info.version, routers) or self._is_beyond_repair(info):
                self._drain(info)

    def _is_over(self, version: str, routers: Collection[RouterInfo]) -> bool:
        """Whether its last call has ended, or has had its time."""
        notice = self._closed.get(version)
        if notice is None:
            return True
        if all(each.revision >= notice.revision and version not in each.versions for each in routers):
            return True
        if self.desired.drain_timeout is None:
            return self._has_come(self._calls_wait_since + LONGEST_HOLD_SECONDS)
        return self._has_come(notice.time + self.desired.drain_timeout)

    def _is_beyond_repair(self, info: PipelineInfo) -> bool:
        """Routers see no outage on a closed version, so its calls would wait for a lost pipeline for ever."""
        start = self._starts.get(info.id)
        return bool(start and start.obstacle and self._has_come(start.blocked_since + self._watchdog_timeout))

    def _settle(self) -> None:
        for info in self._unwanted():
            if info.version == self.desired.version:
                self._drain(info)
        self.desired = replace(self.desired, retired=self.desired.retired & frozenset(self.pipelines))
        self.reached = self.desired
        self._lacks_room = False
        self._freed.clear()

    def _list_missing(self) -> None:
        """All of them, unless that has been tried. Then, one for each pipeline that has gone."""
        roles = list(self._missing().elements())
        if self._lacks_room and self._others_hold_room():
            roles.sort(key=lambda role: (role not in self._freed, role != "decode"))
            roles = roles[: len(self._freed)]
        self._freed.clear()
        for role in roles:
            self._list(role, _Start(is_new=True, due=self.now))

    def _make_room(self) -> None:
        if not self._missing() or self._drains or any(map(self._is_pending, self._wanted())):
            return
        version, unwanted = self.desired.version, self._unwanted()
        if spare := [each for each in unwanted if each.version == version or self._has_sibling(each)]:
            sizes = Counter(each.role for each in unwanted)
            self._drain(min(spare, key=lambda each: (each.state == "ready", -sizes[each.role], each.role)))
        elif self._sizes(version)["decode"]:
            self._serve(version)
        elif self.serving != version:
            self._serve(None)

    def _begin_tries(self) -> None:
        for name, start in self._starts.items():
            if name not in self.tries and self._has_come(start.due):
                self._last_try += 1
                self.tries[name] = self._last_try

    def _has_come(self, time: float) -> bool:
        if time > self.now:
            self.wake_at = min(self.wake_at, time)
        return time <= self.now

    # Changes to the table. Each may allow another, so it asks for one more step.

    def _list(self, role: Role, start: _Start) -> None:
        names = (f"{role}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in self.pipelines and name not in self.desired.retired)
        self.pipelines[name] = PipelineInfo(name, role, version=self.desired.version)
        self._begin_epoch(self.pipelines[name], start)

    def _begin_epoch(self, info: PipelineInfo, start: _Start) -> None:
        self.epochs[info.id] += 1
        info.epoch, info.state = self.epochs[info.id], "starting"
        self._starts[info.id] = start

    def _serve(self, version: str | None) -> None:
        if version == self.serving:
            return
        if self.serving is not None:
            self._closed[self.serving] = _Notice(self._revision, self.now)
        self.serving, self._calls_wait_since, self.wake_at = version, math.inf, self.now

    def _drain(self, info: PipelineInfo) -> None:
        is_last_decode = info.role == "decode" and not self._has_sibling(info)
        if is_last_decode and info.version == self.desired.version and self.desired.pipelines["decode"]:
            self._list("decode", _Start(is_new=False, due=math.inf))  # its streams wait for this one
        if info.state == "ready":
            info.state = "draining"
            self._drains[info.id] = _Notice(self._revision, self.now)
            self.wake_at = self.now
        else:
            self._remove(info)

    def _remove(self, info: PipelineInfo) -> None:
        del self.pipelines[info.id]
        self.tries.pop(info.id, None)
        self._drains.pop(info.id, None)
        start = self._starts.pop(info.id, None)
        if not (start and start.is_new and start.obstacle):
            self._freed.append(info.role)
            for each in self._starts.values():
                each.due = min(each.due, self.now)
        versions = {each.version for each in self.pipelines.values()}
        self._closed = {version: notice for version, notice in self._closed.items() if version in versions}
        self.wake_at = self.now

    # Views of the table

    def _staying(self) -> list[PipelineInfo]:
        return [each for each in self.pipelines.values() if each.state != "draining"]

    def _wanted(self) -> list[PipelineInfo]:
        """Those that make up the desired state. Of too many, the ones that serve are kept."""
        desired = self.desired
        fit = [each for each in self._staying() if each.version == desired.version and each.id not in desired.retired]
        fit.sort(key=lambda each: (each.state != "ready", self.is_new(each), self._is_blocked(each)))
        return [each for role in ROLES for each in _of(role, fit)[: desired.pipelines[role]]]

    def _unwanted(self) -> list[PipelineInfo]:
        wanted = {each.id for each in self._wanted()}
        return [each for each in self._staying() if each.id not in wanted]

    def _missing(self) -> Counter[Role]:
        return Counter(self.desired.pipelines) - Counter(each.role for each in self._wanted())

    def _in_service(self) -> list[PipelineInfo]:
        """Those that calls may depend on, which includes the lost ones."""
        return [each for each in self._staying() if not self.is_new(each)]

    def _sizes(self, version: str | None) -> Counter[Role]:
        return Counter(each.role for each in self._in_service() if each.version == version)

    def _has_sibling(self, info: PipelineInfo) -> bool:
        return any(each is not info and each.version == info.version for each in _of(info.role, self._in_service()))

    def _others_hold_room(self) -> bool:
        return len(self.pipelines) > len(self._wanted())

    def _is_growing(self) -> bool:
        return any(self.desired.pipelines[role] > self.reached.pipelines[role] for role in ROLES)

    def _is_blocked(self, info: PipelineInfo) -> bool:
        return info.id in self._starts and self._starts[info.id].obstacle is not None

    def _is_pending(self, info: PipelineInfo) -> bool:
        return self.is_new(info) and not self._starts[info.id].is_stuck

    def _is_loading(self) -> bool:
        return any(self.is_new(each) and not self._is_blocked(each) for each in self._wanted())

    # For the supervisor

    @property
    def is_filled(self) -> bool:
        """Whether each desired pipeline has been ready, or is left to be tried for good."""
        return not (self._missing() or any(map(self._is_pending, self._wanted())))

    @property
    def is_rolling_out(self) -> bool:
        versions = {self.serving, self.reached.version, *(each.version for each in self.pipelines.values())}
        return versions != {self.desired.version}

    @property
    def colocated(self) -> bool:
        return not _of("prefill", self._in_service())

    def is_new(self, info: PipelineInfo) -> bool:
        return info.id in self._starts and self._starts[info.id].is_new

    def keeps_trying(self, name: str) -> bool:
        return not self._is_pending(self.pipelines[name])

    def weights_to_keep(self) -> set[str]:
        """The versions that hosts must have in memory."""
        versions = {self.desired.version, *(each.version for each in self.pipelines.values())}
        if self._keeps_old_weights:
            versions.add(self.reached.version)
        return versions

    def waiting_for(self) -> list[str]:
        """What keeps the cluster from the desired state, other than a load. Each completes "Waiting for"."""
        waits = []
        for name, start in self._starts.items():
            if start.obstacle is Obstacle.FAILED:
                waits.append(f"another try at {name}. {start.reason}")
            elif start.obstacle:
                waits.append(f"room for {name}. {start.reason}")
        waits += [f"the requests on {name} to finish or move" for name in self._drains]
        for version in self._closed:
            if version not in (self.serving, self.desired.version) and self._sizes(version)["decode"]:
                waits.append(f"the last calls on version {version}{self._terms()}")
        if self._lacks_room and self._missing():
            waits.append("old pipelines to make room for new ones")
        return waits

    def _terms(self) -> str:
        timeout = self.desired.drain_timeout
        terms = "" if timeout is None else f", which are cut after {timeout:g} s"
        if self.serving is None:
            terms += "; new ones wait"
            if timeout is None:
                terms += f", and after {LONGEST_HOLD_SECONDS:g} s of that the old ones are cut"
        return terms


def _of(role: Role, pipelines: Iterable[PipelineInfo]) -> list[PipelineInfo]:
    return [each for each in pipelines if each.role == role]
