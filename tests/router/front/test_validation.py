import json
import select
import socket
from pathlib import Path

import openai
import pytest

from baton.router.intake import limits
from tests.support.bad_requests import wrongly_answered

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
PAST_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 60})}}


def test_every_bad_request_gets_a_400_that_names_its_fault_and_reaches_no_pipeline(front):
    assert wrongly_answered(front.http.post) == []
    assert not front.backend.prompts


def test_a_wrong_model_is_a_404_that_names_the_right_one(front):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        front.openai.chat.completions.create(model="other", messages=[{"role": "user", "content": "Hi"}])
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("context", "pool", "limit"), [(64, 999, "maximum context length is 64"), (999, 64, "pool holds 64")]
)
def test_a_request_fits_exactly_or_is_refused_with_both_numbers(front, context, pool, limit):
    front.backend.context_length, front.backend.pool_tokens = context, pool
    front.post(PATH, prompt=[5] * 60, max_tokens=4)
    for length, max_tokens in ((60, 5), (64, None), (100, 0)):
        error = front.http.post(PATH, json={"prompt": [5] * length, "max_tokens": max_tokens}).json()["error"]
        assert f"has {length} tokens" in error["message"] and limit in error["message"]
        assert "maximum context length is" in error["message"] and error["code"] == "context_length_exceeded"


def test_a_large_body_is_a_413_with_or_without_a_length(front):
    piece = b" " * (limits.BODY_BYTES // 16 + 1)
    for path, content in ((PATH, piece * 16), (PATH, iter([piece] * 16)), ("/tokenize", iter([piece] * 16))):
        response = front.http.post(path, content=content)
        assert response.status_code == 413 and str(limits.BODY_BYTES) in response.json()["error"]["message"]


def test_too_many_values_or_characters_are_refused(front):
    values = front.http.post(PATH, content=b'{"prompt": [%b1]}' % (b"1," * (limits.JSON_VALUES_WITH_TOKEN_IDS + 1)))
    characters = front.http.post("/tokenize", json={"prompt": "a" * (limits.TEXT_CHARACTERS + 1)})
    assert "values" in values.json()["error"]["message"] and "characters" in characters.json()["error"]["message"]


@pytest.mark.parametrize(
    ("limit", "path", "body"),
    [
        ("JSON_STRINGS", PATH, {"prompt": ["a"] * 101}),
        ("JSON_NUMBER_CHARACTERS", PATH, {"prompt": "Hi", "metadata": [1.5] * 34, "user": "a" * 2**19}),
        ("TEXT_CHARACTERS", CHAT, {"messages": [{"role": "user", "content": "a"}] * 10}),
        ("TEXT_TOKENS", "/tokenize", {"prompt": "1" * 2**20}),
        ("BATCH_TOKENS", PATH, {"prompt": [[5] * 51] * 2}),
        ("DECODED_BYTES", PATH, {"prompt": [[1] * 5] * 2, "echo": True}),
        ("DECODED_BYTES", "/detokenize", {"tokens": [1] * 10}),
        ("PROMPT_LOGPROBS", PATH, {"prompt": [5] * 13, "echo": True, "logprobs": 1, "n": 4}),
        ("JSON_CONTAINERS", CHAT, {"messages": [{"role": "assistant", "tool_calls": [PAST_CALL] * 2}]}),
        ("MESSAGES", "/v1/messages", {"messages": [{"role": "user", "content": [{"type": "tool_result"}] * 101}]}),
        ("GRAMMAR_BYTES", "/generate", {"text": ["a"] * 2, "sampling_params": [{"regex": x * 50} for x in "ab"]}),
    ],
)
def test_a_limit_counts_over_the_whole_request(front, monkeypatch, limit, path, body):
    monkeypatch.setattr(limits, limit, 100)
    response = front.http.post(path, json=body)
    assert response.status_code == 400 and " 100 " in response.json()["error"]["message"]


def test_the_operators_routes_take_only_small_bodies(front):
    assert front.http.post("/admin/scale", content=b" " * (limits.ADMIN_BODY_BYTES + 1)).status_code == 413


def test_brackets_and_quotes_inside_strings_are_not_nesting(front):
    text = '\\"' + "[{" * limits.NESTING + "\\"
    assert front.http.post(PATH, content=json.dumps({"user": text, "prompt": text, "stop": text})).is_success


def test_a_body_may_begin_with_a_byte_order_mark(front):
    assert front.http.post(PATH, content='{"prompt": "Hi"}'.encode("utf-8-sig")).is_success


def test_a_schema_that_refers_to_a_url_is_refused_and_nothing_is_fetched(front):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        assert front.http.post(PATH, json={"prompt": "Hi", "guided_json": schema}).status_code == 400
        assert select.select([listener], [], [], 0)[0] == []


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[3] / "docs/reference/limits.md").read_text()
    tables = manual.partition("## Grammars")[0].splitlines()
    stated = [line.split("|")[2].split()[0] for line in tables if line.startswith("| ") and "At most" not in line]
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.isupper()]
