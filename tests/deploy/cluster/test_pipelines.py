"""Pipelines whose actor groups are played by the test. Ray never starts."""

import asyncio
from types import SimpleNamespace as Fake
from unittest.mock import AsyncMock, Mock

import pytest

from baton.common.errors import UserError
from baton.common.runtime.actor import Host, Loaded
from baton.deploy.cluster import pipelines as module
from baton.deploy.cluster.router_table import RouterTable
from baton.router.membership import PipelineInfo


@pytest.fixture
def pipelines(state):
    return module.Pipelines(state, RouterTable(state, lambda _: None))


@pytest.fixture
def info(state):
    state.pipeline_infos["decode-0"] = PipelineInfo("decode-0", "decode", version=state.serving)
    return state.pipeline_infos["decode-0"]


@pytest.fixture
def load(state, pipelines, info):
    """Loads an epoch of decode-0 on a host with that instruction set, and returns its stage as routers hear of it."""

    async def start(*_):
        return None, [Loaded("mailbox", "native", "fingerprint")], "stream"

    def load(host, name):
        hosts = [Host(host, 1, 1, host, 8 << 30)]
        group = Fake(role="decode", pipeline=info.id, hosts=hosts, instruction_sets=[name], start=start)
        group.version, state.groups[info.id] = info.version, group
        asyncio.run(pipelines._load(info))
        return state.membership().pipeline_infos[info.id].stages[0]

    return load


def test_a_host_with_another_instruction_set_is_shown_and_warned_of_once(load, caplog):
    assert load("a", "avx512")["instruction_set"] == "avx512"
    assert load("b", "avx512")["instruction_set"] == "avx512"
    assert load("c", None)["instruction_set"] is None
    assert not caplog.messages
    assert load("d", "avx2")["instruction_set"] == "avx2"
    load("d", "avx2")
    (warning,) = caplog.messages
    assert "avx512 on a, avx2 on d" in warning


@pytest.fixture
def replace(pipelines, info, monkeypatch):
    """Replaces decode-0 with no real wait. Returns each wait, with the problem that was shown meanwhile."""
    waits = []

    async def wait(seconds):
        waits.append((seconds, info.problem))

    def replace(rooms, loads):
        """Whether each wait for room finds it, and what each load raises."""

        async def find_room(seconds):
            if not (found := rooms.pop(0)):
                await wait(seconds)
            return found

        group = Fake(find_room=find_room, shortage="No room in {:g} s.".format, spawn=AsyncMock(), kill=lambda: None)
        monkeypatch.setattr(module, "ray", Fake(cluster_resources=dict, put=lambda _: None))
        monkeypatch.setattr(module, "ActorGroup", lambda *_, **__: group)
        monkeypatch.setattr(module.asyncio, "sleep", wait)
        monkeypatch.setattr(pipelines, "_load", AsyncMock(side_effect=loads))
        asyncio.run(pipelines._replace(info))
        assert (info.epoch, info.problem) == (1, None)
        return waits

    return replace


def test_failed_replacements_back_off_under_one_epoch_and_show_their_cause(replace):
    waits = replace(rooms=[True] * 8, loads=[UserError("Mend it.")] * 7 + [None])
    assert waits == [(seconds, "decode-0 cannot be replaced: Mend it.") for seconds in (1, 2, 4, 8, 16, 30, 30)]


def test_a_replacement_that_finds_no_room_says_so_long_before_its_timeout(replace):
    assert replace(rooms=[False, False, True], loads=[None]) == [
        (30, None),
        (270, "decode-0 cannot be replaced: No room in 30 s."),
        (1, "decode-0 cannot be replaced: No room in 300 s."),
    ]


def test_a_lost_pipeline_is_replaced_even_if_ending_its_epoch_fails(state, pipelines, info, monkeypatch, caplog):
    info.layout = Fake()
    state.groups[info.id] = Fake(kill=Mock(side_effect=OSError("in kill")), watch=AsyncMock(return_value="It died."))
    monkeypatch.setattr(pipelines, "_replace", AsyncMock(side_effect=asyncio.CancelledError))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(pipelines._keep_alive(info))
    pipelines._replace.assert_awaited_once_with(info)
    assert (info.restarts, info.loss, "in kill" in caplog.text) == (1, "It died.", True)


def test_a_new_supervisor_keeps_the_ready_replaces_the_lost_and_drops_the_new(state, pipelines, monkeypatch):
    ready, lost = PipelineInfo("ready", "decode", layout=Fake()), PipelineInfo("lost", "decode", restarts=1)
    state.pipeline_infos = {each.id: each for each in (ready, lost, PipelineInfo("new", "decode"))}
    state.groups = {name: Fake(name=name, watch=lambda _: asyncio.Event().wait()) for name in state.pipeline_infos}
    monkeypatch.setattr(pipelines, "_replace", AsyncMock(side_effect=asyncio.CancelledError))

    async def adopt():
        await pipelines.adopt()
        await asyncio.sleep(0)

    asyncio.run(adopt())
    pipelines._replace.assert_awaited_once_with(lost)
    assert (list(state.pipeline_infos), list(state.groups)) == (["ready", "lost"], ["ready"])
