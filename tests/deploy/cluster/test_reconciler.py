"""The reconciler's decisions, on hosts with room for so many pipelines and with one router that the test plays."""

import itertools
import pickle
from collections import Counter
from dataclasses import replace

import pytest

from baton.deploy.cluster.reconciler import DRAIN_SECONDS, LONGEST_HOLD_SECONDS, PATIENCE_SECONDS, Reconciler
from baton.router.membership import Desired, RouterInfo

WATCHDOG = 30


class Cluster:
    """A pipeline takes one unit of room, and so does each version's copy of the weights if `copies_count`."""

    def __init__(self, prefill, decode, spare, copies_count=False):
        self.reconciler = Reconciler(Desired("old", {"prefill": prefill, "decode": decode}), WATCHDOG)
        self.room, self.copies_count = prefill + decode + spare + copies_count, copies_count
        self.now, self.loads, self.fails = 0, 0, lambda info: False
        self.waits_for_hosts = False
        self.router = RouterInfo(0, "", revision=1)
        self.history = []  # of the serving version and the ready pipelines
        self.run(1)
        self.loads, self.history = 0, []

    def wish(self, insist=False, can_reread_old=None, **changes):
        desired = replace(self.reconciler.desired, **changes)
        self.reconciler.wish(desired, self.now, insist=insist, can_reread_old=can_reread_old)
        return self

    def has_call_on(self, *versions, holds_calls=False):
        self.router = replace(self.router, versions=frozenset(versions), holds_calls=holds_calls)
        return self

    def run(self, seconds=0):
        end = self.now + seconds
        for _ in range(1000):
            self.reconciler.step([self.router], 0, self.now)
            self.history.append((self.reconciler.serving, self.ready()))
            if not self.answer_a_try():
                if self.reconciler.wake_at > end:
                    self.now = end
                    return self
                self.now = self.reconciler.wake_at
        raise AssertionError("it never comes to rest")

    def answer_a_try(self):
        reconciler = self.reconciler
        infos = reconciler.pipelines
        for info in [infos[name] for name in reconciler.tries if infos[name].state == "starting"]:
            taken = sum(each.state != "starting" for each in infos.values())
            if taken + len(reconciler.weights_to_keep()) * self.copies_count < self.room:
                self.loads += 1
                if self.fails(info):
                    reconciler.failed(info.id, "It failed.")
                else:
                    reconciler.started(info.id)
            elif not self.waits_for_hosts:
                reconciler.failed(info.id, "No room.", lacks_room=True)
            elif f"room for {info.id}. No host." in reconciler.waiting_for():
                continue
            else:
                reconciler.waits_for_room(info.id, "No host.")
            return True
        return False

    def ready(self):
        return Counter(
            (each.version, each.role) for each in self.reconciler.pipelines.values() if each.state == "ready"
        )

    def served(self):
        return [version for version, _ in itertools.groupby(serving for serving, _ in self.history)]

    def names(self):
        return sorted(self.reconciler.pipelines)


def whole(version, prefill, decode):
    return Counter({(version, "prefill"): prefill, (version, "decode"): decode})


def test_with_room_the_new_pipelines_are_all_ready_before_an_old_one_goes():
    cluster = Cluster(1, 2, spare=3).wish(version="new").run()
    assert ("new", whole("new", 1, 2)) == cluster.history[-1]
    assert all(ready >= whole(serving, 1, 2) for serving, ready in cluster.history)


def test_a_checkpoint_that_fails_beside_the_old_one_changes_nothing():
    cluster = Cluster(1, 1, spare=2)
    cluster.fails = lambda info: info.role == "decode"
    cluster.wish(version="new").run()
    assert (cluster.served(), cluster.names()) == (["old"], ["decode-0", "prefill-0"])
    assert cluster.reconciler.refusal.reason == "It failed."


def test_replicas_are_replaced_in_turn_and_no_call_waits():
    cluster = Cluster(3, 4, spare=0).wish(version="new").run()
    assert (cluster.served(), cluster.ready()) == (["old", "new"], whole("new", 3, 4))
    assert all(ready >= whole(serving, 1, 2) for serving, ready in cluster.history)


def test_without_room_an_old_call_is_cut_only_once_it_has_kept_a_new_one_waiting():
    cluster = Cluster(1, 1, spare=0).has_call_on("old").wish(version="new").run(1e6)
    assert (cluster.served(), cluster.ready()) == (["old", None], whole("old", 1, 1))
    assert "the last calls on version old; new ones wait" in cluster.reconciler.waiting_for()[0]
    cluster.has_call_on("old", holds_calls=True).run(LONGEST_HOLD_SECONDS - 1)
    assert cluster.ready() == whole("old", 1, 1)
    assert cluster.run(1).history[-1] == ("new", whole("new", 1, 1))


@pytest.mark.parametrize("spare", [0, 2])
@pytest.mark.parametrize("timeout", [3, 600])
def test_a_drain_timeout_decides_alone_when_old_calls_are_cut(spare, timeout):
    cluster = Cluster(1, 1, spare).has_call_on("old", holds_calls=True).wish(version="new", drain_timeout=timeout)
    assert cluster.run(timeout - 1).ready() >= whole("old", 1, 1)
    assert cluster.run(1).ready() == whole("new", 1, 1)


@pytest.mark.parametrize("spare", [0, 2])
def test_rolling_out_the_old_version_cancels_at_once_and_keeps_its_pipelines(spare):
    cluster = Cluster(1, 1, spare).has_call_on("old").wish(version="new", drain_timeout=10).run(9)
    assert cluster.reconciler.serving != "old"
    assert cluster.wish(version="old").run().history[-1] == ("old", whole("old", 1, 1))
    assert [(each.id, each.epoch) for each in cluster.run(100).reconciler.pipelines.values()] == [
        ("prefill-0", 1),
        ("decode-0", 1),
    ]


@pytest.mark.parametrize(("can_reread_old", "ends_on"), [(True, "new"), (False, "old")])
def test_the_old_weights_make_room_only_if_their_files_are_intact(can_reread_old, ends_on):
    cluster = Cluster(0, 1, spare=0, copies_count=True).wish(version="new", can_reread_old=can_reread_old).run()
    assert cluster.history[-1] == (ends_on, whole(ends_on, 0, 1))


def test_a_router_that_has_not_heard_of_the_new_version_may_still_open_calls_on_the_old():
    cluster = Cluster(0, 1, spare=1)
    cluster.router = replace(cluster.router, revision=0)
    assert cluster.wish(version="new").run(1000).ready() == whole("old", 0, 1) + whole("new", 0, 1)


def test_if_the_old_version_fails_too_it_is_tried_for_good_and_no_call_is_held_meanwhile():
    cluster = Cluster(1, 1, spare=0)
    cluster.fails = lambda info: True
    assert cluster.wish(version="new").run(100).history[-1] == ("old", Counter())
    cluster.fails = lambda info: False
    assert cluster.run(30).ready() == whole("old", 1, 1)


def test_any_rollout_ends_with_one_whole_version():
    for prefill, decode, spare, copies_count, failing in itertools.product(
        (0, 1, 3), (1, 3), (0, 1, 4), (False, True), ((), (1,), (3,), (2, 3))
    ):
        cluster = Cluster(prefill, decode, spare, copies_count)
        cluster.fails = lambda info, cluster=cluster, failing=failing: cluster.loads in failing
        cluster.wish(version="new", can_reread_old=True).run(100)
        version = "old" if cluster.reconciler.refusal else "new"
        assert version == "new" or failing
        assert cluster.history[-1] == (version, whole(version, prefill, decode))


def test_an_old_pipeline_that_cannot_be_replaced_holds_up_neither_its_calls_nor_the_rollout():
    cluster = Cluster(0, 2, spare=2).has_call_on("old").wish(version="new").run()
    cluster.fails = lambda info: True
    cluster.reconciler.lost("decode-0", "Its host is gone.")
    assert "decode-0" in cluster.run(WATCHDOG - 1).names()
    assert cluster.run(1).names() == ["decode-1", "decode-2", "decode-3"]


def test_failed_replacements_back_off_under_one_epoch():
    cluster, times = Cluster(0, 1, spare=0), []
    cluster.fails = lambda info: times.append(cluster.now) or len(times) < 8
    cluster.reconciler.lost("decode-0", "It died.")
    info = cluster.run(100).reconciler.pipelines["decode-0"]
    assert [later - earlier for earlier, later in itertools.pairwise(times)] == [1, 2, 4, 8, 16, 30, 30]
    assert (info.state, info.epoch, info.restarts, info.loss) == ("ready", 2, 1, "It died.")


def test_a_scale_that_does_not_fit_changes_nothing():
    cluster = Cluster(1, 1, spare=1).wish(pipelines={"prefill": 1, "decode": 3}).run()
    assert (cluster.names(), cluster.reconciler.refusal.reason) == (["decode-0", "prefill-0"], "No room.")


def test_with_fixed_devices_a_pipeline_is_drained_for_one_of_the_other_role():
    cluster = Cluster(1, 2, spare=0)
    cluster.waits_for_hosts, cluster.router = True, replace(cluster.router, busy=frozenset({"decode-1"}))
    cluster.wish(pipelines={"prefill": 2, "decode": 1}, insist=True).run(PATIENCE_SECONDS)
    assert cluster.reconciler.pipelines["decode-1"].state == "draining"
    assert cluster.run(DRAIN_SECONDS).ready() == whole("old", 2, 1)


def test_pipelines_wait_for_hosts_for_as_long_as_they_are_wanted_and_hold_up_nothing():
    cluster = Cluster(0, 1, spare=1)
    cluster.waits_for_hosts = True
    cluster.wish(pipelines={"prefill": 0, "decode": 4}, insist=True).run(1e4)
    tries = dict(cluster.reconciler.tries)
    assert (cluster.ready(), len(tries)) == (whole("old", 0, 2), 4)
    cluster.wish(pipelines={"prefill": 0, "decode": 3}, insist=True).run()
    cluster.room += 1
    assert cluster.run().ready() == whole("old", 0, 3)
    assert cluster.reconciler.tries.items() < tries.items(), "no wait began again"


@pytest.mark.parametrize(("spare", "fewest_ready"), [(0, 0), (1, 1)])
def test_a_retired_pipeline_is_replaced_under_another_name(spare, fewest_ready):
    cluster = Cluster(0, 1, spare).wish(retired=frozenset({"decode-0"})).run()
    assert (cluster.names(), cluster.reconciler.desired.retired) == (["decode-1"], frozenset())
    assert (cluster.served(), min(ready.total() for _, ready in cluster.history)) == (["old"], fewest_ready)


def test_a_pipeline_stays_if_its_replacement_cannot_start():
    cluster = Cluster(0, 1, spare=1)
    cluster.fails = lambda info: True
    assert cluster.wish(retired=frozenset({"decode-0"})).run(100).names() == ["decode-0"]


def test_weights_that_change_in_place_restart_only_the_pipelines_that_did_not_take_them():
    cluster = Cluster(1, 2, spare=0)
    cluster.reconciler.swap_version("new", switched={"prefill-0", "decode-0"})
    assert (cluster.run().history[-1], cluster.loads) == (("new", whole("new", 1, 2)), 1)
    assert cluster.reconciler.weights_to_keep() == {"new"}


def test_a_copy_of_its_state_goes_on_from_the_middle_of_a_rollout():
    cluster = Cluster(2, 2, spare=0).has_call_on("old").wish(version="new", drain_timeout=10).run(5)
    cluster.reconciler = pickle.loads(pickle.dumps(cluster.reconciler))
    assert cluster.run(5).ready() == whole("new", 2, 2)
