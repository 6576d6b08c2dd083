from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from baton.common import messages as m
from baton.common.runtime.worker import HeadWorker, Inbox, Worker
from baton.common.stage.model import Forward
from baton.common.stage.stage import StageLostError
from baton.common.transfer.control import Commands, Connected
from baton.decode.scheduler import DecodeScheduler
from baton.prefill.scheduler import PrefillScheduler
from tests.support.schedulers import layout, limits

MODEL = SimpleNamespace(
    fingerprint="",
    extend_tables=lambda works: None,
    forward=lambda *_: Forward(),
    read_kv=lambda *_: memoryview(b"kv"),
    checksum=lambda _: 0,
)


def test_the_router_hears_of_each_chunk_before_it_can_be_committed():
    inbox, reports, reported_at_each_piece = Inbox(), [], []

    def send(to, message, kv=None):
        if isinstance(message, m.Borrow):
            inbox.put((m.Loan(("prefill-0", 1), message.link, 1, lent=message.wanted), None))
            return
        reported_at_each_piece.append(reports[-1].status.counters["prompt_tokens_computed"])

    scheduler = PrefillScheduler(layout("prefill-0"), limits())
    worker = HeadWorker(scheduler, MODEL, SimpleNamespace(send=send, close_link=None), inbox)
    stream = Mock(send=reports.append)
    inbox.put((Connected(stream), None))
    inbox.put((Commands(stream, [m.Read(1, 1, [5] * 49, 0, layout("decode-0"))]), None))
    for _ in range(4):
        worker.turn()
    assert reported_at_each_piece == [16, 32, 48]


def test_a_stage_does_not_run_the_step_after_a_lost_one():
    inbox, done = Inbox(), []
    mailbox = SimpleNamespace(send=lambda to, message, payload: done.append(message.number), close_link=None)
    worker = Worker(layout("prefill-0", 2), 1, MODEL, mailbox, inbox)
    for number in (1, 3):
        inbox.put((m.Relay(m.Step(number)), None))
    worker.turn()
    with pytest.raises(StageLostError, match="step 2 never reached prefill-0/1"):
        worker.turn()
    assert done == [1]


class Device:
    """A model whose steps finish only when they are waited for, or when the test says so."""

    def __init__(self):
        self.log, self.steps, self.finished = [], 0, set()
        self.begin = self.end = self.extend_tables = lambda *_: None

    def forward(self, works, hidden):
        self.steps += 1
        step = self.steps
        self.log.append(f"launch {step}")

        def samples():
            self.log.append(f"read {step}")
            return [m.Sample(7) for work in works if work.sample]

        return Forward(samples=samples, is_ready=lambda: step in self.finished)


def test_a_last_stage_launches_a_step_that_has_arrived_before_it_waits_for_the_one_before():
    inbox, device = Inbox(), Device()
    worker = Worker(layout("decode-0", 2), 1, device, Mock(), inbox)
    for number in (1, 2, 3):
        inbox.put((m.Relay(m.Step(number, works=(m.Work(number, 0, [5], sample=True),))), None))
    worker.turn()
    worker.turn()
    device.finished = {2, 3}
    worker.turn()
    assert device.log == ["launch 1", "launch 2", "read 1", "launch 3", "read 2", "read 3"]


def test_a_request_that_arrives_does_not_make_the_first_stage_wait_for_its_device():
    inbox, device, stream = Inbox(), Device(), Mock()
    worker = HeadWorker(DecodeScheduler(layout("decode-0"), limits(lookahead=True)), device, Mock(), inbox)
    inbox.put((Connected(stream), None))
    for request in (1, 2):
        opened = m.Open(request, 1, [5], 1, m.Sampling(9, repetition_penalty=1.1), 0, local=True)
        inbox.put((Commands(stream, [opened]), None))
        for _ in range(3):
            worker.turn()
    assert device.log == ["launch 1", "launch 2", "read 1", "launch 3", "read 2", "launch 4", "read 3"]
