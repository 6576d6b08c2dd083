import asyncio
import os

import pytest

from baton.common.checkpoints.store_format import RECEIVED_START, head_for_received
from baton.common.errors import UserError
from baton.common.runtime.actor import Host
from baton.deploy.cluster import stores
from baton.deploy.cluster.receivers import share_ranks
from baton.router.controls import JoinGroup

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
