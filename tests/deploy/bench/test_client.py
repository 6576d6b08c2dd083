import asyncio
from time import perf_counter

import pytest
import uvloop
from aiohttp import web

from baton.common.errors import UserError
from baton.deploy.bench import client
from baton.deploy.bench.client import Client


def complete(url, **settings):
    return uvloop.run(Client(url, "mock", **settings).complete([5, 6], 3, perf_counter()))


async def hang_up(http):
    http.transport.close()


async def hang(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_a_request_is_greedy_streamed_and_ignores_eos(server, suffix):
    outcome = complete(server.url + suffix, api_key="secret")
    assert (outcome.error, len(outcome.events), outcome.cached_tokens) == (None, 3, 2)
    assert server.keys == ["Bearer secret"]
    fields = {"model": "mock", "prompt": [5, 6], "max_tokens": 3, "temperature": 0, "ignore_eos": True, "stream": True}
    assert server.requests == [fields | {"stream_options": {"include_usage": True}}]


def test_events_may_be_cut_anywhere_and_mixed_with_comments(server):
    def shred(_, parts):
        whole = b": ping\n\n" + b"".join(parts).replace(b"\n", b"\r\n")
        return [whole[at : at + 1] for at in range(len(whole))]

    server.edit = shred
    outcome = complete(server.url)
    assert (outcome.error, len(outcome.events)) == (None, 3)


def test_an_event_is_timed_when_it_arrives_and_not_when_it_is_parsed(server, monkeypatch):
    clock, stamped = [0.0], []
    monkeypatch.setattr(client, "perf_counter", lambda: stamped.append(clock[0]) or clock[0])

    async def tick(_):
        while clock[0] not in stamped:
            await asyncio.sleep(0.001)
        clock[0] += 1

    token = server.event(choices=[{"text": "x"}])
    server.edit = lambda _, parts: [tick, token, tick, token, tick, token, tick, *parts[1:]]
    outcome = uvloop.run(Client(server.url, "mock").complete([5], 3, 0.0))
    assert (outcome.first_token, outcome.gaps) == (1, [1, 1])


def test_usage_counts_the_tokens_where_there_is_one_and_events_do_otherwise(server):
    server.edit = lambda _, parts: [server.event(choices=[{"text": "xxx"}]), *parts[1:]]
    assert complete(server.url).error is None
    server.edit = lambda _, parts: [parts[0], parts[2]]
    assert complete(server.url).error is None
    server.edit = lambda _, parts: [parts[0], parts[0], parts[2]]
    assert complete(server.url).error == "6 tokens in place of 3"


@pytest.mark.parametrize(("read", "error"), [(1, "the server read 1 of 2 prompt tokens"), (2, None), (3, None)])
def test_a_prompt_that_the_server_cut_short_is_a_failure(server, read, error):
    server.edit = lambda _, parts: [parts[0], server.event(usage={"prompt_tokens": read}), parts[2]]
    assert complete(server.url).error == error


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (
            lambda parts: [parts[0], b'data: {"usage": {"completion_tokens": 2}}\n\n', parts[2]],
            "2 tokens in place of 3",
        ),
        (lambda parts: parts[1:], "0 tokens in place of 3"),
        (lambda parts: [b'data: {"error": {"message": "no"}}\n\n', *parts], 'error event {"message":"no"}'),
        (lambda parts: [b"data: {\n\n", *parts], "an event is not a completion in JSON"),
        (lambda parts: parts[:2], "the stream ended without [DONE]"),
        (lambda parts: [parts[0], hang_up], "the stream ended without [DONE]"),
        (lambda parts: web.Response(status=429, text="busy\n\x1b[31m"), "HTTP 429 busy  [31m"),
    ],
)
def test_a_bad_reply_is_a_failure_that_names_its_cause(server, edit, error):
    server.edit = lambda _, parts: edit(parts)
    assert complete(server.url).error == error


def test_a_reply_has_a_deadline_and_a_size_limit(server, monkeypatch):
    server.edit = lambda _, parts: [parts[0], hang]
    assert complete(server.url, timeout=0.05).error == "no complete reply within 0.05 s"
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 1 << 20)
    server.edit = lambda _, parts: [bytes(1 << 20), hang]
    assert complete(server.url).error == "the reply is longer than 1 MiB"


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://127.0.0.1:1", "http://", "http://127.0.0.1:port", "http://["])
def test_a_malformed_url_gets_one_sentence(url):
    with pytest.raises(UserError, match="must look like"):
        Client(url)


def test_an_api_key_cannot_add_a_header():
    with pytest.raises(UserError, match="printable"):
        Client("http://127.0.0.1:1", api_key="a\r\nX: y")
