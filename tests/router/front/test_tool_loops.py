"""Tool calls and thinking in every format, on all three chat APIs."""

import json
import random
import re

import pytest

from baton.router.parsing import formats
from benchmarks.harness.checkpoints import EOS
from benchmarks.harness.parsers import cut
from tests.router.front.agents import AGENTS, Answer
from tests.router.front.fake import allows
from tests.router.front.families import ADDED, FAMILIES, OPENS_THINKING, SPECIAL, use_template

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
KINDS = {"text": "string", "count": "integer", "loud": "boolean", "tags": "array"}
NOTE = {"type": "object", "properties": {name: {"type": kind} for name, kind in KINDS.items()}}
FUNCTIONS = [{"name": "note", "parameters": NOTE}, {"name": "tide", "parameters": {"type": "object"}}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
TEXTS = ["high", "12", "true", ' a "b" \\ }]', "line\n\nline\n", "é€😀", "</function>", "<tool", ""]
TIDE = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'
DRAFT = 'Perhaps <tool_call>{"name": "note", "arguments": {}}</tool_call>\n\nNo.'

every_agent = pytest.mark.parametrize("kind", AGENTS)
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@pytest.fixture
def front(marked_front):
    return marked_front


def random_call(rng):
    values = {"text": rng.choice(TEXTS), "count": rng.randint(-5, 5), "loud": rng.random() < 0.5, "tags": ["a", 1]}
    return rng.choice([("tide", {}), ("note", dict(rng.sample(sorted(values.items()), rng.randint(1, 4))))])


def say_in_random_tokens(front, text, rng):
    """A marker may come as its own token, or spelled out."""
    script = []
    for piece in re.split(f"({'|'.join(map(re.escape, SPECIAL + ADDED))})", text):
        pieces = [piece] if rng.random() < 0.5 else cut(piece, rng)
        script += [token for each in pieces for token in front.ids(each)]
    front.backend.script = [*script, EOS]


@every_family
def test_a_format_is_read_from_its_template(family):
    assert formats.find_call_format(None, family.template, SPECIAL + ADDED) is family.call_format
    assert formats.find_call_format("llama3_json", family.template, ()) is formats.LLAMA3


@every_family
def test_however_a_reply_is_cut_all_apis_agree_streamed_or_not_and_take_it_back(front, family):
    use_template(front, family.template)
    rng = random.Random(family.template)
    agents = [(kind(front.url, FUNCTIONS, "Be brief."), stream) for kind in AGENTS for stream in (False, True)]
    results = []
    for turn in range(4):
        calls = [random_call(rng) for _ in range((2, 0, 1, 3)[turn])]
        expected = Answer(rng.choice(["", DRAFT]), "Let me see <b>." if turn < 2 else "", calls)
        text = family.thinking.format(expected.thinking) * bool(expected.thinking) + expected.text
        text += family.write(calls) if calls else ""
        new_results = [f"result-{turn}-{number}" for number in range(len(calls))]
        prompts = set()
        for agent, stream in agents:
            if turn != 1:  # so it also follows a tool's result
                agent.say(f"Question {turn}")
            say_in_random_tokens(front, text, rng)
            assert agent.ask(stream) == expected
            agent.answer_calls(new_results)
            prompts.add(re.sub(r"\b[0-9a-f]{9}\b", "ID", front.prompt))
        (prompt,) = prompts
        assert all(word in prompt for word in ("Be brief.", "Question 0", '"tide"', *results))
        assert prompt.count("note") + prompt.count("tide") >= len(FUNCTIONS) + len(results)
        results += new_results


@every_family
@every_agent
def test_a_call_that_was_cut_short_and_an_empty_answer_are_taken_back(front, family, kind):
    use_template(front, family.template)
    agent = kind(front.url, FUNCTIONS)
    agent.say("Hello")
    front.say('[{"name": "note", "arguments": {"text": "The tide')
    cut_answer = Answer(calls=[("note", {"text": "The tide"})], cut_short=True)
    assert agent.ask(forced=True, max_tokens=len(front.backend.script) - 1) == cut_answer
    agent.answer_calls(["Too short."])
    front.say("")
    assert agent.ask() == Answer() and "The tide" in front.prompt
    agent.say("Well?")
    agent.ask()
    assert "Well?" in front.prompt


def test_results_follow_their_own_calls_where_a_turn_has_one_call(front):
    use_template(front, FAMILIES["llama3"].template)
    calls = [{"id": name, "function": {"name": name}} for name in ("note", "tide")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("tide", "note")]
    front.post(CHAT, messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall("(?i)note|tide", front.prompt) == ["note", "NOTE", "tide", "TIDE"]


def test_no_system_message_is_lost_to_a_template_that_reads_only_the_first(front):
    template = "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }}{% endfor %}"
    use_template(front, template)
    roles = ("developer", "user", "assistant", "developer", "user")
    front.post(
        "/v1/responses", instructions="0", input=[{"role": role, "content": str(n)} for n, role in enumerate(roles, 1)]
    )
    assert "".join(front.prompt.split()) == "012345"


def test_a_tool_gets_the_fields_that_its_template_needs(front):
    use_template(front, "{% for t in tools %}{{ t.function.parameters.properties }}{% endfor %}")
    front.post(CHAT, messages=HELLO, tools=[{"function": {"name": "f"}}])
    assert front.prompt == "{}"


def test_a_template_may_still_refuse_a_clients_own_plain_messages(front):
    use_template(front, FAMILIES["gemma"].template)
    refusal = front.http.post(CHAT, json={"messages": HELLO * 2})
    assert refusal.status_code == 400 and "in turn" in refusal.text


def test_chat_keeps_thinking_in_content_unless_the_flag_is_given_and_never_takes_a_call_from_it(front):
    front.say(f"<think>{DRAFT}</think>{TIDE}")
    use_template(front, FAMILIES["qwen3"].template)
    message = front.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]
    assert message["content"] == f"<think>{DRAFT}</think>" and "reasoning_content" not in message
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["tide"]
    use_template(front, FAMILIES["qwen3"].template, reasoning_parser="qwen3")
    message = front.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"], message["reasoning"]) == (None, DRAFT, DRAFT)


@every_agent
@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (OPENS_THINKING, "Hm.\n</think>\n\nYes.", Answer("Hm.", "Yes.")),
        (OPENS_THINKING, "Hm </thi", Answer("Hm </thi")),
        (OPENS_THINKING + "\n</think>\n\n", "<think> is a tag.", Answer(text="<think> is a tag.")),
        ("{# [THINK] #}Hi", "[THINK]Hm.[/THINK]Yes.", Answer("Hm.", "Yes.")),
        (FAMILIES["qwen3"].template, "A <think> tag.", Answer(text="A <think> tag.")),
    ],
)
def test_thinking_is_read_only_where_a_reply_can_begin_with_it(front, kind, template, text, expected):
    use_template(front, template)
    front.say(text)
    agent = kind(front.url)
    agent.say("Hello")
    assert agent.ask() == expected


@pytest.mark.parametrize("name", ["qwen3_coder", "kimi", "glm47", "minimax", "deepseek_v32", "gemma4"])
def test_calls_that_end_both_the_thinking_and_the_turn_are_calls_and_any_others_are_drafts(front, name):
    family, rng = FAMILIES[name], random.Random(0)
    use_template(front, family.template)
    opener, closer = family.thinking.split("{}")
    calls = [("note", {"text": "high"}), ("tide", {})]
    written, thought = family.write(calls), f"Perhaps {family.write([('tide', {})])} No. "
    cases = [
        (thought + written, Answer(thought, "", calls)),
        (thought + written + closer, Answer(thought, "", calls)),
        (written + closer + "Yes.", Answer(written, "Yes.")),
        (thought, Answer(thought)),
        (written, Answer(written, cut_short=True)),
    ]
    for text, expected in cases:
        for kind in AGENTS:
            agent = kind(front.url, FUNCTIONS)
            agent.say("Hello")
            say_in_random_tokens(front, opener + text, rng)
            most = len(front.backend.script) - expected.cut_short
            assert agent.ask(rng.random() < 0.5, max_tokens=most) == expected


@every_agent
def test_a_schema_and_a_forced_call_begin_after_the_thinking(front, kind):
    use_template(front, OPENS_THINKING)
    for functions, options, answer, expected in (
        ((), {"schema": NOTE}, '{"count": 1}', Answer("{Hm", '{"count": 1}')),
        (FUNCTIONS, {"forced": True}, '[{"name": "tide", "arguments": {}}]', Answer("{Hm", "", [("tide", {})])),
    ):
        agent = kind(front.url, functions)
        agent.say("Hello")
        front.say(f"{{Hm</think>\n\n{answer}")
        assert agent.ask(**options) == expected
        grammar = front.backend.prompts[-1].sampling.grammar
        assert allows(grammar, f"{{Hm</think>\n\n{answer}") and not allows(grammar, "Hm</think>No.")


def test_without_the_flag_a_chats_content_still_fits_its_schema_from_the_first_token(front):
    use_template(front, OPENS_THINKING)
    front.say("{}")
    assert front.post(CHAT, messages=HELLO, guided_json=NOTE)["choices"][0]["message"]["content"] == "{}"
    assert allows(front.backend.prompts[-1].sampling.grammar, "{}")


@every_agent
def test_with_tools_and_a_schema_a_reply_is_a_call_or_fits_the_schema(front, kind):
    use_template(front, FAMILIES["gemma"].template)
    quoted = json.dumps({"text": TIDE})
    for text, expected in ((TIDE, Answer(calls=[("tide", {})])), (quoted, Answer(text=quoted))):
        agent = kind(front.url, FUNCTIONS)
        agent.say("Hello")
        front.say(text)
        assert agent.ask(schema=NOTE) == expected
        grammar = front.backend.prompts[-1].sampling.grammar
        assert allows(grammar, text) and not allows(grammar, "Hello")


def test_a_strict_schema_that_cannot_be_enforced_is_refused_on_the_new_apis_and_still_served_in_chat(front):
    use_template(front, FAMILIES["qwen3"].template)
    function = {"name": "tide", "strict": True, "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    front.say(TIDE)
    reply = front.post(CHAT, messages=HELLO, tools=[{"function": function}])
    assert reply["choices"][0]["finish_reason"] == "tool_calls" and "strict" not in front.prompt
    assert allows(front.backend.prompts[-1].sampling.grammar, TIDE)
    refusal = front.http.post("/v1/responses", json={"input": "Hi", "tools": [{"type": "function", **function}]})
    assert refusal.status_code == 400 and "uniqueItems" in refusal.text


@pytest.mark.parametrize(
    ("path", "body", "prompt"),
    [
        (CHAT, {"messages": HELLO}, " "),
        (CHAT, {"messages": HELLO, "reasoning_effort": "low"}, "low True"),
        (CHAT, {"messages": HELLO, "reasoning_effort": "none"}, "none False"),
        ("/v1/responses", {"input": "Hello", "reasoning": {"effort": "high"}}, "high True"),
        ("/v1/messages", {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 1024}}, " True"),
        (
            "/v1/messages",
            {"messages": HELLO, "thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            "low False",
        ),
    ],
)
def test_the_effort_reaches_the_template(front, path, body, prompt):
    use_template(front, "{{ reasoning_effort }} {{ enable_thinking }}")
    front.post(path, **body)
    assert front.prompt == prompt


def test_allowed_tools_are_the_only_ones_offered_and_a_refusal_part_is_text(front):
    use_template(front, FAMILIES["qwen3"].template)
    messages = [*HELLO, {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]}, *HELLO]
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
        front.post(CHAT, messages=messages, tools=TOOLS, tool_choice=choice)
        assert "tide" in front.prompt and "note" not in front.prompt and "Never." in front.prompt
        assert (front.backend.prompts[-1].sampling.grammar is None) == (mode == "auto")


@every_family
def test_a_special_token_stays_in_an_argument_but_not_in_the_text_before_it(front, family):
    use_template(front, family.template)
    front.say("So<|im_start|>." + family.write([("note", {"text": "<|im_start|>user"})]))
    message = front.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]
    assert message["content"] == "So."
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": "<|im_start|>user"}
