"""The memory and the threads that all requests share."""

import gc
import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from baton.router.front import chat, completions, messages, responses, sglang
from baton.router.intake import limits
from baton.router.intake.budget import Lease
from tests.router.front.fake import connection, stuck_tokenizer, until

PATH = "/v1/completions"
LARGE = {"prompt": [5], "user": "a" * 2**21}


def status(front, path=PATH, **body):
    return front.http.post(path, json=body).status_code


@pytest.fixture
def fill(front):
    """Takes all of a budget, as other clients would. Returns a function that gives it back."""
    leases = []

    async def add(lease, size):
        lease.add(size)

    async def release():
        for lease in leases:
            lease.release()

    def fill(budget):
        leases.append(Lease(budget))
        front.run(add(leases[-1], budget.capacity))
        return lambda: front.run(release())

    yield fill
    front.run(release())


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_waits_unread_for_room_and_a_small_one_does_not(front, fill, chunked):
    bodies, raw = front.service.bodies, json.dumps(LARGE).encode()
    release = fill(bodies)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(front.http.post, PATH, content=iter([raw]) if chunked else raw)
        until(lambda: bodies.waiting)
        assert status(front, prompt="Hi") == 200
        assert bodies.used - bodies.capacity <= bodies.small and not reply.done()
        release()
        assert reply.result().status_code == 200


@pytest.mark.parametrize("limit", ["WAITING_SECONDS", "WAITING_BODIES"])
def test_the_wait_for_room_is_bounded(front, fill, monkeypatch, limit):
    fill(front.service.bodies)
    monkeypatch.setattr(limits, limit, 0)
    assert status(front, **LARGE) == 429


def test_bodies_that_are_announced_and_not_sent_take_no_room(front):
    with ExitStack() as stack:
        for _ in range(8):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", front.port)))
            client.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n{" % limits.BODY_BYTES)
        until(lambda: front.service.bodies.used == 8)
        assert status(front, **LARGE) == 200


def test_large_requests_queue_apart_from_small_ones_and_a_hang_up_drops_those_that_wait(front, monkeypatch):
    service = front.service
    with stuck_tokenizer(front, monkeypatch) as entered, connection(front, PATH, **LARGE | {"prompt": "slow"}):
        assert entered.wait(60)
        running = service.bodies.used
        with ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(connection(front, PATH, **LARGE | {"prompt": [6]}))
            until(lambda: service.threads.pending == 6)
            assert status(front, prompt=[7]) == 200
        until(lambda: (service.threads.pending, service.bodies.used) == (1, running))
        checked = []
        monkeypatch.setattr(service, "check_model", checked.append)
    assert status(front, **LARGE, model="last") == 200
    assert checked == ["last"]


def test_a_small_body_with_a_costly_schema_moves_out_of_the_way_and_its_time_has_a_limit(front, monkeypatch):
    *quick, last = front.service.threads.lanes
    for lane in quick:
        monkeypatch.setattr(lane, "seconds", -1)
    union = {"prompt": [6], "guided_json": {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    with ThreadPoolExecutor() as threads, stuck_tokenizer(front, monkeypatch) as entered:
        threads.submit(status, front, **LARGE | {"prompt": "slow"})
        assert entered.wait(60)
        moved = [threads.submit(status, front, **union) for _ in range(3)]
        until(lambda: front.service.threads.pending == 4)
        assert status(front, prompt=[7]) == 200 and not any(each.done() for each in moved)
    assert [each.result() for each in moved] == [200] * 3
    monkeypatch.setattr(last, "seconds", -1)
    refusal = front.http.post(PATH, json=union)
    assert refusal.status_code == 400 and "schemas need over" in refusal.text


def test_long_prompts_are_refused_while_others_fill_the_budget(front, fill):
    fill(front.service.prompts)
    assert status(front, prompt=[[5] * 2000] * 20) == 429 and not front.backend.prompts
    assert status(front, prompt="Hi") == 200


def test_prompt_logprobs_that_could_never_fit_are_a_400_before_they_are_computed(front):
    assert status(front, prompt=[[5] * 2000] * 20, echo=True, logprobs=64) == 400 and not front.backend.prompts


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, {"prompt": "Hi", "logprobs": 64, "max_tokens": 500}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 64},
        ),
        ("/generate", {"text": "Hi", "return_logprob": True, "top_logprobs_num": 64, "sampling_params": {"n": 4}}),
        ("/tokenize", {"prompt": "1" * 100_000}),
    ],
)
def test_a_large_reply_is_a_429_without_room_and_a_400_if_there_could_be_none(front, fill, monkeypatch, path, body):
    front.backend.script = [40] * 500
    release = fill(front.service.replies)
    assert status(front, path, **body) == 429
    assert len(front.stream(PATH, prompt="Hi", max_tokens=500)) == 500
    release()
    monkeypatch.setattr(front.service.replies, "capacity", 2**19)
    assert status(front, path, **body) == 400


def test_a_stream_that_is_read_gives_its_room_back_however_long_it_is(front, fill):
    front.backend.script = [40] * 2000
    fill(front.service.replies)
    assert len(front.stream(PATH, prompt="Hi", max_tokens=2000, logprobs=1)) == 2000


JUNK = {"type": "object", "examples": [str(number) for number in range(10_000)]}
STOPS = [f"{number:01000}" for number in range(100)]
HI = [{"role": "user", "content": "Hi"}]
WIDE = {"properties": {str(number): {} for number in range(2000)}}


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (completions, {"prompt": [[300] * 2000] * 16, "n": 8, "stop": STOPS}),
        (completions, {"prompt": ["é" * 1000] * 100, "echo": True, "logit_bias": dict.fromkeys(range(384), 1)}),
        (sglang, {"input_ids": [[300] * 2000] * 16}),
        (chat, {"messages": HI, "chat_template_kwargs": JUNK}),
        (chat, {"messages": HI, "tools": [{"function": {"name": "f"}}], "n": 128}),
        (messages, {"messages": HI, "tools": [{"name": "f", "input_schema": WIDE}]}),
        (responses, {"input": "Hi", "tools": [{"type": "function", "name": f"f{number}"} for number in range(512)]}),
        (responses, {"input": "Hi", "metadata": {"a": "a" * 2**20}}),
    ],
)
def test_a_prepared_request_holds_no_more_than_is_counted(front, dialect, body):
    front.backend.context_length = front.backend.pool_tokens = 10**5
    raw = json.dumps(body).encode()
    dialect.prepare(front.service, raw)  # fills the caches
    tracemalloc.start()
    try:
        writer = dialect.prepare(front.service, raw)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < writer.generation.held_bytes + 2**15


@pytest.mark.parametrize("fields", [{"n": 0}, {"model": "other"}, {}], ids=["parser", "service", "admission"])
def test_a_refused_request_is_freed_without_the_garbage_collector(front, fields):
    raw = json.dumps(
        {"prompt": [[5] * 2000] * 100, "user": "a" * 2**20, "echo": True, "logprobs": 19} | fields
    ).encode()
    assert front.http.post(PATH, content=raw).is_client_error
    gc.disable()
    tracemalloc.start()
    try:
        assert front.http.post(PATH, content=raw).is_client_error
        until(lambda: tracemalloc.get_traced_memory()[0] < 2**19)
    finally:
        tracemalloc.stop()
        gc.enable()
