from types import SimpleNamespace

from baton.common import messages as m
from baton.common.stage.model import Forward
from baton.common.stage.stage import Stage
from tests.support.schedulers import layout


def test_a_request_whose_step_failed_sends_no_state_until_it_has_ended():
    """A replay sends nothing, so no missing piece would tell the receiver that all the later ones are wrong."""
    payloads = []

    def post(to, message, payload):
        if isinstance(message, m.Piece):
            payloads.append((message.request, payload is not None))

    def ignore(*_):
        return 0

    model = SimpleNamespace(fingerprint="", forward=lambda *_: Forward(), read_kv=lambda *_: memoryview(b"kv"))
    model.checksum = model.extend_tables = model.end = ignore
    stage = Stage(layout("prefill-0"), 0, model, post, ignore, ignore)
    sends = tuple(m.Send(request, 1, 0, 4, True, (), layout("decode-0"), 1, 0, 1) for request in (1, 2, 3))
    failure = m.StepError("in the stage before")
    stage.run(m.Relay(m.Step(1, works=(m.Work(1, 0, [7], replays=True),)), failure), None)
    stage.run(m.Relay(m.Step(2, touched=(2,)), failure), None)
    stage.run(m.Relay(m.Step(3, sends=sends)), None)
    stage.run(m.Relay(m.Step(4, ends=(1, 2), sends=sends)), None)
    assert payloads == [(1, False), (2, False), (3, True), (1, True), (2, True), (3, True)]
