"""An actor group whose actors are played by the test. Ray never starts."""

import asyncio
import signal
import subprocess
from types import SimpleNamespace as Fake
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import RayTaskError

from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.runtime.actor import Loaded
from baton.deploy.cluster import actor_group as module
from baton.deploy.cluster.modes import OnRay, Plain

TIMEOUT = 0.02
HEARTBEATS_TO_LOAD = 40  # ten times the timeout


class Actor:
    """Has loaded once it has answered that many heartbeats. It is silent for `pause` seconds before the first."""

    def __init__(self, pause):
        self.pause, self.heartbeats, self.loaded = pause, 0, asyncio.Event()
        self.loaded_bytes, self.load, self.start = (Fake(remote=call) for call in (self.beat, self.work, self.serve))
        self.__ray_call__, self.model = Fake(remote=self.call), Fake(kernels_name="reference")

    async def call(self, function):
        return function(self)

    async def beat(self):
        await asyncio.sleep(0 if self.heartbeats else self.pause)
        self.heartbeats += 1
        if self.heartbeats == HEARTBEATS_TO_LOAD:
            self.loaded.set()
        return self.heartbeats << 30

    async def work(self, *_):
        await self.loaded.wait()
        return Loaded("mailbox", "native", "fingerprint")

    async def serve(self, layout):
        return "stream"


@pytest.fixture
def process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        yield child
        child.kill()


@pytest.fixture
def start(monkeypatch, process):
    monkeypatch.setattr(module, "placement_group", lambda *_, **__: None)

    def start(pause, grace, mode=Plain):
        monkeypatch.setattr(module, "_PROCESS_START_SECONDS", grace)
        assignment = Fake(pipeline="decode-0", name="decode-0/0", options=Options(watchdog_timeout=TIMEOUT))
        group = module.ActorGroup("decode", [assignment], {}, mode())
        group.hosts, group._actors = [process], [Actor(pause)]
        plan = Fake(shards=[Fake(layers=(0, 1), queries=(0, 1), weight_bytes=HEARTBEATS_TO_LOAD << 30)])
        return asyncio.run(asyncio.wait_for(group.start(plan, [module.Cores(1, None)], [None], 1), 60)).control_address

    return start


def test_a_load_may_take_any_time_while_its_stage_answers(start):
    assert start(pause=0, grace=0) == "stream"


def test_a_load_logs_how_far_its_stages_have_come(start, monkeypatch, caplog):
    monkeypatch.setattr("baton.common.checkpoints.progress.PERIOD_SECONDS", 0)
    monkeypatch.setattr("baton.common.checkpoints.progress._SLOWDOWN", 0)
    with caplog.at_level("INFO", "baton"):
        start(pause=0, grace=1e6)
    assert any(line.startswith("Loading decode-0: 10.0 of 40.0 GiB (25%) after") for line in caplog.messages)


def test_a_stage_that_is_silent_while_it_maps_its_libraries_is_given_longer(start):
    assert start(pause=5 * TIMEOUT, grace=1e6) == "stream"


def test_a_stage_that_freezes_while_it_loads_meets_a_deadline(start):
    with pytest.raises(UserError, match="decode-0/0 froze while it loaded"):
        start(pause=1e6, grace=TIMEOUT, mode=OnRay)


def test_a_stopped_process_on_this_machine_is_given_no_longer(start, process):
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(UserError, match="decode-0/0 froze while it loaded"):
        start(pause=1e6, grace=1e6)


@pytest.mark.parametrize(
    ("cause", "sentence"),
    [
        (UserError("The shard is missing."), "The shard is missing."),
        (OSError("No space left\non device"), "A stage could not start: OSError: No space left on device"),
    ],
)
def test_a_load_that_raises_gives_its_cause_in_one_line(start, monkeypatch, caplog, cause, sentence):
    async def fail(*_):
        error = RayTaskError("load", "the stage's traceback", cause, proctitle="stage", ip="127.0.0.1")
        raise error.as_instanceof_cause()  # as a caller gets it

    monkeypatch.setattr(Actor, "work", fail)
    with pytest.raises(UserError) as refusal:
        start(pause=0, grace=1e6)
    assert str(refusal.value) == sentence
    assert ("the stage's traceback" in caplog.text) == isinstance(cause, OSError)


def test_a_call_to_a_group_that_has_been_killed_says_so(monkeypatch):
    monkeypatch.setattr(module, "placement_group", lambda *_, **__: None)
    monkeypatch.setattr(module, "remove_placement_group", lambda _: None)
    monkeypatch.setattr(module.ray, "get_actor", Mock(side_effect=ValueError("no such actor")))
    group = module.ActorGroup("decode", [Fake(pipeline="decode-0")], {}, OnRay())
    group.kill()
    with pytest.raises(UserError, match="decode-0 has been lost"):
        asyncio.run(group.call(0, print))


def test_the_ranks_of_a_stage_share_one_bundle_and_so_one_host(monkeypatch):
    reserve, remote = Mock(), Mock()
    monkeypatch.setattr(module, "placement_group", reserve)
    monkeypatch.setattr(module.ray, "remote", remote)
    monkeypatch.setattr(module, "_gather_replies", AsyncMock(return_value=[]))
    remote().options().remote().__ray_call__ = Mock()
    group = module.ActorGroup("decode", [Fake(pipeline="decode-0")] * 4, {"CPU": 1, "GPU": 1}, OnRay(), together=2)
    asyncio.run(group.spawn(None, None, 1))
    assert reserve.call_args.args == ([{"CPU": 2, "GPU": 2}] * 2,)
    asked = [call.kwargs for call in remote().options.call_args_list if call.kwargs]
    places = [(each["scheduling_strategy"].placement_group_bundle_index, each["num_gpus"]) for each in asked]
    assert places == [(0, 1), (0, 1), (1, 1), (1, 1)]
