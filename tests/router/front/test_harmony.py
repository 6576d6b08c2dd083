"""gpt-oss's messages, on all three chat APIs."""

import random

import pytest

from baton.common.messages import Open
from baton.decode.sampling.thinking import BoundedThinking
from benchmarks.harness.parsers import check_channels
from tests.router.front.agents import AGENTS, Answer
from tests.router.front.fake import allows
from tests.router.front.families import HARMONY, use_template
from tests.router.front.test_thinking import answer_of
from tests.router.front.test_tool_loops import CHAT, FUNCTIONS, HELLO, NOTE, TOOLS, say_in_random_tokens

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
CALL = "<|channel|>commentary to=functions.note <|constrain|>json<|message|>"
NOTED = [("note", {"text": f"a{NEXT}{FINAL}<|im_start|>"})]
ARGUMENTS = f'{{"text": "{NOTED[0][1]["text"]}"}}'


@pytest.fixture
def front(marked_front):
    use_template(marked_front, HARMONY)
    return marked_front


def test_a_tool_loop_is_the_same_on_all_apis_streamed_or_not_and_its_thinking_goes_back(front):
    rng = random.Random(0)
    agents = [(kind(front.url, FUNCTIONS), stream) for kind in AGENTS for stream in (False, True)]
    for agent, _ in agents:
        agent.say("Hello")
    for text, expected in (
        (f"{ANALYSIS}First{NEXT}{CALL}{ARGUMENTS}<|call|>", Answer("First", "", NOTED)),
        (f"{ANALYSIS}Second{NEXT}{COMMENTARY}Wait.{NEXT}{CALL}{ARGUMENTS}", Answer("Second", "Wait.", NOTED)),
        (" to=functions.tide<|channel|>commentary json<|message|>{}<|call|>", Answer(calls=[("tide", {})])),
        (
            f"{CALL}{{}}{NEXT}<|channel|>analysis to=functions.tide<|message|>{{}}",
            Answer(calls=[("note", {}), ("tide", {})]),
        ),
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}A <|end|> ends.<|return|>", Answer("A\nB", "A <|end|> ends.")),
    ):
        prompts = set()
        for agent, stream in agents:
            say_in_random_tokens(front, text, rng)
            assert agent.ask(stream) == expected
            agent.answer_calls(["result", "result"])
            prompts.add(front.prompt)
        (prompt,) = prompts
    assert "First" in prompt and "Second\n\nWait." in prompt and prompt.count('"arguments"') == 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No header.", ("", "No header.")),
        (f"{ANALYSIS}Cut<|end|><|start|>assistant<|chan", ("Cut", "<|chan")),
        (f"{ANALYSIS}Cut<|end|><|start|>assistant<|channel|>fin", ("Cut", "")),
        (f'{CALL}{{"text": "Cut', ("", '{"text": "Cut')),
        (CALL.replace("note", "other") + "{}", ("", "{}")),
        ("<|channel|>analysis to=python code<|message|>1 < 2", ("1 < 2", "")),
        (f"<|channel|>analysis to=python code<|message|>f('a{{'){NEXT}{FINAL}Yes", ("f('a{')", "Yes")),
        (f"{ANALYSIS}Hm<|end|>{FINAL}Yes", ("Hm", "Yes")),
        (f"{ANALYSIS}Hm<|start|>assistant{FINAL}Yes", ("Hm", "Yes")),
        ("<|channel|>final <|constrain|>JSON<|message|>{}<|end|>", ("", "{}")),
    ],
)
def test_what_is_no_call_comes_back_without_its_header(front, text, expected):
    front.say(text)
    assert answer_of(front, tools=TOOLS, separate_reasoning=False) == expected


def test_messages_are_read_the_same_however_the_text_is_cut():
    rng = random.Random(0)
    pieces = [ANALYSIS, COMMENTARY, FINAL, NEXT, NEXT, " to=functions.f", "<|message|>", "<|end|>", "<|call|>"]
    pieces += [CALL.replace("note", "f"), "<|start|>assistant", "{}", "{", '"', "<", "x", " ", " " * 500]
    for _ in range(500):
        check_channels("".join(rng.choices(pieces, k=rng.randint(0, 8))).encode())


def test_a_stop_string_applies_to_no_header_and_no_thinking(front):
    front.say(f"{ANALYSIS}STOP{NEXT}{COMMENTARY}So ST{NEXT}{FINAL}OP. STOP here")
    assert answer_of(front, stop=["STOP", "final", "assistant", "<|"]) == ("STOP", "So ST\nOP. ")


@pytest.mark.parametrize("kind", AGENTS)
def test_a_schema_and_a_forced_call_fill_the_final_message(front, kind):
    for functions, options, answer, expected in (
        ((), {"schema": NOTE}, '{"count": 1}', Answer("{Hm", '{"count": 1}')),
        (FUNCTIONS, {"forced": True}, '[{"name": "tide", "arguments": {}}]', Answer("{Hm", "", [("tide", {})])),
    ):
        agent = kind(front.url, functions)
        agent.say("Hello")
        text = f"{ANALYSIS}{{Hm{NEXT}{FINAL}{answer}"
        front.say(text)
        assert agent.ask(**options) == expected
        grammar = front.backend.prompts[-1].sampling.grammar
        assert allows(grammar, text) and not allows(grammar, answer)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_budget_ends_the_thinking_and_no_more_can_follow(front, tools):
    thought = front.ids("Let me see")
    front.say(f"{ANALYSIS}Let me see{NEXT}{FINAL}Yes")
    usage = front.post(CHAT, messages=HELLO, tools=tools, thinking_token_budget=len(thought))["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": len(thought)}
    sampling = front.backend.prompts[-1].sampling
    opened = Open(request=0, attempt=0, tokens=front.ids(ANALYSIS) + thought, prompt_length=0, sampling=sampling)
    thinking, forced = BoundedThinking(opened, sampling.thinking_budget), []
    while (token := thinking.forced_token()) is not None:
        thinking.add(token)
        forced.append(token)
    assert forced == front.ids(NEXT)
    assert allows(sampling.grammar, f"{ANALYSIS}A{NEXT}{FINAL}Yes")
    assert not allows(sampling.grammar, f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}Yes")


def test_a_continued_message_needs_no_header(front):
    front.say("to=morrow")
    messages = [*HELLO, {"role": "assistant", "content": "Until "}]
    reply = front.post(CHAT, messages=messages, continue_final_message=True)
    assert reply["choices"][0]["message"]["content"] == "to=morrow"


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"enable_thinking": False}, "low"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(front, fields, effort):
    front.post(CHAT, messages=HELLO, **fields)
    assert front.prompt.startswith(f"Reasoning: {effort}.")


def test_a_tool_that_the_template_stumbles_on_is_still_offered_by_it(front):
    parameters = {"properties": {"depth": {"enum": [1, 2], "default": 1}}}
    front.post(CHAT, messages=HELLO, tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert "//  default: 1" in front.prompt
