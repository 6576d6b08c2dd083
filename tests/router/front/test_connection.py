import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from baton.router.front.connection import _Connection
from baton.router.intake import limits
from tests.router.front.fake import connection, until

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n\r\n"


def connect(front):
    return socket.create_connection(("127.0.0.1", front.port), timeout=30)


def rest(client):
    """All that the server sends until it closes the connection."""
    received = b""
    with suppress(ConnectionError):
        while more := client.recv(2**16):
            received += more
    return received


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "SENDING_SECONDS", 0.1)


@pytest.mark.parametrize(
    "sent", [b"", b"\r\n", b"GET /hea", HEAD, HEAD + b"a" * 200_000, HEALTH + b"GET /hea"], ids=len
)
def test_a_connection_that_falls_silent_is_closed_and_holds_nothing(front, impatient, sent):
    with connect(front) as client:
        client.sendall(sent)
        assert rest(client).count(b"HTTP/1.1") == sent.count(HEALTH)
    until(lambda: front.service.bodies.used == 0)


@pytest.mark.parametrize("begun", [b"GET /", HEAD, HEAD.replace(b"/v1/completions", b"/nowhere")])
def test_a_connection_that_only_trickles_is_closed(front, impatient, begun):
    with connect(front) as client, pytest.raises(ConnectionError):
        client.sendall(begun)
        for _ in range(3000):
            client.sendall(b"a")
            time.sleep(0.01)


def test_an_upload_has_a_deadline_and_the_wait_for_an_answer_has_none(front, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.5)
    front.backend.script = []
    with connection(front, "/v1/completions", prompt="Hi") as waiting, connect(front) as uploading:
        until(lambda: front.backend.live)
        uploading.sendall(HEAD + b" " * 200_000)
        assert b" 408 " in uploading.recv(100)
        until(lambda: front.service.bodies.used == 0)
        front.backend.script = [40] * 16
        front.run(front.backend.play(front.backend.prompts[0], 0))
        assert b" 200 " in waiting.recv(100)


def test_a_client_that_waits_for_its_answer_or_between_requests_is_not_closed(front, monkeypatch):
    monkeypatch.setattr(limits, "SENDING_SECONDS", 0.5)
    front.backend.script = []
    with connection(front, "/v1/completions", prompt="Hi") as waiting, connect(front) as resting:
        resting.sendall(HEALTH)
        until(lambda: front.backend.live)
        for _ in range(2):  # each outlasts a whole period
            with connect(front) as silent:
                assert rest(silent) == b""
        front.backend.script = [40] * 16
        front.run(front.backend.play(front.backend.prompts[0], 0))
        resting.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert b" 200 " in waiting.recv(100) and rest(resting).count(b" 200 ") == 2


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /health HTTP/1.1\r\nA: " + b"a" * limits.HEAD_BYTES,
        b"GET /health HTTP/1.1\r\n" + b"A: a\r\n" * (limits.HEADERS + 1) + b"\r\n",
        HEALTH * (limits.PIPELINED + 2),
    ],
    ids=["long head", "headers", "pipelined"],
)
def test_a_head_beyond_its_limits_is_a_400(front, sent):
    with connect(front) as client:
        client.sendall(sent)
        assert rest(client).startswith(b"HTTP/1.1 400")


def test_with_every_connection_in_use_a_request_is_a_429_and_a_probe_is_answered(front, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 40)
    front.backend.script = []
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(connection(front, "/v1/completions", prompt="Hi"))
        until(lambda: len(front.backend.live) == 40)
        assert front.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 429
        assert front.http.get("/health").status_code == 200
        assert not front.backend.aborts


def test_a_client_that_never_reads_its_reply_is_dropped_and_the_reply_freed(front, monkeypatch):
    monkeypatch.setattr(limits, "READING_SECONDS", 0.2)
    with connection(front, "/v1/completions", prompt=[5] * 200, echo=True, logprobs=64, n=128):
        until(lambda: front.service.replies.used)
        until(lambda: not front.service.replies.used and not front.service.prompts.used)


def test_requests_that_arrive_together_begin_in_several_turns_of_the_loop(front, monkeypatch):
    turns, asked_in, sent = [0], [], threading.Event()
    monkeypatch.setattr(type(front.backend), "problem", property(lambda _: asked_in.append(turns[0])), raising=False)

    async def count_turns():
        sent.wait(30)  # holds the loop
        while len(asked_in) < 64:
            turns[0] += 1
            await asyncio.sleep(0)

    with ExitStack() as stack:
        clients = [stack.enter_context(connect(front)) for _ in range(64)]
        for client in clients:
            client.sendall(HEALTH)
            assert b" 200 " in client.recv(1000)
        asked_in.clear()
        counting = asyncio.run_coroutine_threadsafe(count_turns(), front.loop)
        for client in clients:
            client.sendall(HEALTH)
        sent.set()
        counting.result(30)
    assert max(map(asked_in.count, asked_in)) <= 16


def test_a_request_whose_client_leaves_at_once_is_still_carried_out(front):
    with ExitStack() as stack:
        for _ in range(64):
            client = stack.enter_context(connect(front))
            client.sendall(b"POST /flush_cache HTTP/1.1\r\nHost: x\r\n\r\n")
            client.shutdown(socket.SHUT_WR)
        until(lambda: front.backend.flushes == 64)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_with_a_request_pipelined_aborts_the_one_that_runs(front, stream):
    front.backend.script = [40, 41]
    body = json.dumps({"prompt": "Hi", "stream": stream}).encode()
    with connect(front) as client:
        client.sendall(HEALTH + HEAD.replace(b"1000000", b"%d" % len(body)) + body + HEALTH)
        until(lambda: front.backend.live)
    until(lambda: front.backend.aborts and not front.service.prompts.used)


def test_a_request_that_waits_among_the_arrivals_is_answered_though_the_server_stops(front, monkeypatch):
    data_received = _Connection.data_received

    def stop_after_receiving(connection, data):
        data_received(connection, data)
        connection.shutdown()

    monkeypatch.setattr(_Connection, "data_received", stop_after_receiving)
    with connect(front) as client:
        client.sendall(HEALTH)
        assert rest(client).startswith(b"HTTP/1.1 200")
