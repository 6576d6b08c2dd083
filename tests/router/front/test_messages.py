import json

import anthropic
import pytest

from baton.router.backend import OverloadedError, UnavailableError
from baton.router.intake.keys import Keys
from tests.router.front.agents import sdks
from tests.router.front.fake import BROKE, named_events_of

PATH = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "tiny", "max_tokens": 100, "messages": HELLO}


@pytest.fixture
def client(front):
    return sdks(front.url)[1]


def test_a_stream_names_its_events_and_usage_counts_cached_tokens_apart(front, client):
    front.say("<think>a</think>b")
    front.backend.cached_tokens = 4
    events = named_events_of(front.http.post(PATH, json=ASK | {"stream": True}))
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block[:2], *block[1:], *block, "message_delta", "message_stop"]
    assert [event["type"] for event in events] == expected
    whole = client.messages.create(**ASK)
    prompt_tokens = len(front.backend.prompts[-1].tokens)
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (prompt_tokens - 4, 4)
    assert events[-2]["usage"] == whole.usage.model_dump(exclude_none=True)
    assert client.messages.count_tokens(model="tiny", messages=HELLO).input_tokens == prompt_tokens


def test_a_thinking_budget_beyond_the_context_is_served_by_a_model_that_does_not_think(front):
    front.post(PATH, messages=HELLO, max_tokens=32_000, thinking={"type": "enabled", "budget_tokens": 31_999})
    (prompt,) = front.backend.prompts
    assert len(prompt.tokens) + prompt.sampling.max_tokens == front.backend.context_length


def test_a_stop_sequence_is_named(front, client):
    front.say("one two")
    message = client.messages.create(**ASK, stop_sequences=["tw"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "tw")


def test_a_final_assistant_message_is_continued(front):
    front.post(PATH, messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    assert front.prompt.endswith("<|im_start|>assistant\nWell")


def test_a_coding_agents_request_is_served(front):
    cached = {"cache_control": {"type": "ephemeral"}}
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    result = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [{"type": "text", "text": "No."}]}
    front.post(
        f"{PATH}?beta=true",
        max_tokens=32_000,
        system=[{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Code.", **cached}],
        messages=[
            *HELLO,
            {"role": "system", "content": "A reminder."},
            {"role": "assistant", "content": [*thinking, {"type": "tool_use", "id": "t", "name": "ls", "input": {}}]},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on.", "citations": None, **cached}]},
        ],
        tools=[{"name": "ls", "input_schema": {"$schema": "https://json-schema.org/draft/2020-12/schema"}, **cached}],
        thinking={"type": "adaptive"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "someone"},
    )
    (prompt,) = front.backend.prompts
    assert len(prompt.tokens) + prompt.sampling.max_tokens == front.backend.context_length
    assert front.prompt.startswith("<|im_start|>system\nCode.") and "failed.]\nNo.<|im_end|>" in front.prompt


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 2000}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": [{"input_schema": {}}]}, "name"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
        ({"n": 2}, "n must"),
    ],
)
def test_what_cannot_be_served_gets_a_400_in_anthropics_shape(front, fields, word):
    response = front.http.post(PATH, json=ASK | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error") and word in error.message


def test_every_other_failure_has_that_shape_too(front, client, monkeypatch):
    def failure(**fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**ASK | fields)
        return caught.value.status_code, caught.value.body["error"]["type"]

    assert failure(model="other") == (404, "not_found_error")
    front.backend.script = [40, BROKE]
    assert failure() == (500, "api_error")
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(client.messages.create(**ASK, stream=True))
    front.backend.refusal = OverloadedError()
    assert failure(stream=True) == (429, "rate_limit_error")
    front.backend.refusal = UnavailableError()
    assert failure() == (503, "overloaded_error")
    monkeypatch.setattr(front.service, "keys", Keys(("other",)))
    assert failure() == (401, "authentication_error")
    monkeypatch.setattr(front.service, "keys", Keys((client.api_key,)))
    assert failure() == (503, "overloaded_error")


def test_a_whole_reply_counts_against_the_budget(front, monkeypatch):
    monkeypatch.setattr(front.service.replies, "capacity", 2**19)
    front.backend.context_length = front.backend.pool_tokens = 10**5
    front.say(json.dumps({"name": "f"}) * 300)
    response = front.http.post(PATH, json={"messages": HELLO, "tools": [{"name": "f"}]})
    assert response.status_code == 400 and "outgrown" in response.text
