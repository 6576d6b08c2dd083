"""Fits a conversation with tools to a chat template, so that whatever Baton returned is accepted on the next turn.

A template may drop what it does not know, or refuse it. What it would drop is found once, by rendering samples.
After a refusal, the same conversation is offered in ever plainer forms.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from baton.router.intake.errors import RequestError
from baton.router.parsing.call_json import json_line
from baton.router.parsing.formats import HERMES, LLAMA3, CallFormat
from baton.router.prompts.template import ChatTemplate, TemplateInput, Turn

_ID_LENGTH = 9  # Mistral's templates take no other
_OFFER = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
{example}"""
_EXAMPLE = '{"name": <its name>, "arguments": <a JSON object>}'


class TemplateAdapter:
    def __init__(self, template: ChatTemplate, call_format: CallFormat) -> None:
        self._template = template
        # Llama's own format has no marker for a model that its template never taught to look for.
        self._format = HERMES if call_format is LLAMA3 else call_format
        sample = self._render_sample("a" * _ID_LENGTH)
        self._needs_short_ids = sample is not None and self._render_sample("call_long_id") is None
        self._one_call_a_turn = sample is not None and self._render_sample("a" * _ID_LENGTH, "b" * _ID_LENGTH) is None
        self._shows_calls = template.knows_tools and (sample is None or "sample_argument" in sample)
        self._shows_results = sample is None or "sample_result" in sample
        self._drops_system_turns = self._drops_a_system_turn()
        self._takes_tools_in_system_turn = not template.knows_tools and "<|/tool|>" in template.source  # Phi-4-mini

    def _render_sample(self, *ids: str) -> str | None:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "An x."}}}
        tool = {"type": "function", "function": {"name": "f", "description": "An f.", "parameters": parameters}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": "sample_argument"}}}
        turns: list[Turn] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [{"id": each, **call} for each in ids]},
            *({"role": "tool", "content": "sample_result", "tool_call_id": each, "name": "f"} for each in ids),
        ]
        try:
            return self._template.render(turns, [tool])
        except RequestError:
            return None

    def _drops_a_system_turn(self) -> bool:
        roles = ("system", "system", "user", "assistant", "system", "user")
        turns = [{"role": role, "content": f"sample_{number}"} for number, role in enumerate(roles)]
        try:
            rendered = self._template.render(turns)
        except RequestError:
            return False
        return any(turn["content"] not in rendered for turn in turns)

    def template_inputs(self, turns: list[Turn], tools: list[dict[str, Any]] | None) -> Iterator[TemplateInput]:
        """The conversation as the template most likely wants it, and then the plainer forms."""
        if self._needs_short_ids:
            turns = [_with_short_ids(turn) for turn in turns]
        if self._one_call_a_turn:
            turns = _one_call_a_turn(turns)
        if not self._shows_calls:
            turns = self._calls_as_text(turns)
        if not self._shows_results:
            turns = _results_as_text(turns)
        if tools and not self._template.knows_tools:
            turns = self._with_offer(turns, tools)
        if self._drops_system_turns and any(turn["role"] == "system" for turn in turns[1:]):
            turns = _alternating(turns)
        yield TemplateInput(turns, tools)
        tools = tools and [{**tool, "function": _with_every_field(tool["function"])} for tool in tools]
        yield TemplateInput(_alternating(turns), tools)
        turns = _results_as_text(self._calls_as_text(turns))
        yield TemplateInput(_alternating(turns), tools)
        if tools and self._template.knows_tools:
            yield TemplateInput(_without_system(turns), tools)
            turns = self._with_offer(turns, tools)
            yield TemplateInput(_alternating(turns), None)
        yield TemplateInput(_without_system(turns), None)

    def _with_offer(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": ""}, *turns]
        system, *rest = turns
        if self._takes_tools_in_system_turn:
            return [{**system, "tools": json_line([tool["function"] for tool in tools])}, *rest]
        offer = _OFFER.format(tools="\n".join(map(json_line, tools)), example=self._write([_EXAMPLE]))
        return [_appended(system, offer), *rest]

    def _calls_as_text(self, turns: list[Turn]) -> list[Turn]:
        written = []
        for turn in turns:
            if "tool_calls" in turn:
                calls = self._write([json_line(call["function"]) for call in turn["tool_calls"]])
                turn = _appended(turn, calls, "\n")
                del turn["tool_calls"]
            written.append(turn)
        return written

    def _write(self, calls: list[str]) -> str:
        opener, closer = self._format.openers[0], self._format.closer
        if self._format.listed:
            return f"{opener}[{', '.join(calls)}]{closer}"
        return "\n".join(f"{opener}\n{call}\n{closer}" for call in calls)


def _appended(turn: Turn, text: str, separator: str = "\n\n") -> Turn:
    return {**turn, "content": separator.join(filter(None, (turn["content"], text)))}


def _with_every_field(function: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}


def _with_short_ids(turn: Turn) -> Turn:
    def short(call_id: str) -> str:
        if len(call_id) == _ID_LENGTH and call_id.isalnum():
            return call_id
        return sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]

    if "tool_calls" in turn:
        return {**turn, "tool_calls": [{**call, "id": short(call["id"])} for call in turn["tool_calls"]]}
    if turn["role"] == "tool":
        return {**turn, "tool_call_id": short(turn.get("tool_call_id", ""))}
    return turn


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call of a turn gets a turn of its own, which its result follows."""
    split: list[Turn] = []
    position = 0
    while position < len(turns):
        turn = turns[position]
        position += 1
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            split.append(turn)
            continue
        results = []
        while position < len(turns) and turns[position]["role"] == "tool":
            results.append(turns[position])
            position += 1
        for number, call in enumerate(calls):
            split += [{**turn, "tool_calls": [call]}, *results[number : number + 1]]
            turn = {"role": "assistant", "content": ""}
        split += results[len(calls) :]
    return split


def _results_as_text(turns: list[Turn]) -> list[Turn]:
    return [
        {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if turn["role"] in ("tool", "function", "ipython")
        else turn
        for turn in turns
    ]


def _without_system(turns: list[Turn]) -> list[Turn]:
    return _alternating([{**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns])


def _alternating(turns: list[Turn]) -> list[Turn]:
    """With no empty answer, no system turn but the first, and no two turns in a row from the same side."""
    groups: list[list[Turn]] = []
    for turn in turns:
        role = turn["role"]
        if role == "assistant" and not turn["content"] and "tool_calls" not in turn:
            continue
        previous = groups[-1][0]["role"] if groups else None
        if role == "system" and previous not in (None, "system"):
            role = "user"
        continues = role == previous and role != "tool" and "tool_calls" not in groups[-1][-1]
        if continues or (role, previous) == ("user", "tool"):
            groups[-1].append(turn)
        else:
            groups.append([{**turn, "role": role}])
    return [
        {**group[-1], **group[0], "content": "\n\n".join(turn["content"] for turn in group if turn["content"])}
        for group in groups
    ]
