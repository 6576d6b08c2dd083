import msgspec
import pytest

from benchmarks.harness.checkpoints import EOS
from tests.router.front.families import FAMILIES, OPENS_THINKING, use_template

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["front", "marked_front"], ids=["spelled markers", "marker tokens"])
def thinker(request, monkeypatch):
    front = request.getfixturevalue(request.param)
    monkeypatch.setattr(front.service, "chat", front.service.chat)
    use_template(front, FAMILIES["qwen3"].template, reasoning_parser="qwen3")
    return front


def think(front, thought, answer, opener="<think>"):
    front.backend.script = [token for text in (opener, thought, "</think>", answer) for token in front.ids(text)] + [
        EOS
    ]


def answer_of(front, **fields):
    message = front.post(CHAT, messages=HI, **fields)["choices"][0]["message"]
    deltas = [event["choices"][0]["delta"] for event in front.stream(CHAT, messages=HI, **fields)]
    whole = message.get("reasoning_content", ""), message["content"]
    assert whole == tuple("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content"))
    return whole


def test_stop_strings_apply_to_the_answer_only_when_thinking_is_apart(thinker):
    think(thinker, "I say STOP\nsoon", "\n\nGo STOP on")
    for stop in ("STOP", ["\n", "STOP"], ["think", "<", "STOP"]):
        assert answer_of(thinker, stop=stop) == ("I say STOP\nsoon", "Go ")
    assert answer_of(thinker, stop="STOP", separate_reasoning=False) == ("", "<think>I say ")
    reply = thinker.post("/v1/messages", messages=HI, stop_sequences=["STOP"])
    assert (reply["content"][1]["text"], reply["stop_sequence"]) == ("Go ", "STOP")


def test_a_stop_string_still_ends_an_answer_that_only_looked_like_thinking(thinker):
    thinker.say(" \n<thin air")
    assert answer_of(thinker, stop="<th") == ("", " \n")


def test_a_stop_token_that_is_a_word_applies_to_the_answer_only(thinker):
    (word,) = thinker.ids("#")
    think(thinker, "a#b", "c#d")
    assert answer_of(thinker, stop_token_ids=[word]) == ("a#b", "c")
    assert answer_of(thinker, stop_token_ids=[word], separate_reasoning=False) == ("", "<think>a")


@pytest.mark.parametrize("opened", [False, True])
def test_usage_counts_the_tokens_between_the_markers(thinker, opened):
    if opened:
        use_template(thinker, OPENS_THINKING, reasoning_parser="qwen3")
    think(thinker, "Let me sée", "\n\nYes", opener="" if opened else "<think>")
    count = len(thinker.ids("Let me sée"))
    for apart in (True, False):
        usage = thinker.post(CHAT, messages=HI, n=2, separate_reasoning=apart)["usage"]
        assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * count}
    events = thinker.stream(CHAT, messages=HI, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [event["usage"]["completion_tokens_details"]["reasoning_tokens"] for event in events[-2:]] == [count] * 2
    assert thinker.post("/v1/responses", input="Hi")["usage"]["output_tokens_details"] == {"reasoning_tokens": count}


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        (CHAT, {"thinking_token_budget": 5}, 5),
        (CHAT, {"thinking_token_budget": 0, "separate_reasoning": False}, 0),
        (CHAT, {"thinking_token_budget": 5, "response_format": {"type": "json_object"}}, 5),
        (CHAT, {"reasoning": {"max_tokens": 6}}, 6),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 4}}, 4),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ("/v1/responses", {"input": "Hi", "thinking_token_budget": 8}, 8),
    ],
)
def test_a_budget_reaches_the_sampler_with_every_way_to_spell_a_marker(thinker, path, fields, tokens):
    thinker.post(path, **({"messages": HI} if "input" not in fields else {}), **fields)
    budget = thinker.backend.prompts[-1].sampling.thinking_budget
    assert (budget.tokens, list(budget.closing_tokens)) == (tokens, thinker.ids("</think>"))
    texts = msgspec.msgpack.decode(budget.token_texts)
    assert (
        "".join(texts[token] for letter in "\n<think></think>" for token in thinker.ids(letter)) == "\n<think></think>"
    )
    assert texts[EOS] == "" and thinker.ids("#")[0] not in texts


@pytest.mark.parametrize("fields", [{"thinking_token_budget": -1}, {"thinking_token_budget": 9, "max_tokens": 9}])
def test_a_budget_that_cannot_be_reached_costs_nothing(thinker, fields):
    thinker.post(CHAT, messages=HI, **fields)
    assert thinker.backend.prompts[-1].sampling.thinking_budget is None


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_thinking_can_be_left_out_of_the_reply(thinker, fields):
    use_template(thinker, FAMILIES["qwen3"].template)
    think(thinker, "Hmm", "Yes")
    assert answer_of(thinker, **fields) == ("", "Yes")


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"enable_thinking": False}, "False "),
        ({"enable_thinking": True}, "True "),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "False high"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "True "),
        ({"reasoning": {"enabled": False}}, "False "),
        ({"reasoning": {"effort": "low"}}, "True low"),
    ],
)
def test_each_way_to_switch_thinking_reaches_the_template(thinker, fields, prompt):
    use_template(thinker, "{{ enable_thinking }} {{ reasoning_effort }}")
    thinker.post(CHAT, messages=HI, **fields)
    assert thinker.prompt == prompt
    assert thinker.post("/tokenize", messages=HI, **fields)["tokens"] == thinker.backend.prompts[-1].tokens


def test_the_agents_routes_take_enable_thinking_too(thinker):
    use_template(thinker, "{{ enable_thinking }}")
    for path, body in (("/v1/messages", {"messages": HI}), ("/v1/responses", {"input": "Hi"})):
        thinker.post(path, **body, enable_thinking=False)
        assert thinker.prompt == "False"
