"""Streams that wait, and prompts that do not fit."""

import json
import re
import time

import pytest

from baton.common.messages import Generated
from baton.router.backend import OverloadedError
from baton.router.front import reply
from baton.router.front.reply_body import Stencil
from benchmarks.harness.checkpoints import EOS
from tests.router.front.agents import sdks
from tests.router.front.fake import named_events_of

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": ({"prompt": "Hello"}, ""),
    "/v1/chat/completions": ({"messages": HELLO}, ""),
    "/generate": ({"text": "Hello"}, ""),
    "/v1/messages": ({"messages": HELLO}, "event: ping"),
    "/v1/responses": ({"input": "Hello"}, "event: response.in_progress"),
}


@pytest.fixture
def slow(front, monkeypatch):
    """The backend is silent until the test plays a token."""
    monkeypatch.setattr(reply, "PING_SECONDS", 0.01, raising=False)
    front.backend.script = []

    def play(*tokens):
        prompt = front.backend.prompts[-1]
        listener = front.backend.listeners[prompt.call_id]
        for token in tokens:
            finish = "stop" if token == EOS else None
            front.loop.call_soon_threadsafe(listener, prompt, 0, Generated(0, 1, token, None, finish))
        if EOS in tokens:
            front.loop.call_soon_threadsafe(front.backend.abort, prompt.call_id)

    return play


@pytest.mark.parametrize("path", ROUTES)
def test_a_silent_stream_gets_its_apis_ping_before_the_first_token_and_after_it(front, slow, path):
    body, ping = ROUTES[path]
    with front.http.stream("POST", path, json=body | {"stream": True}, timeout=10) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert ping in lines
        slow(*front.ids("Z"))
        assert any('"Z"' in line for line in lines)
        for _ in range(3):
            assert ping in lines
        slow(EOS)
        last = [line for line in lines if line][-1]
    assert re.search(r"\[DONE\]|message_stop|response\.completed", last)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
def test_a_ping_is_nothing_to_a_benchmark_that_takes_every_line_with_text_for_data(front, slow, path):
    with front.http.stream("POST", path, json=ROUTES[path][0] | {"stream": True}, timeout=10) as response:
        reads = response.iter_bytes()
        waiting = next(reads) + next(reads)
        slow(*front.ids("Z"), EOS)
        *frames, done, _ = (waiting + b"".join(reads)).split(b"\n\n")
    assert waiting.isspace() and done == b"data: [DONE]"
    assert [frame[:7] for frame in frames if frame] == [b"data: {"] * 2


def test_openais_sdk_reads_a_chat_between_pings(front, slow):
    chunks = front.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True, timeout=10)
    time.sleep(5 * reply.PING_SECONDS)
    slow(*front.ids("Z"), EOS)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["Z", ""]


@pytest.mark.parametrize("path", ROUTES)
def test_a_quick_refusal_of_a_stream_keeps_its_status(front, slow, path):
    body = ROUTES[path][0] | {"stream": True}
    front.backend.refusal = OverloadedError()
    assert front.http.post(path, json=body).status_code == 429
    assert front.http.post(path, json=body | {"n": -1, "sampling_params": {"n": -1}}).status_code == 400


def test_openais_sdk_builds_a_response_between_pings(front, slow):
    steps = iter([front.ids("a"), front.ids("b"), [EOS]])
    events = []
    with sdks(front.url)[0].responses.stream(model="tiny", input="Hello", timeout=10) as stream:
        for event in stream:
            events.append(event)
            if len(events) > 3 and event.type == events[-2].type == "response.in_progress":
                slow(*next(steps, ()))
        assert stream.get_final_response().output_text == "ab"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events].count("response.created") == 1
    text = ""
    for event in events:
        if event.type == "response.output_text.delta":
            text += event.delta
        elif event.type == "response.in_progress":
            assert event.response.output_text == text


def test_a_message_starts_once_and_before_its_first_ping(front, slow):
    events = []
    with front.http.stream("POST", "/v1/messages", json={"messages": HELLO, "stream": True}, timeout=10) as response:
        for line in response.iter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line.removeprefix("data: ")))
                if len(events) == 2:
                    front.backend.prompts[-1].cached_tokens = 4
                    slow(40, EOS)
    kinds = [event["type"] for event in events]
    assert kinds[:2] == ["message_start", "ping"] and kinds.count("message_start") == 1
    assert events[-2]["usage"]["cache_read_input_tokens"] == 4


def test_characters_that_span_tokens_arrive_whole_between_plain_ones(front):
    text = "a b é c 😀😀 d%s"
    front.say(text)
    events = front.stream("/v1/chat/completions", messages=HELLO)
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == text


def test_a_writer_that_fails_in_mid_stream_ends_it_with_an_error_and_aborts_the_request(front, monkeypatch):
    front.backend.script = [40] * 100
    monkeypatch.setattr(Stencil, "fill", lambda *_: 1 / 0)
    *_, last = front.stream("/v1/completions", prompt="Hello", max_tokens=200)
    assert "internal error" in last["error"]["message"] and not front.backend.live


LONG = "word " * 2000


@pytest.mark.parametrize("text", [LONG, LONG * 20, LONG * 500], ids=["long", "far longer", "beyond any limit"])
def test_codex_reads_of_a_full_context_in_a_stream(front, text):
    first, *_, last = named_events_of(front.http.post("/v1/responses", json={"input": text, "stream": True}))
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    messages = [{"role": "user", "content": text}]
    for path, body in (("/v1/responses", {"input": text}), ("/v1/chat/completions", {"messages": messages})):
        refusal = front.http.post(path, json=body)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("stream", [False, True])
def test_claude_code_reads_by_how_much_its_prompt_is_too_long(front, stream):
    def numbers(text):
        ask = {"messages": [{"role": "user", "content": text}], "max_tokens": 32_000, "stream": stream}
        refusal = front.http.post("/v1/messages", json=ask)
        assert refusal.status_code == 400
        words = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal.json()["error"]["message"])
        return int(words[1]), int(words[2]), front.post("/v1/messages/count_tokens", **ask)["input_tokens"]

    tokens, most, counted = numbers(LONG)
    assert (tokens, most) == (counted, 2048)
    estimate, most, far_more = numbers(LONG * 20)
    assert (estimate, most) == (pytest.approx(far_more, rel=0.01), 2048)
    front.backend.pool_tokens = 1024
    assert numbers(LONG)[1] == 1024
    front.backend.context_length = front.backend.pool_tokens = counted
    assert numbers(LONG)[:2] == (counted, counted - 1)


def test_truncation_is_refused_by_name_once_it_would_have_to_act(front):
    front.post("/v1/responses", input="Hello", truncation="auto")
    error = front.http.post("/v1/responses", json={"input": LONG, "truncation": "auto"}).json()["error"]
    assert (error["param"], error["code"]) == ("truncation", "context_length_exceeded")
