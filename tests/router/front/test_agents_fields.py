"""Walks the SDKs' types of /v1/messages and /v1/responses, so that a field or an item that they gain is noticed."""

import collections.abc
import functools
import re
import types
import typing

import msgspec
import pydantic
import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import BetaContentBlockParam
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.responses import ResponseInputItemParam, ToolParam, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from tests.router.front.families import FAMILIES, use_template

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "Hello"}
WORD = "ls"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ANY_OBJECT = SCHEMA | {"name": WORD}  # serves as a schema, and as the name of a tool
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]}
REASONING = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
ASKS = {
    MESSAGES: {
        "messages": [HELLO, THOUGHT] * 3 + [HELLO],
        "tools": [{"name": name, "input_schema": SCHEMA} for name in (WORD, "cat")],
    },
    RESPONSES: {
        "input": [HELLO, REASONING, HELLO],
        "tools": [{"type": "function", "name": name, "parameters": SCHEMA} for name in (WORD, "cat")],
    },
}
WALKED_APART = ("messages", "input", "stream")
CLIENTS_OWN_TOOLS = ("function", "custom", "namespace")

# Fields that are served without effect, by the reason why that is right. A name stands for all that is inside it.
WITHOUT_EFFECT = {
    "Every prompt uses the prefix cache": "cache_control prompt_cache_key prompt_cache_retention prompt_cache_options",
    "About accounts, billing or where a request runs": (
        "metadata user safety_identifier service_tier speed inference_geo billing_policy fallback_credit_token "
        "access_programs user_profile_id workspace_id diagnostics betas server_timeout_minutes"
    ),
    "Nothing is stored or run in the background": "store storage_routing background_options",
    "No request is declined, and no signature is checked": "fallbacks thinking.block_binding",
    "For images and hosted tools, which are left out": "image max_tool_calls",
    "All tools are shown, and called directly": "tools.defer_loading tools.tools.defer_loading async",
    "About the form of a stream": "stream_options tools.eager_input_streaming",
    "The thinking is returned whole": "reasoning.summary reasoning.generate_summary",
    "Labels of a schema, which is always enforced": "text.format.name text.format.description text.format.strict",
    "A system prompt's sources": "system.citations",
}
NEED_A_LONG_HISTORY = "context_management truncation"  # test_histories.py and test_reply.py have one


@functools.cache
def fields_of(kind):
    hints = get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if "Required[" in str(hint)[:30]}
    return get_type_hints(kind), required


def alternatives(kind):
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [each for part in typing.get_args(kind) for each in alternatives(part)]
    return [] if kind is type(None) else [kind]


def is_list(kind):
    return typing.get_origin(kind) in (list, collections.abc.Iterable, collections.abc.Sequence)


def values(kind, whole=False):
    """A value for each alternative of a type. An object has its required fields, or all of them."""
    for each in alternatives(kind):
        if is_typeddict(each):
            hints, required = fields_of(each)
            yield {name: next(values(hints[name], whole)) for name in hints if whole or name in required | {"type"}}
        elif is_list(each):
            yield from ([value] for value in values(typing.get_args(each)[0], whole))
        elif typing.get_origin(each) is typing.Literal:
            yield from typing.get_args(each)
        elif each is bool:
            yield from (True, False)
        elif each in (str, int, float):
            yield {str: WORD, int: 2, float: 0.5}[each]
        elif typing.get_origin(each) is dict and typing.get_args(each)[1] is str:
            yield {WORD: WORD}
        elif each is object or typing.get_origin(each) is dict:
            yield ANY_OBJECT
        elif typing.get_origin(each) is typing.Annotated:
            yield from values(typing.get_args(each)[0], whole)
        else:
            assert issubclass(each, pydantic.BaseModel), each  # a reply's own form of a type that is walked anyway


def changes(kind, path=()):
    """For each field inside a type: its path, a value of the type without that field, and one with it."""
    for each in alternatives(kind):
        if is_list(each):
            for inner, without, changed in changes(typing.get_args(each)[0], path):
                yield inner, [without], [changed]
        elif is_typeddict(each):
            base = next(values(each))
            if path == ("tools",) and base["type"] not in CLIENTS_OWN_TOOLS:
                continue
            for name, hint in fields_of(each)[0].items():
                without = {key: value for key, value in base.items() if key != name}
                yield from (((*path, name), without, base | {name: value}) for value in values(hint))
                for inner, before, after in changes(hint, (*path, name)):
                    yield inner, base | {name: before}, base | {name: after}


def is_listed(path, names):
    return any(f".{name}." in f".{'.'.join(path)}." for name in names.split())


@pytest.fixture
def front(marked_front):
    use_template(marked_front, "{{ reasoning_effort }} {{ enable_thinking }}" + FAMILIES["qwen3"].template)
    marked_front.say("<think>Hm.</think>" + FAMILIES["qwen3"].write([(WORD, {})] * 2))
    return marked_front


def outcome(front, route, fields):
    """The message of a refusal, or all that decides the answer, and the answer."""
    response = front.http.post(route, json=ASKS[route] | fields)
    if response.status_code != 200:
        assert response.status_code in (400, 404), (fields, response.text)
        return response.json()["error"]["message"]
    prompt = front.backend.prompts[-1]
    answer = response.json().get("output") or response.json().get("content")
    sampling = msgspec.structs.replace(prompt.sampling, seed=0)
    return prompt.tokens, sampling, prompt.cache_salt, prompt.priority, re.sub("_[0-9a-f]{24}", "", str(answer))


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        (MESSAGES, messages.MessageCreateParamsBase),
        (MESSAGES, beta_messages.MessageCreateParamsBase),
        (RESPONSES, response_create_params.ResponseCreateParamsBase),
    ],
    ids=["messages", "beta messages", "responses"],
)
def test_each_field_is_honoured_or_refused_by_name_or_cannot_change_the_answer(front, route, kind):
    excused = " ".join([*WITHOUT_EFFECT.values(), NEED_A_LONG_HISTORY])
    walked, noticed = set(), set()
    for name, hint in fields_of(kind)[0].items():
        if name in WALKED_APART:
            continue
        cases = [((name,), None, value) for value in values(hint)] + list(changes(hint, (name,)))
        for path, without, changed in cases:
            if path in noticed or path[-1] == "type" or is_listed(path, excused):
                continue
            walked.add(path)
            after = outcome(front, route, {name: changed})
            if isinstance(after, str):
                if any(part in after for part in path):
                    noticed.add(path)
            elif after != outcome(front, route, {name: without}):
                noticed.add(path)
    noticed |= {path[:length] for path in noticed for length in range(len(path))}
    assert len(walked) > 20
    ignored = walked - noticed
    assert not ignored


@pytest.mark.parametrize(
    ("route", "kind"),
    [(MESSAGES, beta_messages.MessageCreateParamsBase), (RESPONSES, response_create_params.ResponseCreateParamsBase)],
)
def test_a_field_without_effect_is_served(front, route, kind):
    plain = outcome(front, route, {})
    for name, hint in fields_of(kind)[0].items():
        if is_listed((name,), " ".join(WITHOUT_EFFECT.values())):
            assert outcome(front, route, {name: next(values(hint))}) == plain, name


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (RESPONSES, {"previous_input_messages": [HELLO]}),
        (RESPONSES, {"previous_response": {"id": "a"}}),
        (RESPONSES, {"enable_response_messages": True}),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}),
        (RESPONSES, {"personality": "friendly"}),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}),
        *((route, {"max_completion_tokens": 2}) for route in ASKS),
        *((route, {"continue_final_message": True}) for route in ASKS),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
)
def test_other_fields_that_would_change_the_answer_are_refused_by_name(front, route, fields):
    (name,) = fields
    refusal = outcome(front, route, fields)
    assert isinstance(refusal, str) and name in refusal


@pytest.mark.parametrize("route", ASKS)
def test_the_sampling_fields_of_vllm_and_sglang_are_honoured(front, route):
    short = {"max_tokens": len(front.backend.script)}  # so that the answer ends without its EOS too
    plain = outcome(front, route, short)
    fields = {"top_k": 2, "min_p": 0.1, "repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1}
    fields |= {"logit_bias": {"5": 1}, "stop": WORD, "ignore_eos": True, "priority": 1, "cache_salt": "a"}
    fields |= {"chat_template_kwargs": {"enable_thinking": False}}
    for name, value in fields.items():
        after = outcome(front, route, short | {name: value})
        assert not isinstance(after, str) and after != plain, name


def test_an_unfinished_last_answer_is_continued_as_in_vllm(front):
    for status, ending in (("completed", "Well<assistant>"), ("in_progress", "Well"), ("incomplete", "Well")):
        front.post(RESPONSES, input=[HELLO, {"role": "assistant", "content": "Well", "status": status}])
        assert front.prompt.endswith(ending)


@pytest.mark.parametrize("whole", [False, True])
def test_every_block_is_served_in_a_history(front, whole):
    for block in values(BetaContentBlockParam, whole):
        result = {"type": "tool_result", "tool_use_id": WORD, "content": [block]}
        history = [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result, block]}]
        front.post(MESSAGES, messages=[HELLO, *history])


@pytest.mark.parametrize("whole", [False, True])
def test_every_item_is_served_in_a_history_but_those_that_ask_for_what_baton_lacks(front, whole):
    refused = set()
    for item in values(ResponseInputItemParam, whole):
        if isinstance(outcome(front, RESPONSES, {"input": [HELLO, item, HELLO]}), str):
            refused.add(item["type"])
    assert refused == {"item_reference", "compaction_trigger", *["configuration_update"] * whole}


@pytest.mark.parametrize("whole", [False, True])
def test_every_tool_is_served_or_left_out(front, whole):
    for tool in values(ToolParam, whole):
        front.post(RESPONSES, input="Hello", tools=[tool])
    for tools in values(fields_of(beta_messages.MessageCreateParamsBase)[0]["tools"], whole):
        front.post(MESSAGES, messages=[HELLO], tools=[*tools, *ASKS[MESSAGES]["tools"]])
