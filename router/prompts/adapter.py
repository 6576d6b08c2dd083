"""Fits a conversation with tools to a chat template, so that whatever Baton returned is accepted on the next turn.

A template may drop what it does not know, or refuse it. What it would drop is found once, by rendering samples.
After a refusal, the same conversation is offered in ever plainer forms.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from copy import deepcopy
from hashlib import sha256
from itertools import count
from typing import Any

from baton.router.intake.errors import RequestError
from baton.router.parsing.call_bodies import Named, ToolCall
from baton.router.parsing.call_json import json_line
from baton.router.parsing.formats import HERMES, LLAMA3, CallFormat
from baton.router.prompts.template import ChatTemplate, TemplateInput, Turn
from baton.router.schemas.parts import walk

_ID_LENGTH = 9  # Mistral's templates take no other
_SAMPLE_IDS = ("a" * _ID_LENGTH, "b" * _ID_LENGTH)
_OFFER = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
{example}"""
_EXAMPLE = ToolCall("<its name>", "<a JSON object>")


class TemplateAdapter:
    def __init__(self, template: ChatTemplate, call_format: CallFormat) -> None:
        self._template = template
        # Llama's own format has no marker for a model that its template never taught to look for.
        self._format = HERMES if call_format is LLAMA3 else call_format
        self._needs_text_arguments = False
        sample = self._render_sample()
        if sample is None:  # DeepSeek's templates join the arguments to a string
            self._needs_text_arguments = True
            sample = self._render_sample()
            self._needs_text_arguments = sample is not None
        self._needs_short_ids = sample is not None and self._render_sample(("call_long_id",)) is None
        self._one_call_a_turn = sample is not None and not self._shows_a_second_call(sample)
        self._thinking_key = self._find_thinking_key()
        self._text_of_calls_is_thinking = sample is not None and self._takes_only_thinking_before_calls(sample)
        self._shows_calls = template.knows_tools and (sample is None or "sample_argument" in sample)
        self._shows_results = sample is None or "sample_result" in sample
        self._drops_system_turns = self._drops_a_system_turn()
        self._takes_tools_in_system_turn = not template.knows_tools and "<|/tool|>" in template.source  # Phi-4-mini

    def _render_sample(self, ids: tuple[str, ...] = _SAMPLE_IDS[:1], **reply: str) -> str | None:
        """A call for each id, and their results. `reply` has more fields for the turn that calls."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "An x."}}}
        tool = {"type": "function", "function": {"name": "f", "description": "An f.", "parameters": parameters}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": "sample_argument"}}}
        turns: list[Turn] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [{"id": each, **call} for each in ids], **reply},
            *({"role": "tool", "content": "sample_result", "tool_call_id": each, "name": "f"} for each in ids),
        ]
        try:
            return self._template.render(self._with_arguments_as_needed(turns), [tool])
        except RequestError:
            return None

    def _shows_a_second_call(self, sample: str) -> bool:
        both = self._render_sample(_SAMPLE_IDS)
        calls_shown = sample.count("sample_argument")
        return both is not None and (not calls_shown or both.count("sample_argument") > calls_shown)

    def _find_thinking_key(self) -> str:
        for key in ("reasoning_content", "thinking"):
            if "sample_thought" in (self._render_sample(_SAMPLE_IDS[:1], **{key: "sample_thought"}) or ""):
                return key
        return "reasoning_content"

    def _takes_only_thinking_before_calls(self, sample: str) -> bool:
        """Given text too, gpt-oss's template refuses, and Gemma 4's ends the model's turn after the results."""
        thought = {self._thinking_key: "sample_thought"}
        if "sample_thought" not in (self._render_sample(_SAMPLE_IDS[:1], **thought) or ""):
            return False
        with_text = self._render_sample(_SAMPLE_IDS[:1], content="sample_text", **thought)
        ending = sample.rpartition("sample_result")[2]
        return with_text is None or ("sample_result" in sample and not with_text.endswith(ending))

    def _drops_a_system_turn(self) -> bool:
        roles = ("system", "system", "user", "assistant", "system", "user")
        turns = [{"role": role, "content": f"sample_{number}"} for number, role in enumerate(roles)]
        try:
            rendered = self._template.render(turns)
        except RequestError:
            return False
        return any(turn["content"] not in rendered for turn in turns)

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """With the names and the values that this family's template knows."""
        variables = dict(variables)
        switch, efforts = self._format.thinking_switch, self._format.efforts
        if switch and "enable_thinking" in variables:
            variables.setdefault(switch, variables["enable_thinking"])
        if efforts and variables.get("enable_thinking") is False:  # such a model always thinks
            variables["reasoning_effort"] = "none"
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = efforts.get(effort, effort)
        return variables

    def template_inputs(self, turns: list[Turn], tools: list[dict[str, Any]] | None) -> Iterator[TemplateInput]:
        """The conversation as the template most likely wants it, and then the plainer forms."""
        turns = [self._with_thinking_in_place(turn) for turn in turns]
        if self._format.call_id:
            turns = _with_numbered_ids(turns, self._format.call_id)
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
        with_calls = self._with_arguments_as_needed(turns)
        yield TemplateInput(with_calls, tools)
        if tools:
            tools = [{**tool, "function": _with_every_field(tool["function"])} for tool in tools]
            yield TemplateInput(with_calls, tools)
        yield TemplateInput(_alternating(with_calls), tools)
        if tools:
            yield TemplateInput(with_calls, _with_defaults_as_text(tools))
        turns = _results_as_text(self._calls_as_text(turns))
        yield TemplateInput(_alternating(turns), tools)
        if tools and self._template.knows_tools:
            yield TemplateInput(_without_system(turns), tools)
            turns = self._with_offer(turns, tools)
            yield TemplateInput(_alternating(turns), None)
        yield TemplateInput(_without_system(turns), None)

    def _with_thinking_in_place(self, turn: Turn) -> Turn:
        if self._text_of_calls_is_thinking and "tool_calls" in turn:
            thinking = "\n\n".join(filter(None, (turn.get("reasoning_content"), turn["content"])))
            return {**turn, "content": "", self._thinking_key: thinking}
        if "reasoning_content" in turn:
            return {**turn, self._thinking_key: turn["reasoning_content"]}
        return turn

    def _with_arguments_as_needed(self, turns: list[Turn]) -> list[Turn]:
        if self._needs_text_arguments:
            turns = deepcopy(turns)
            for turn in turns:
                for call in turn.get("tool_calls", ()):
                    call["function"] = _as_written(call)._asdict()
        return turns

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
                calls = self._write([_as_written(call) for call in turn["tool_calls"]])
                turn = _appended(turn, calls, "\n")
                del turn["tool_calls"]
            written.append(turn)
        return written

    def _write(self, calls: list[ToolCall]) -> str:
        opener, closer, syntax = "".join(self._format.openers[:1]), self._format.closer, self._format.syntax
        if self._format.listed:
            return f"{opener}[{', '.join(map(_as_object, calls))}]{closer}"
        if not isinstance(syntax, Named):
            return "\n".join(f"{opener}\n{_as_object(call)}\n{closer}" for call in calls)
        bodies = [syntax.write(call, number) for number, call in enumerate(calls)]
        between = "" if self._format.unmarked else closer + opener
        return opener + between.join(bodies) + closer


def _as_written(call: dict[str, Any]) -> ToolCall:
    return ToolCall(call["function"]["name"], json_line(call["function"]["arguments"]))


def _as_object(call: ToolCall) -> str:
    name = call.name if call is _EXAMPLE else json_line(call.name)
    return f'{{"name": {name}, "arguments": {call.arguments}}}'


def _appended(turn: Turn, text: str, separator: str = "\n\n") -> Turn:
    return {**turn, "content": separator.join(filter(None, (turn["content"], text)))}


def _with_every_field(function: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}


def _with_defaults_as_text(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """gpt-oss's template joins the default of a choice to a string."""
    tools = deepcopy(tools)
    for schema in walk([tool["function"]["parameters"] for tool in tools]):
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json_line(schema["default"])
    return tools


def _with_numbered_ids(turns: list[Turn], form: str) -> list[Turn]:
    """Kimi copies the form of the ids that it sees, and loses the function's name if they have none."""
    numbered = []
    numbers = count()
    new_ids: dict[str, str] = {}
    awaited: defaultdict[str, deque[str]] = defaultdict(deque)  # a client may give several calls one id, or none
    for turn in turns:
        if "tool_calls" in turn:
            awaited.clear()
            calls = []
            for call in turn["tool_calls"]:
                new_id = new_ids[call["id"]] = form.format(name=call["function"]["name"], number=next(numbers))
                awaited[call["id"]].append(new_id)
                calls.append({**call, "id": new_id})
            turn = {**turn, "tool_calls": calls}
        elif turn["role"] == "tool":
            old_id: str = turn.get("tool_call_id", "")
            new_id = awaited[old_id].popleft() if awaited[old_id] else new_ids.get(old_id, old_id)
            turn = {**turn, "tool_call_id": new_id}
        numbered.append(turn)
    return numbered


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
