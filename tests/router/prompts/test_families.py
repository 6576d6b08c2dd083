"""What a family needs in its prompts, beyond what its template does."""

import re

import msgspec
import pytest

from baton.router.parsing import formats
from benchmarks.harness.checkpoints import EOS
from tests.router.front.fake import make_service, serving
from tests.router.front.families import FAMILIES, HARMONY, OPENS_THINKING, use_template
from tests.router.front.test_thinking import answer_of

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.fixture
def front(marked_front):
    return marked_front


def round_of_calls(*ids, **reply):
    calls = [{"id": each, "function": {"name": "tide", "arguments": '{"port": "Cork", "days": [1]}'}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "High"} for each in ids]
    return [{"role": "assistant", "tool_calls": calls, **reply}, *results]


def test_kimi_sees_its_own_form_of_id_whatever_the_client_sent(front):
    use_template(front, FAMILIES["kimi"].template)
    front.post(CHAT, messages=[*HELLO, *round_of_calls("toolu_1", "toolu_1"), *round_of_calls(None)])
    assert re.findall(r"functions\.tide:(\d)", front.prompt) == list("010122")


@pytest.mark.parametrize("name", ["kimi", "deepseek_v31"])
def test_enable_thinking_reaches_a_template_under_its_own_name(front, name):
    use_template(front, FAMILIES[name].template + "{{ thinking }}")
    for fields in ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}):
        front.post(CHAT, messages=HELLO, **fields)
        assert front.prompt.endswith("False")


def test_a_template_that_takes_no_tools_gets_the_offer_and_past_calls_in_the_models_format(front):
    family = FAMILIES["deepseek_v3"]
    use_template(front, family.template)
    front.post(CHAT, messages=[*HELLO, *round_of_calls("a")], tools=TOOLS)
    assert "function<｜tool▁sep｜><its name>\n```json\n" in front.prompt
    assert family.write([("tide", {"port": "Cork", "days": [1]})]) in front.prompt


def test_a_template_that_joins_the_arguments_to_a_string_gets_a_string(front):
    use_template(front, FAMILIES["deepseek_v31"].template)
    front.post(CHAT, messages=[*HELLO, *round_of_calls("a")], tools=TOOLS)
    assert 'tide{"port": "Cork", "days": [1]}<tool>High' in front.prompt


def test_text_before_a_call_does_not_end_the_turn_that_the_model_must_continue(front):
    turn = "{{ m.reasoning_content }}{{ m.tool_calls }}{% if m.role != 'assistant' %}{{ m.content }}{% endif %}"
    late_text = "{% if messages[1].content %}{{ messages[1].content }}<turn|>{% else %}<model>{% endif %}"
    use_template(front, f"{{{{ tools }}}}{{% for m in messages %}}{turn}{{% endfor %}}{late_text}")
    front.post(CHAT, messages=[*HELLO, *round_of_calls("a", content="Wait.")])
    assert "Wait." in front.prompt and front.prompt.endswith("High<model>")


@pytest.mark.parametrize(
    ("template", "token"),
    [
        (HARMONY, "<|call|>"),
        (HARMONY, "<|return|>"),
        (FAMILIES["gemma4"].template, "<|tool_response>"),
        (FAMILIES["glm47"].template, "<|observation|>"),
    ],
    ids=["call", "return", "tool_response", "observation"],
)
def test_a_familys_end_token_ends_a_reply_though_the_checkpoint_does_not_list_it(front, template, token):
    use_template(front, template)
    front.say(f"Yes{token}No")
    assert answer_of(front) == ("", "Yes")


def test_chat_splits_the_thinking_of_the_newer_families_with_no_flag(front):
    front.say("Hm</think>Yes")
    use_template(front, OPENS_THINKING + "{# <arg_key> #}")
    assert answer_of(front) == ("Hm", "Yes")
    assert answer_of(front, separate_reasoning=False) == ("", "Hm</think>Yes")


def test_a_model_distilled_from_r1_keeps_the_format_of_its_own_vocabulary():
    template = FAMILIES["deepseek_v3"].template
    assert formats.find_call_format(None, template, ["<｜User｜>", "<tool_call>"]) is formats.HERMES
    assert formats.find_call_format(None, template, ["<｜User｜>", "<｜tool▁calls▁begin｜>"]) is formats.DEEPSEEK_V3


@pytest.mark.parametrize("flags", [("openai", None), (None, "openai_gptoss"), ("gpt-oss", "gpt-oss")])
def test_either_flag_turns_harmony_on(front, flags):
    use_template(front, "Hello", *flags)
    front.say(f"{formats.HARMONY_THINK.opener}Hm{formats.HARMONY_THINK.closer}<|channel|>final<|message|>Yes")
    assert answer_of(front) == ("Hm", "Yes")


def test_deepseek_v32_gets_a_template_that_keeps_thinking_since_the_user_last_spoke(folder):
    service = make_service(
        folder, lambda exported: msgspec.structs.replace(exported, templates={}), model_type="deepseek_v32"
    )
    earlier = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "Hi"}]
    earlier[-1]["reasoning_content"] = "Old"
    with serving(service) as front:
        front.backend.script = [EOS]
        front.post(CHAT, messages=earlier[:2])
        assert front.prompt == "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hello<｜Assistant｜></think>"
        calls = round_of_calls("a", content="Wait.\n\n", reasoning_content="New")
        front.post(CHAT, messages=[*earlier, *HELLO, *calls], reasoning_effort="high")
        assert front.prompt.partition("</think>")[2] == (
            "Hi<｜end▁of▁sentence｜><｜User｜>Hello<｜Assistant｜><think>New</think>Wait.\n\n"
            '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n'
            '<｜DSML｜parameter name="port" string="true">Cork</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>\n'
            "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
            "<function_results>\n<result>High</result>\n</function_results>\n\n<think>"
        )
