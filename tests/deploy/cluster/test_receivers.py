import asyncio
import os
from types import SimpleNamespace as Fake
from unittest.mock import AsyncMock, Mock

import pytest

from baton.common.checkpoints.store_format import RECEIVED_START, head_for_received
from baton.common.errors import UserError
from baton.common.runtime.actor import Host
from baton.deploy.cluster import broadcasts, stores
from baton.deploy.cluster.receivers import gpus_of, share_ranks
from baton.deploy.cluster.shares import NoRoomError
from baton.router.controls import Announced, JoinGroup, ReceiveBucket
from tests.deploy.cluster.test_shares import on_a_gpu

STAGES = [Host("", 0, 1, device, 0, node) for node, device in ("a0", "a0", "a1", "b2")]


@pytest.mark.parametrize(
    ("backend", "world_size", "ranks"),
    [
        ("gloo", 2, {"a": [1]}),
        ("gloo", 3, {"a": [1], "b": [2]}),
        ("gloo", 99, {"a": [1, 3, 4], "b": [2]}),
        ("nccl", 99, {"a": [1, 3], "b": [2]}),
    ],
)
def test_a_server_takes_a_rank_for_each_stage_or_gpu_as_far_as_the_group_has_them(backend, world_size, ranks):
    shares = share_ranks(JoinGroup("g", "", 1, 1, world_size, backend), STAGES)
    assert {node: [rank for rank, _ in share] for node, share in shares.items()} == ranks


def test_a_group_or_a_tensor_for_which_a_gpu_has_no_room_is_refused_before_it_takes_any(tmp_path, monkeypatch):
    shares, (decode,) = on_a_gpu(tmp_path)
    current = Fake(checkpoint=Fake(config=shares._config))
    state = Fake(shares=shares, groups={"decode-0": decode}, options=shares._options, current=current)
    started = []

    def start(wish, stages):
        started.append(Mock(join=AsyncMock(), nodes=["a"], gpus=gpus_of(wish, stages)))
        return started[-1]

    async def main():
        monkeypatch.setattr(broadcasts, "Receivers", start)
        groups = broadcasts.Broadcasts(state, None)
        for name in "aab":  # the second takes the place of the first
            await groups.join(JoinGroup(name, "", 1, 1, 2, "nccl"))
        with pytest.raises(NoRoomError, match=r"To receive over NCCL takes 4\.39 GiB"):
            await groups.join(JoinGroup("c", "", 1, 1, 2, "nccl"))
        await groups.join(JoinGroup("c", "", 1, 1, 2, "gloo"))
        with pytest.raises(NoRoomError, match="--mem-fraction-static"):
            await groups.receive(ReceiveBucket("b", (Announced("x", "F32", (1 << 29,)),), None), lambda: None)

    asyncio.run(main())
    assert [each.close.called for each in started] == [True, False, True, False]
    assert not started[2].receive.called


class StoresOfThisProcess(stores.RemoteStores):
    async def _call(self, node, method, *arguments):
        return getattr(self._holders.setdefault(node, stores.StoreHolder()), method)(*arguments)


def test_a_host_that_had_no_rank_gets_what_the_trainer_sent_from_one_that_had(monkeypatch):
    async def main():
        monkeypatch.setattr(stores, "_COPY_BYTES", 100)
        hosts, end = StoresOfThisProcess(1, detached=False), RECEIVED_START + 256
        sent = head_for_received(end) + os.urandom(256)
        target = await hosts.open("new", "v1")
        with pytest.raises(UserError, match="No host has the weights"):
            await hosts.copy_received("new", "v1", end)
        (await hosts.open("old", "incoming")).write_bytes(sent + b"what its stages have packed")
        await hosts.rename("old", "incoming", "v1")
        await hosts.copy_received("new", "v1", end)
        assert target.read_bytes() == sent
        for holder in hosts._holders.values():
            holder.keep_only(set())

    asyncio.run(main())
