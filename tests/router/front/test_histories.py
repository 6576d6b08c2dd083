"""What agents send again with each request is served, and the model reads it rightly."""

import itertools
import json
import re

import pytest

from tests.router.front.agents import AGENTS, sdks
from tests.router.front.families import FAMILIES, use_template

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "Hello"}
BILLING = "x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch=1f2e3;"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
LS = {"name": "ls", "input_schema": {"type": "object"}}


@pytest.fixture
def front(marked_front):
    use_template(marked_front, FAMILIES["qwen3"].template)
    return marked_front


def use(call_id, name="ls"):
    return {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": name, "input": {"n": 1}}]}


def result(call_id, content, **fields):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}]}


def three_calls(front, kind, family):
    use_template(front, family.template)
    agent = kind(front.url, [{"name": name, "parameters": {"type": "object"}} for name in "fgh"])
    agent.say("Hello")
    front.say(family.write([(name, {}) for name in "fgh"]))
    agent.ask()
    return agent, list(agent.history), dict(zip("FGH", agent.call_ids, strict=True))


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("family", ["qwen3", "llama3", "mistral", "gemma"])
def test_results_are_matched_by_id_whatever_their_order(front, kind, family):
    agent, history, ids = three_calls(front, kind, FAMILIES[family])
    prompts = set()
    for order in itertools.permutations("FGH"):
        agent.history, agent.call_ids = list(history), [ids[name] for name in order]
        agent.answer_calls([f"result-{name}" for name in order])
        agent.ask()
        prompts.add(front.prompt)
    (prompt,) = prompts
    assert re.findall("result-(.)", prompt) == list("FGH")


@pytest.mark.parametrize("kind", AGENTS)
def test_a_missing_a_delayed_and_a_late_result_are_not_read_as_another_calls(front, kind):
    agent, _, ids = three_calls(front, kind, FAMILIES["qwen3"])
    front.say("Waiting.")
    for name in "HG":
        agent.call_ids = [ids[name]]
        agent.answer_calls([f"result-{name}"])
        agent.say("Hurry.")
    agent.ask()
    assert re.findall("no result|result-.|Hurry", front.prompt) == ["no result", "result-G", "result-H", *["Hurry"] * 2]
    agent.call_ids = [ids["F"]]
    agent.answer_calls(["result-F"])
    agent.ask()
    assert front.prompt.endswith("of the call of f:]\nresult-F<assistant>")


@pytest.mark.parametrize("ids", [(None, None), ("same", "same"), ("a", "b")])
def test_results_whose_ids_tell_nothing_keep_their_order(front, ids):
    calls = [{"id": each, "function": {"name": "f"}} for each in ids]
    named = "same" if "same" in ids else None
    results = [{"role": "tool", "tool_call_id": named, "content": text} for text in ("one", "two")]
    front.post(CHAT, messages=[HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert front.prompt.endswith("<tool>one<tool>two<assistant>")


@pytest.mark.parametrize("fields", [{"is_error": True}, {"status": "failed"}])
def test_the_model_can_tell_that_a_call_failed(front, fields):
    front.post(MESSAGES, messages=[HELLO, use("a"), result("a", "No.", is_error=False)])
    assert "<tool>No.<" in front.prompt
    front.post(MESSAGES, messages=[HELLO, use("a"), result("a", "No.", **fields)])
    assert "<tool>[The call failed.]\nNo.<" in front.prompt


TEXTS = [{"type": "text", "text": "The tide."}]
BLOCKS = [
    (IMAGE, "The image was left out"),
    ({"type": "document", "source": IMAGE["source"], "title": "Tides"}, "Tides\n[The document was left out"),
    ({"type": "document", "source": {"type": "text", "data": "The tide."}}, "The tide."),
    ({"type": "document", "source": {"type": "content", "content": [*TEXTS, IMAGE]}}, "The tide.\n[The image"),
    ({"type": "search_result", "source": "a.txt", "title": "Tides", "content": TEXTS}, "Tides\na.txt\nThe tide."),
    ({"type": "tool_reference", "tool_name": "ls"}, "The tool ls"),
    ({"type": "not_yet_invented"}, "left out"),
]


@pytest.mark.parametrize(("block", "read"), BLOCKS)
def test_a_block_is_read_or_left_out_with_a_note(front, block, read):
    for rest in ([result("a", [block])], [{"role": "user", "content": [block]}, HELLO]):
        front.post(MESSAGES, messages=[HELLO, use("a"), *rest])
        assert read in front.prompt and "AAAA" not in front.prompt


def test_what_another_server_ran_stays_in_a_history_and_its_tool_is_left_out(front):
    found = [{"type": "web_search_result", "title": "Tides", "url": "a.html", "encrypted_content": "AAAA"}]
    error = {"type": "web_fetch_tool_result_error", "error_code": "unavailable"}
    content = [
        {"type": "server_tool_use", "id": "a", "name": "find", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": found},
        {"type": "server_tool_use", "id": "b", "name": "get", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "b", "content": error},
        *TEXTS,
    ]
    ask = {"messages": [HELLO, {"role": "assistant", "content": content}, HELLO]}
    ask["tools"] = [LS, {"type": "web_search_20250305", "name": "web_search"}]
    front.post(MESSAGES, **ask)
    assert re.search('"ls".*"tide".*<tool>Tides\na.html.*<tool>.The call failed.*The tide', front.prompt, re.DOTALL)
    assert "web_search" not in front.prompt
    refusal = front.http.post(MESSAGES, json=ask | {"tool_choice": {"type": "tool", "name": "web_search"}})
    assert refusal.status_code == 400 and "web_search" in refusal.text


def test_a_compaction_block_replaces_what_came_before_it(front):
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}, *TEXTS]}
    front.post(MESSAGES, system="Code.", messages=[HELLO, compacted, {"role": "user", "content": "Go."}])
    assert re.findall(r"Code|Hello|We met|tide|Go", front.prompt) == ["Code", "We met", "tide", "Go"]


def test_system_messages_change_the_tools_and_may_expire(front):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ls"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LS | {"name": "cat"}}},
    ]
    reminders = [{"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Old.", "New.")]
    messages = [HELLO, {"role": "system", "content": changes}, reminders[0], HELLO, reminders[1]]
    front.post(MESSAGES, messages=messages, tools=[LS])
    assert re.findall(r'"ls"|"cat"|Old|New', front.prompt) == ['"cat"', "New"]


def test_context_management_clears_old_results_and_thinking(front):
    def read(**edit):
        history = []
        for name in "abc":
            call = use(name, name)
            call["content"].insert(0, {"type": "thinking", "thinking": f"thought-{name}"})
            history += [HELLO, call, result(name, f"result-{name} " * 20)]
        front.post(MESSAGES, messages=history, context_management={"edits": [edit]})
        return ["".join(sorted(set(re.findall(f"{word}-(.)", front.prompt)))) for word in ("thought", "result")]

    assert read(type="clear_thinking_20251015") == ["c", "abc"]
    assert read(type="clear_thinking_20251015", keep={"type": "thinking_turns", "value": 2}) == ["bc", "abc"]
    assert read(type="clear_thinking_20251015", keep="all") == ["abc", "abc"]
    edit = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}
    assert read(**edit) == read(**edit, trigger={"type": "tool_uses", "value": 3}) == ["abc", "abc"]
    edit["trigger"] = {"type": "input_tokens", "value": 100}
    assert read(**edit) == ["abc", "c"] and front.prompt.count('{"n": 1}') == 3
    assert read(**edit, exclude_tools=["a"], clear_tool_inputs=True) == ["abc", "ac"]
    assert front.prompt.count('{"n": 1}') == 2
    assert read(**edit, clear_at_least={"type": "input_tokens", "value": 5000}) == ["abc", "abc"]


def test_omitted_thinking_is_not_shown_and_still_comes_back(front):
    front.say("<think>Hm é.</think>Yes.")
    ask = {"model": "tiny", "max_tokens": 100, "thinking": {"type": "adaptive", "display": "omitted"}}
    client = sdks(front.url)[1]
    whole = client.messages.create(**ask, messages=[HELLO])
    with client.messages.stream(**ask, messages=[HELLO]) as stream:
        assert stream.get_final_message().content[0].model_dump() == whole.content[0].model_dump()
    assert (whole.content[0].thinking, whole.content[1].text) == ("", "Yes.")
    client.messages.create(**ask, messages=[HELLO, {"role": "assistant", "content": whole.content}, HELLO])
    assert "<think>Hm é.</think>" in front.prompt


def call(kind, **fields):
    return {"type": kind, "call_id": "a", **fields}


SCREENSHOT = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
EXIT = {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}
ITEMS = [
    ([call("function_call", name="see"), call("function_call_output", output=SCREENSHOT)], "<tool>.The image was left"),
    ([{"role": "user", "content": [{"type": "input_file", "file_data": "AAAA"}]}], "The file was left out"),
    ([{"type": "web_search_call", "action": {"query": "tide"}}], '"web_search".*"tide".*<tool>.The result was left'),
    ([{"type": "image_generation_call", "id": "a", "result": "AAAA"}], "image_generation.*left out"),
    ([{"type": "mcp_call", "id": "a", "name": "ls", "arguments": "{}", "output": "a.txt"}], '"ls".*<tool>a.txt'),
    (
        [call("local_shell_call", action={"command": ["ls"]}), call("function_call_output", output="a.txt")],
        '"local_shell".*"ls".*<tool>a.txt',
    ),
    ([call("shell_call", action={"commands": ["ls"]}), call("shell_call_output", output=[EXIT])], 'a.txt.*_code": 3'),
    ([call("apply_patch_call", operation={}), call("apply_patch_call_output", status="failed")], "The call failed"),
    ([call("computer_call"), call("computer_call_output", output={"type": "computer_screenshot"})], "screenshot was"),
    ([{"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"}], "Hello<user>Hello"),
    ([{"type": "compaction", "encrypted_content": "AAAA"}], "The compaction was left out"),
    ([{"type": "agent_message", "author": "b", "content": [{"type": "input_text", "text": "Done."}]}], "b:.\nDone."),
    (
        [{"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "ls"}]}],
        '"ls".*Hello.*Hello',
    ),
    ([{"type": "not_yet_invented"}], "left out"),
]


@pytest.mark.parametrize(("items", "read"), ITEMS, ids=[items[0].get("type", "file") for items, _ in ITEMS])
def test_an_item_is_read_or_left_out_with_a_note(front, items, read):
    front.post(RESPONSES, input=[HELLO, *items, HELLO])
    assert re.search(read, front.prompt, re.DOTALL) and "AAAA" not in front.prompt


def test_hosted_tools_are_left_out(front):
    ls = {"type": "function", "name": "ls"}
    hosted = [{"type": kind} for kind in ("web_search", "image_generation", "file_search", "mcp", "tool_search")]
    hosted.append({"type": "shell", "environment": {"type": "container_auto"}})
    for own in ([], [ls]):
        front.post(RESPONSES, input="Hello", tools=own)
        expected = front.prompt
        assert front.post(RESPONSES, input="Hello", tools=hosted + own)["tools"] == own
        assert front.prompt == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "field", "arguments"),
    [
        ({"type": "local_shell"}, "action", {"command": ["ls"]}),
        ({"type": "shell"}, "action", {"commands": ["ls"]}),
        ({"type": "apply_patch"}, "operation", {"type": "create_file", "path": "a", "diff": "+b"}),
        ({"type": "tool_search", "execution": "client"}, "arguments", {"query": "files"}),
    ],
)
def test_a_built_in_tool_that_the_client_runs_is_called_with_its_own_item(front, stream, tool, field, arguments):
    front.say(FAMILIES["qwen3"].write([(tool["type"], arguments)]))
    response = sdks(front.url)[0].responses.create(model="tiny", input="Hello", tools=[tool], stream=stream)
    (item,) = (list(response)[-1].response if stream else response).model_dump(exclude_none=True)["output"]
    assert item["type"] == f"{tool['type']}_call" and arguments.items() <= item[field].items()
    front.post(RESPONSES, input=[HELLO, item])
    assert json.dumps(arguments)[1:-1].split(", ")[0] in front.prompt


def test_a_tool_that_a_search_found_can_be_called(front):
    files = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "ls", "defer_loading": True}]}
    front.say(FAMILIES["qwen3"].write([("files.ls", {})]))
    history = [HELLO, call("tool_search_call", arguments={}), call("tool_search_output", tools=[files])]
    (item,) = front.post(RESPONSES, input=history)["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "files", "ls")


@pytest.mark.parametrize(("path", "field"), [(MESSAGES, "messages"), (RESPONSES, "input")])
def test_half_of_a_surrogate_pair_is_read_as_a_replacement_character(front, path, field):
    body = json.dumps({field: [{"role": "user", "content": "\ude00 😀 \\ud83d \ud83d"}]})
    assert front.http.post(path, content=body).status_code == 200
    assert front.prompt == "<user>\ufffd 😀 \\ud83d \ufffd<assistant>"


def test_a_chat_goes_on_after_a_tools_output_was_cut_inside_a_surrogate_pair(front):
    calls = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "cat"}}]}
    messages = [HELLO, calls, {"role": "tool", "tool_call_id": "a", "content": "cut \ud83d"}]
    assert front.http.post(CHAT, content=json.dumps({"messages": messages})).status_code == 200
    assert "cut \ufffd" in front.prompt


def test_a_chat_leaves_out_the_images_of_tools_and_of_earlier_messages(front):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    shown = {"role": "user", "content": image}
    calls = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "see"}}]}
    answer = {"role": "tool", "tool_call_id": "a"}
    for messages in ([shown, HELLO], [HELLO, calls, answer | {"content": image}], [HELLO, calls, answer, shown]):
        front.post(CHAT, messages=messages)
        assert "The image was left out" in front.prompt and "AAAA" not in front.prompt


@pytest.mark.parametrize(
    ("route", "field", "image"),
    [
        (CHAT, "messages", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (MESSAGES, "messages", IMAGE),
        (RESPONSES, "input", SCREENSHOT[0]),
    ],
)
def test_an_image_that_the_user_has_just_sent_is_refused_on_every_api(front, route, field, image):
    shown = {"role": "user", "content": [*TEXTS, image]}
    reply, reminder = {"role": "assistant", "content": "Yes."}, {"role": "system", "content": "Be brief."}
    for history in ([shown], [HELLO, reply, shown], [shown, reminder]):
        refusal = front.http.post(route, json={field: history, "max_tokens": 8})
        assert refusal.status_code == 400
        assert f"{image['type']!r}; Baton takes only text" in refusal.json()["error"]["message"]
    front.post(route, **{field: [shown, reply, HELLO]})
    assert "The image was left out" in front.prompt


def test_an_image_that_follows_a_tools_result_is_the_tools(front):
    front.post(MESSAGES, messages=[HELLO, use("a"), result("a", "Here."), {"role": "user", "content": [IMAGE]}])
    assert "The image was left out" in front.prompt
    seen = [call("function_call", name="see"), call("function_call_output", output="Here.")]
    front.post(RESPONSES, input=[HELLO, *seen, {"role": "user", "content": SCREENSHOT}])
    assert "The image was left out" in front.prompt


def test_a_chat_reads_the_other_forms_of_a_past_reply(front):
    replies = [
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]},
        {"refusal": "Never."},
        {"function_call": {"name": "ls", "arguments": "{}"}},
    ]
    front.post(CHAT, messages=[turn for reply in replies for turn in (HELLO, {"role": "assistant", **reply})])
    assert re.search(r'<think>Hm.</think><assistant>Yes.<.*Never.*"ls"', front.prompt)


@pytest.mark.parametrize("joint", [None, "", " ", "\n", "\n\n"])
def test_the_billing_line_is_dropped_however_a_proxy_passes_it_on(front, joint):
    def system(kind):
        if joint is None:
            return [{"type": kind, "text": text} for text in (BILLING, "Code.")]
        return f"{BILLING}{joint}Code."

    quoted = {"role": "user", "content": BILLING}
    for path, body in (
        (MESSAGES, {"system": system("text"), "messages": [quoted]}),
        (CHAT, {"messages": [{"role": "system", "content": system("text")}, quoted]}),
        (CHAT, {"messages": [*({"role": "system", "content": text} for text in (BILLING, "Code.")), quoted]}),
        (RESPONSES, {"input": [{"role": "developer", "content": system("input_text")}, quoted]}),
        (RESPONSES, {"instructions": f"{BILLING}{joint or ''}Code.", "input": [quoted]}),
    ):
        front.post(path, **body)
        assert front.prompt == f"<system>Code.<user>{BILLING}<assistant>"
