"""Decides how a trainer's wishes are met: when routers hold their calls, and what each pipeline does meanwhile.

    hold on every router --> close each pipeline, and fill the new store --> commit --> refit and open each --> let go
                                       `--any failure: the old version stays-----------------^

1. Nothing is done to a pipeline until every router has heard of the hold.
2. An update is committed only when every ready pipeline has the new weights in its host's store.
3. Calls go on only when every ready pipeline has been opened on what it should have. One that cannot be is replaced.

It is pure, and part of the saved state. `training.py` carries out its tasks, and so does the simulator.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from baton.router.controls import Controls, Memory
from baton.router.membership import PipelineInfo

Epoch = tuple[str, int]


class Fit(NamedTuple):
    """What a pipeline's stages have."""

    version: str
    released: frozenset[Memory] = frozenset()


class Fill(NamedTuple):
    """Close the pipeline, and put that version in its stores. Answer with `filled`."""

    epoch: Epoch
    version: str


class Refit(NamedTuple):
    """Close the pipeline, give its stages that fit, and open it if nothing is released. Answer with `refitted`."""

    epoch: Epoch
    fit: Fit


@dataclass
class Update:
    version: str
    filled: set[Epoch] = field(default_factory=set)
    failure: str | None = None


class Commit(NamedTuple):
    """Before the next step, make its version that of every pipeline, or else give it a failure."""

    update: Update


Task = Fill | Refit | Commit


class Refits:
    def __init__(self) -> None:
        self.wanted = Controls()
        self.published = Controls()  # what routers are told
        self.update: Update | None = None  # until it is committed or has failed
        self.is_settled = True  # as of the last step, routers and pipelines are as wanted
        self._revision = 0  # of the membership that tells the routers of `published`
        self._fits: dict[Epoch, Fit | None] = {}  # None: closed, or changing. One that is not here is as it began.
        self._busy: set[Epoch] = set()

    def wish(self, controls: Controls) -> None:
        self.wanted, self.is_settled = controls, False

    def begin_update(self, version: str) -> Update:
        assert self.wanted.holds_calls and not self.update
        self.update, self.is_settled = Update(version), False
        return self.update

    def take_over(self) -> None:
        """The last supervisor's tasks have ended at some unknown point. Whoever asked for an update asks again."""
        self.update = None
        self._busy.clear()

    def filled(self, task: Fill, failure: str | None = None) -> None:
        assert self.update
        self._busy.remove(task.epoch)
        self.update.filled.add(task.epoch)
        self.update.failure = self.update.failure or failure

    def refitted(self, task: Refit) -> None:
        """Or else its epoch is over."""
        self._busy.remove(task.epoch)
        self._fits[task.epoch] = task.fit

    def step(self, pipelines: Iterable[PipelineInfo], heard: Collection[int], revision: int) -> list[Task]:
        """`heard` has the revision that each router follows. Publish the one after `revision`, then do the tasks."""
        ready = {(each.id, each.epoch): each.version for each in pipelines if each.state == "ready"}
        self._fits = {epoch: fit for epoch, fit in self._fits.items() if epoch in ready}
        if self.wanted.holds_calls or not self._has_work(ready):
            self._publish(self.wanted, revision)
        all_have_heard = all(each >= self._revision for each in heard)
        tasks: list[Task] = []
        if all_have_heard and self.published.holds_calls:
            tasks = self._advance(self.update, ready) if self.update else self._refit(ready)
        self.is_settled = all_have_heard and self.published == self.wanted and not self._has_work(ready)
        return tasks

    def _publish(self, controls: Controls, revision: int) -> None:
        if controls != self.published:
            self.published, self._revision = controls, revision + 1

    def _advance(self, update: Update, ready: dict[Epoch, str]) -> list[Task]:
        unfilled = [epoch for epoch in ready if epoch not in update.filled]
        if unfilled and not update.failure and not self._busy:
            self._begin(unfilled)
            return [Fill(epoch, update.version) for epoch in unfilled]
        if self._busy:
            return []
        self.update = None
        if not update.filled:
            update.failure = "No pipeline is running."
        if update.failure:
            return self._refit(ready)
        return [Commit(update)]

    def _refit(self, ready: dict[Epoch, str]) -> list[Task]:
        due = {epoch: fit for epoch, fit in self._misfits(ready).items() if epoch not in self._busy}
        self._begin(due)
        return [Refit(epoch, fit) for epoch, fit in due.items()]

    def _begin(self, epochs: Iterable[Epoch]) -> None:
        for epoch in epochs:
            self._busy.add(epoch)
            self._fits[epoch] = None

    def _misfits(self, ready: dict[Epoch, str]) -> dict[Epoch, Fit]:
        """Those that lack the fit that they should have, with that fit."""
        wanted = {epoch: Fit(version, self.wanted.released) for epoch, version in ready.items()}
        return {epoch: fit for epoch, fit in wanted.items() if self._fits.get(epoch, Fit(fit.version)) != fit}

    def _has_work(self, ready: dict[Epoch, str]) -> bool:
        return bool(self.update or self._busy or self._misfits(ready))

    def name(self, version: str, weight_version: str | None, known: Collection[str]) -> None:
        """Replies call that version so. The names of all but the `known` ones are forgotten."""
        names = {each: name for each, name in self.wanted.weight_versions.items() if each in known}
        if weight_version is not None:
            names[version] = weight_version
        self.wish(replace(self.wanted, weight_versions=names))
