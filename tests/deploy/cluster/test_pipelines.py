"""Pipelines whose actor groups are played by the test. Ray never starts."""

import asyncio
from types import SimpleNamespace as Fake

import pytest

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
