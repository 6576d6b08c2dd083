"""Link tests between real mailboxes over gloo, with threads in place of Ray's actors."""

import asyncio
import copy
import queue
from types import SimpleNamespace

import pytest
import torch

from baton.common import messages as m
from baton.common.errors import UserError
from baton.common.transfer import torch_mailbox
from baton.common.transfer.communicator import Communicator
from baton.deploy.cluster.links import LinkBuilder
from tests.support.post import Post, piece


class Group:
    version = "one"

    def __init__(self, post, role, stages, window_bytes=0):
        self.role, self.pipeline, self.received = role, f"{role}-0", queue.SimpleQueue()
        self.hosts, self.lost = [None] * stages, asyncio.Event()
        place = {"host": "127.0.0.1", "device": torch.device("cpu"), "timeout": 60, "window_bytes": window_bytes}
        names = [f"{self.pipeline}/{index}" for index in range(stages)]
        self.boxes = [torch_mailbox.TorchMailbox(post.open, self.take, name=name, **place) for name in names]
        shards = [
            m.Shard(name, box.address, (2 * index // stages, 2 * (index + 1) // stages), (0, 1))
            for index, (name, box) in enumerate(zip(names, self.boxes, strict=True))
        ]
        self.layout = m.Layout(self.pipeline, 1, 1, tuple(shards))

    def take(self, message, payload):
        self.received.put(payload)

    async def call(self, index, function, *arguments):
        return await asyncio.to_thread(function, SimpleNamespace(mailbox=self.boxes[index]), *arguments)

    async def watch(self, timeout):
        await self.lost.wait()
        return f"{self.pipeline}/0 has not answered"


def new_links(*, falls_back=False, transport="torch"):
    cache = {"moves_kv": True, "disable_radix_cache": False}
    options = SimpleNamespace(kv_transport=transport, links_fall_back=falls_back, watchdog_timeout=60, **cache)
    return LinkBuilder(options)


@pytest.fixture
def groups():
    post = Post()
    groups = [Group(post, "prefill", 2), Group(post, "decode", 1)]
    yield groups
    for box in (box for group in groups for box in group.boxes):
        box.close()


def attach(groups, **settings):
    links = new_links(**settings)

    async def all_at_once():
        await asyncio.gather(*(links.attach(group, groups) for group in groups))

    asyncio.run(all_at_once())


def test_every_link_is_built_in_turn_before_any_payload(groups, monkeypatch):
    prefill, decode = groups
    built, build = [], Communicator._gloo
    monkeypatch.setattr(
        Communicator,
        "_gloo",
        lambda communicator, *args: built.append(communicator.group) or build(communicator, *args),
    )
    attach(groups, falls_back=False)
    assert built[::2] == built[1::2]  # both ends of one link, and only then the next
    built.clear()
    pairs = [(prefill, 0, prefill, 1)]
    pairs += [pair for stage in (0, 1) for pair in [(prefill, stage, decode, 0), (decode, 0, prefill, stage)]]
    for source, sender, target, receiver in pairs:
        source.boxes[sender].send(target.layout.shards[receiver], piece(0), torch.ones(2))
        assert target.received.get(timeout=60).tolist() == [1, 1]
    assert built == []


def test_ranks_on_one_device_get_a_window_and_the_others_zeromq_with_no_warning(caplog):
    post = Post()
    prefill, decode = groups = [Group(post, "prefill", 2, 1 << 20), Group(post, "decode", 1, 1 << 20)]
    prefill.hosts, decode.hosts = ([SimpleNamespace(device=each) for each in devices] for devices in ("ab", "b"))
    attach(groups, falls_back=False, transport="ipc")
    payload, copied = torch.ones(2), []
    for box in prefill.boxes:
        box._inner.takes_payloads = True
        box.send(decode.layout.shards[0], piece(0), payload)
        copied.append(decode.received.get(timeout=60) is not payload)
    assert (copied, caplog.text) == ([False, True], "")
    for box in (*prefill.boxes, *decode.boxes):
        box.close()


def refuse_to_build(monkeypatch):
    def refuse(*_):
        raise RuntimeError("peer access is not supported")

    monkeypatch.setattr(Communicator, "_gloo", refuse)
    return "peer access is not supported"


def damage_payloads(monkeypatch):
    carry = Communicator.carry
    monkeypatch.setattr(
        Communicator, "carry", lambda communicator, tensor: (carry(communicator, tensor), tensor.zero_())
    )
    return "its payload arrived damaged"


@pytest.mark.parametrize("fault", [refuse_to_build, damage_payloads])
def test_a_failed_link_test_ends_the_start_with_its_cause_if_torch_was_asked_for(groups, monkeypatch, fault):
    cause = fault(monkeypatch)
    with pytest.raises(UserError, match=rf"from prefill-0/0 to prefill-0/1 failed its test \({cause}\)"):
        attach(groups[:1], falls_back=False)


def test_a_failed_link_test_otherwise_falls_back_and_says_so(groups, monkeypatch, caplog):
    prefill = groups[0]
    with monkeypatch.context() as patch:
        refuse_to_build(patch)
        attach([prefill], falls_back=True)
    assert "(peer access is not supported), so it falls back to ZeroMQ" in caplog.text
    payload, prefill.boxes[0]._inner.takes_payloads = torch.ones(2), True
    prefill.boxes[0].send(prefill.layout.shards[1], piece(0), payload)
    assert prefill.received.get(timeout=60) is payload  # gloo would have made a copy


def test_a_peer_that_is_lost_during_a_link_test_does_not_fail_the_start(groups):
    prefill, decode = groups
    decode.boxes[0]._inner.awake.clear()
    living = list(groups)

    async def lose_decode():
        attaching = asyncio.create_task(new_links().attach(prefill, living))
        while decode.boxes[0].address not in {link.address for link in list(prefill.boxes[0]._outbound.values())}:
            assert not attaching.done()
            await asyncio.sleep(0.01)
        living.remove(decode)
        await attaching

    asyncio.run(lose_decode())
    decode.boxes[0]._inner.awake.set()


def test_a_peer_whose_death_the_supervisor_has_yet_to_notice_does_not_fail_the_start(groups):
    prefill, decode = groups
    calls = []

    async def die(*call):
        calls.append(call)
        raise UserError("A stage died")

    decode.call = die
    asyncio.run(new_links().attach(prefill, groups))
    assert calls


def test_a_peer_that_was_killed_during_an_earlier_link_test_is_not_called(groups):
    prefill, decode = groups
    killed = copy.copy(decode)
    killed.call = lambda *_: pytest.fail("it has no actors any more")
    living, call = {"prefill": prefill, "decode": decode, "killed": killed}, decode.call
    decode.call = lambda *arguments: (living.pop("killed", None), call(*arguments))[1]
    asyncio.run(new_links().attach(prefill, living.values()))
    assert "killed" not in living


def test_a_stage_that_freezes_in_its_link_test_fails_its_start_and_passes_the_turn_on(groups):
    prefill, decode = groups

    async def freeze(*_):
        prefill.lost.set()
        await asyncio.Event().wait()

    async def attach_both():
        links = new_links()
        with pytest.raises(UserError, match="lost while its links were tried: prefill-0/0 has not answered"):
            await asyncio.wait_for(links.attach(prefill, groups), 60)
        await asyncio.wait_for(links.attach(decode, [decode]), 60)

    prefill.call = freeze
    asyncio.run(attach_both())
