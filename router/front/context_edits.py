"""Anthropic's `context_management`: what the server clears from a history before the model reads it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.router.front.transcript import forget_thinking
from baton.router.intake.errors import RequestError
from baton.router.intake.params import Count
from baton.router.prompts.conversation import Conversation, PastCall

_CLEARED = "[This result was cleared to save context.]"
_MOST_EDITS = 4  # each may tokenize the prompt twice


class Amount(Struct, frozen=True):
    type: str
    value: Count = 0


class Edit(Struct, kw_only=True):
    """With Anthropic's defaults."""

    type: str
    keep: Amount | Literal["all"] | None = None
    trigger: Amount | None = Amount("input_tokens", 100_000)
    clear_at_least: Amount | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None


class ContextManagement(Struct):
    edits: Annotated[list[Edit], Meta(max_length=_MOST_EDITS)] | None = None


def apply(management: ContextManagement, talk: Conversation, count: Callable[[Conversation], int]) -> Conversation:
    """`count` gives the tokens of a conversation's prompt."""
    for edit in management.edits or ():
        if not edit.type.startswith(("clear_thinking", "clear_tool_uses")):
            message = f"context_management cannot do {edit.type!r}; it only clears thinking and tool uses."
            raise RequestError(message, "context_management", code="unsupported_parameter")
        if edit.keep == "all" or (edit.keep and edit.keep.type == "all"):
            continue
        if edit.type.startswith("clear_thinking"):
            forget_thinking(talk.messages, keep_turns=edit.keep.value if edit.keep else 1)
        else:
            talk = _clear_tool_uses(edit, edit.keep.value if edit.keep else 3, talk, count)
    return talk


def _clear_tool_uses(edit: Edit, keep: int, talk: Conversation, count: Callable[[Conversation], int]) -> Conversation:
    cleared = replace(talk, messages=copy.deepcopy(talk.messages))
    calls = [call for message in cleared.messages for call in message.tool_calls or ()]
    excluded = set(edit.exclude_tools or ())
    old = [call for call in calls[: max(len(calls) - keep, 0)] if call.function.name not in excluded]
    if not old:
        return talk
    if edit.trigger:
        reached = len(calls) if edit.trigger.type == "tool_uses" else count(talk)
        if reached <= edit.trigger.value:
            return talk
    _clear_inputs(old, edit.clear_tool_inputs)
    old_ids = {call.id for call in old}
    for message in cleared.messages:
        if message.role == "tool" and message.tool_call_id in old_ids:
            message.content = _CLEARED
    if edit.clear_at_least and count(talk) - count(cleared) < edit.clear_at_least.value:
        return talk
    return cleared


def _clear_inputs(calls: list[PastCall], which: bool | list[str] | None) -> None:
    names = set(which) if isinstance(which, list) else set()
    for call in calls:
        if which is True or call.function.name in names:
            call.function.arguments = {}
