"""The steps of a rollout, on a cluster that has room for so many pipelines."""

import itertools
import pickle
from collections import Counter
from types import SimpleNamespace

import pytest

from baton.deploy.cluster.rollout import Abandon, Done, Drain, Retire, Rollout, Serve, Start


class Cluster:
    """A pipeline takes one unit of room, and so does each version's copy of the weights if `copies_count`."""

    def __init__(self, prefill, decode, spare, failing=(), copies_count=False, can_reread_old=False):
        self.wanted = Counter({"prefill": prefill, "decode": decode})
        self.rollout = Rollout("old", "new", dict(self.wanted), can_reread_old)
        self.room = prefill + decode + spare + copies_count
        self.failing, self.copies_count = failing, copies_count
        self.pipelines, self.names, self.starts = {}, itertools.count(), itertools.count()
        self.serving, self.with_calls, self.steps = "old", {"old"}, []
        self.add("old", self.wanted)

    def add(self, version, counts, state="ready"):
        for role in Counter(counts).elements():
            name = f"{role}-{next(self.names)}"
            self.pipelines[name] = SimpleNamespace(id=name, role=role, version=version, state=state)

    def count(self, version):
        return Counter(each.role for each in self.pipelines.values() if each.version == version)

    def run(self):
        for _ in range(100):
            self.rollout = pickle.loads(pickle.dumps(self.rollout))  # as a restarted supervisor finds it
            step = self.rollout.next_action(self.pipelines.values(), self.serving)
            self.steps.append(step)
            if isinstance(step, Done):
                assert (self.serving, self.count(step.version)) == (step.version, +self.wanted)
                assert len(self.pipelines) == self.wanted.total()
                return step.version
            self.take(step)
            assert all(self.count(version)["decode"] for version in self.with_calls), "a call lost its version"
        raise AssertionError("it never ends")

    def take(self, step):
        rollout = self.rollout
        match step:
            case Start():
                copies = len(rollout.versions_to_keep(self.pipelines.values())) * self.copies_count
                if len(self.pipelines) + sum(step.counts.values()) + copies > self.room:
                    rollout.found_no_room(step, "No room.")
                elif next(self.starts) in self.failing:
                    rollout.failed("It failed.")
                else:
                    self.add(step.version, step.counts)
                    rollout.started()
            case Serve():
                self.serving = step.version
                self.with_calls |= {step.version} - {None}
            case Retire():
                rollout.expect_room_of(self.pipelines.pop(step.pipeline).role)
            case Drain():
                assert step.version != self.serving, "it would wait for ever"
                self.with_calls.discard(step.version)
                for name in step.pipelines:
                    del self.pipelines[name]
                rollout.expect_all_room()
            case Abandon():
                self.add(step.version, step.counts, state="starting")


def test_with_room_the_new_pipelines_are_all_ready_before_an_old_one_goes():
    cluster = Cluster(1, 2, spare=3)
    assert cluster.run() == "new"
    assert [type(step) for step in cluster.steps] == [Start, Serve, Drain, Done]


def test_a_checkpoint_that_fails_beside_the_old_one_changes_nothing():
    cluster = Cluster(1, 1, spare=2, failing={0})
    assert cluster.run() == "old"
    assert [type(step) for step in cluster.steps] == [Start, Done]


def test_without_room_calls_wait_until_all_of_the_new_version_is_ready():
    cluster = Cluster(1, 1, spare=0)
    assert cluster.run() == "new"
    both = {"prefill": 1, "decode": 1}
    assert cluster.steps[1:] == [
        Serve(None),
        Drain("old", ("prefill-0", "decode-1")),
        Start("new", both, waits_for_room=True),
        Serve("new"),
        Done("new"),
    ]


def test_replicas_are_replaced_in_turn_and_no_call_waits():
    cluster = Cluster(3, 4, spare=0)
    assert cluster.run() == "new"
    assert Serve(None) not in cluster.steps
    assert [type(step) for step in cluster.steps if isinstance(step, Start | Retire)][1:-1] == [Retire, Start] * 5


@pytest.mark.parametrize(("can_reread_old", "ends_on"), [(True, "new"), (False, "old")])
def test_the_old_weights_make_room_only_if_their_files_are_intact(can_reread_old, ends_on):
    assert Cluster(1, 1, spare=0, copies_count=True, can_reread_old=can_reread_old).run() == ends_on


def test_if_the_old_version_fails_too_its_pipelines_are_left_to_be_replaced():
    cluster = Cluster(1, 1, spare=0, failing={0, 1})
    assert cluster.run() == "old"
    assert Abandon("old", {"prefill": 1, "decode": 1}) in cluster.steps


def test_any_rollout_ends_with_one_whole_version_and_strands_no_call():
    failures = [set(each) for count in range(3) for each in itertools.combinations(range(5), count)]
    for prefill, decode, spare, copies_count, failing in itertools.product(
        range(4), range(1, 4), range(4), (False, True), failures
    ):
        cluster = Cluster(prefill, decode, spare, failing, copies_count, can_reread_old=True)
        ended_on = cluster.run()
        met_a_failure = any(number in failing for number in range(next(cluster.starts)))
        assert ended_on == ("old" if met_a_failure else "new")
