import openai
import pytest

from tests.router.front.agents import sdks
from tests.router.front.fake import BROKE, named_events_of

PATH = "/v1/responses"
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+]a"}}
FILES = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", "name": "ls"}]}


@pytest.fixture
def client(front):
    return sdks(front.url)[0]


def test_the_sdks_stream_helper_builds_the_whole_response(front, client):
    front.say("<think>a b</think>c d")
    front.backend.cached_tokens = 4
    ask = {"model": "tiny", "input": "Hello", "instructions": "Be brief."}
    whole = client.responses.create(**ask, metadata={"a": "b"})
    with client.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    assert (streamed.output_text, streamed.usage) == (whole.output_text, whole.usage)
    assert (whole.output_text, whole.instructions, whole.metadata) == ("c d", "Be brief.", {"a": "b"})
    assert whole.usage.input_tokens == client.responses.input_tokens.count(**ask).input_tokens
    assert whole.usage.input_tokens_details.cached_tokens == 4
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens


def test_a_response_that_runs_out_of_tokens_is_incomplete(front):
    last = named_events_of(front.http.post(PATH, json={"input": "Hi", "max_output_tokens": 2, "stream": True}))[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("script", [[BROKE], [40, BROKE]])
def test_a_failure_ends_a_stream_with_an_error_and_a_failed_response(front, client, script):
    front.backend.script = script
    first, *_, error, failed = client.responses.create(model="tiny", input="Hi", stream=True)
    assert (first.type, error.type, failed.type) == ("response.created", "error", "response.failed")
    assert error.message == failed.response.error.message == "It broke."


@pytest.mark.parametrize("stream", [False, True])
def test_a_coding_agents_custom_and_namespaced_tools_are_called_and_taken_back(front, client, stream):
    calls = '<tool_call>{"name": "patch", "arguments": {"input": "+a\\n"}}<tool_call>{"name": "files.ls"}'
    front.say(calls)
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Code."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
    ]
    ask = {"model": "tiny", "tools": [PATCH, FILES], "store": False, "include": ["reasoning.encrypted_content"]}
    ask |= {"prompt_cache_key": "a", "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    response = client.responses.create(**ask, input=history, stream=stream)
    patch, ls = (list(response)[-1].response if stream else response).output
    assert (patch.type, patch.input, ls.namespace, ls.name) == ("custom_tool_call", "+a\n", "files", "ls")
    history += [patch, ls, {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."}]
    client.responses.create(**ask, input=history)
    assert all(text in front.prompt for text in ("[+]a", '{"input": "+a\\n"}', '"files.ls", "arguments": {}', "Done."))


def test_tool_choice_names_one_tool_or_allows_some(front, client):
    ask = {"model": "tiny", "input": "Hi", "tools": [PATCH, FILES]}
    front.say('{"input": "+a"}')
    assert client.responses.create(**ask, tool_choice={"type": "custom", "name": "patch"}).output[0].input == "+a"
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    client.responses.create(**ask, tool_choice=allowed)
    assert "patch" in front.prompt and "files" not in front.prompt


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"previous_response_id": "resp-1"}, "stores no responses"),
        ({"conversation": "conv_1"}, "stores no responses"),
        ({"prompt": {"id": "pmpt_1"}}, "stores no responses"),
        ({"background": True}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"id": "msg_1"}]}, "stores no responses"),
        ({"input": []}, "empty"),
        ({"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        ({"input": [{"type": "function_call"}]}, "name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "'web_search'"),
        ({"tools": [{"type": "web_search"}, PATCH], "tool_choice": {"type": "web_search"}}, "'web_search'"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_what_cannot_be_served_gets_a_400_that_says_why(front, fields, word):
    response = front.http.post(PATH, json={"input": "Hi", **fields})
    assert response.status_code == 400 and word in response.json()["error"]["message"]


def test_no_response_can_be_fetched_again(client):
    for action in (client.responses.retrieve, client.responses.delete, client.responses.cancel):
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            action("resp-1")
