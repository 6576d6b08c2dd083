"""The supervisor on the simulator's clock, with pipelines that the test plays. Ray never starts."""

import asyncio
import pickle
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace as Fake
from unittest.mock import Mock

import pytest

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.errors import UserError
from baton.deploy.cluster import pipelines, versions
from baton.deploy.cluster.modes import OnRay
from baton.deploy.cluster.state import Version
from baton.deploy.cluster.supervisor import Supervisor
from tests.simulator import remote
from tests.simulator.event_loop import SeededLoop

pytestmark = pytest.mark.usefixtures("hosts")


class Group:
    hosts = instruction_sets = ()
    room, live, refusal = 0, None, None  # the `hosts` fixture sets these

    def __init__(self, role, assignments, bundle, mode, version, *_):
        self.name, self.version, self.is_lost = assignments[0].pipeline, version, False

    async def find_room(self, seconds):
        for _ in range(int(seconds) + 1):
            if len(self.live) < self.room:
                self.live.add(self.name)
                return True
            await asyncio.sleep(1)
        return False

    async def shortage(self):
        return "1 CPU (0 free)"

    async def spawn(self, actor, checkpoint, timeout):
        self.checkpoint = checkpoint

    async def start(self, *_):
        await asyncio.sleep(3)
        if self.refusal and (reason := Group.refusal(self)):
            raise UserError(reason)
        return "layout", [], "address"

    async def watch(self, timeout):
        while not self.is_lost:
            await asyncio.sleep(1)
        return "It died."

    def kill(self):
        self.live.discard(self.name)


@pytest.fixture
def hosts(state, monkeypatch):
    async def on_node(node, function, serving, model, revision):
        await asyncio.sleep(20 if model == "slow" else 1)
        return (pin_checkpoint(model) if "/" in model else remote.Checkpoint(model)), True

    for name, value in {"room": 2, "live": set(), "refusal": None}.items():
        monkeypatch.setattr(Group, name, value)
    monkeypatch.setattr(pipelines, "ActorGroup", Group)
    monkeypatch.setattr(pipelines, "ray", Fake(cluster_resources=dict, put=lambda checkpoint: checkpoint))
    monkeypatch.setattr(versions, "ray", Mock())
    monkeypatch.setattr(versions, "_on_node", on_node)
    monkeypatch.setattr("baton.deploy.cluster.modes.RemoteStores", Mock())
    state.spec, state.shares = replace(state.spec, mode=OnRay()), remote.Shares()


def run(state, test, save=lambda _: None):
    loop = SeededLoop(random.Random(0))

    async def main():
        supervisor = Supervisor(state, save=save, clock=loop.time)
        supervisor.begin()
        await test(supervisor)
        await supervisor.stop()

    loop.run(main(), until=10_000, after_each=lambda: None)


def test_a_cluster_without_free_cpus_says_at_once_what_it_waits_for_and_then_gives_up(state):
    async def test(supervisor):
        starting = asyncio.create_task(supervisor.start())
        await asyncio.sleep(4)
        assert state.membership().waiting_for == ["room for decode-0. It needs 1 CPU (0 free)."]
        with pytest.raises(UserError, match="no room for decode-0 in 300 s: it needs 1 CPU"):
            await starting

    Group.room = 0
    run(state, test)


def test_a_replacement_shows_its_lack_of_room_long_before_its_timeout_and_then_its_failure(state):
    async def test(supervisor):
        await supervisor.start()
        info = state.pipeline_infos["decode-0"]
        Group.room, state.groups["decode-0"].is_lost = 0, True
        await asyncio.sleep(40)
        assert info.problem.startswith("decode-0 cannot be replaced: Ray found no room for decode-0 in 30 s")
        Group.room, Group.refusal = 1, lambda _: "Mend it."
        await asyncio.sleep(10)
        assert info.problem == "decode-0 cannot be replaced: Mend it."
        Group.refusal = None
        await asyncio.sleep(20)
        assert (info.state, info.epoch, info.problem) == ("ready", 2, None)

    run(state, test)


def test_a_lost_pipeline_is_replaced_even_if_ending_its_epoch_fails(state, caplog):
    async def test(supervisor):
        await supervisor.start()
        state.groups["decode-0"].kill, state.groups["decode-0"].is_lost = Mock(side_effect=OSError("in kill")), True
        await asyncio.sleep(10)
        info = state.pipeline_infos["decode-0"]
        assert (info.state, info.restarts, info.loss, "in kill" in caplog.text) == ("ready", 1, "It died.", True)

    run(state, test)


def test_a_later_wish_replaces_one_about_the_same_thing_and_joins_any_other(state):
    async def test(supervisor):
        await supervisor.start()
        calls = []
        for wish in (
            supervisor.roll_out("slow", None, None),
            supervisor.roll_out("first", None, None),
            supervisor.scale(None, 2),
            supervisor.roll_out("last", None, None),
        ):
            calls.append(asyncio.create_task(wish))
            await asyncio.sleep(1)
        slow, first, scaled, last = await asyncio.gather(*calls, return_exceptions=True)
        assert ("has replaced" in str(slow), "has replaced" in str(first), scaled, last) == (True, True, None, "last")
        assert ([each.version for each in state.pipeline_infos.values()], list(state.versions)) == (
            ["last"] * 2,
            ["last"],
        )

    Group.room = 4
    run(state, test)


def test_after_a_rollout_of_the_same_weights_a_replacement_reads_the_new_folder(state, tiny_model, tmp_path):
    async def test(supervisor):
        old, moved = state.serving, shutil.copytree(tiny_model, tmp_path / "moved")
        assert await supervisor.roll_out(str(moved), None, None) == old
        assert (state.membership().models, state.pipeline_infos["decode-0"].epoch) == ({old: (str(moved), None)}, 1)
        state.groups["decode-0"].is_lost = True
        await asyncio.sleep(10)
        assert state.groups["decode-0"].checkpoint.folder == moved

    run(state, test)


def test_a_rollout_of_the_same_weights_mends_a_pipeline_that_lacked_its_files(state, tiny_model, tmp_path):
    async def test(supervisor):
        await supervisor.start()
        moved = shutil.copytree(tiny_model, tmp_path / "moved")
        Group.refusal = lambda group: group.checkpoint.folder != moved and "The files are gone."
        state.groups["decode-0"].is_lost = True
        await asyncio.sleep(100)
        with pytest.raises(UserError, match=r"does not serve yet.*The files are gone"):
            await supervisor.roll_out(str(tiny_model), None, None)
        assert await supervisor.roll_out(str(moved), None, None) == state.serving
        assert state.pipeline_infos["decode-0"].state == "ready"

    run(state, test)


def test_a_stage_that_crashes_after_a_change_in_place_comes_back_with_the_new_weights(state):
    async def test(supervisor):
        await supervisor.start()
        group, state.shares.rename = state.groups["decode-0"], Mock()
        supervisor.swap_version("new", Version("trained", None, remote.Checkpoint("new")), {"decode-0"})
        await asyncio.sleep(10)
        assert (state.serving, list(state.versions), state.groups["decode-0"]) == ("new", ["new"], group)
        group.is_lost = True
        await asyncio.sleep(10)
        assert state.groups["decode-0"].checkpoint.version == "new"

    run(state, test)


def test_a_rollout_is_refused_while_shared_memory_is_full(state, monkeypatch):
    async def test(supervisor):
        await supervisor.start()
        monkeypatch.setattr(shutil, "disk_usage", lambda path: Fake(free=4096))
        monkeypatch.setattr(versions, "_on_node", Mock(side_effect=AssertionError("it used Ray")))
        with pytest.raises(UserError, match=r"/dev/shm on .* free some of it"):
            await supervisor.roll_out("new", None, None)

    run(state, test)


@pytest.mark.parametrize("room", [2, 4])
@pytest.mark.parametrize("new_loads", [True, False])
def test_from_any_saved_state_the_next_supervisor_ends_on_the_same_version(state, room, new_loads):
    old, saved = state.serving, []
    state.versions[old] = Version("old", None, remote.Checkpoint(old))
    Group.room, Group.refusal = room, lambda group: group.version == "new" and not new_loads and "It does not load."

    async def first(supervisor):
        await supervisor.scale(None, 2)
        saved.clear()
        (result,) = await asyncio.gather(supervisor.roll_out("new", None, None), return_exceptions=True)
        assert result == "new" if new_loads else str(result).endswith("stays on its old weights. It does not load.")

    async def later(supervisor):
        await asyncio.sleep(45)
        now, ending = supervisor.state, "new" if new_loads else old
        assert [now.serving, *(each.version for each in now.pipeline_infos.values() if each.layout)] == [ending] * 3
        assert (("new", None) in now.models) == new_loads, "a router may join only with a model that served"

    run(state, first, save=lambda state: saved.append(pickle.dumps(state)))
    for each in map(pickle.loads, saved):
        Group.live = {name for name, info in each.pipeline_infos.items() if info.layout}
        run(each, later)
