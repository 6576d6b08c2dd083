"""Pairs tool results with their calls. Clients pair them by id, but most templates show the model only their order."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from baton.router.prompts.template import Turn

_NO_RESULT = "[This call has no result.]"


def in_order_of_calls(turns: list[Turn]) -> list[Turn]:
    """Each turn that makes calls is followed at once by their results, in the same order."""
    ordered: list[Turn] = []
    names: dict[str, str] = {}  # of the functions called so far, by id
    for first, *following in _split_before_replies(turns):
        calls = first.get("tool_calls", [])
        names.update((call["id"], call["function"]["name"]) for call in calls if call["id"])
        ordered.append(first)
        ordered += _paired(calls, following, names)
    return ordered


def _split_before_replies(turns: list[Turn]) -> list[list[Turn]]:
    rounds: list[list[Turn]] = []
    for turn in turns:
        if turn["role"] == "assistant" or not rounds:
            rounds.append([])
        rounds[-1].append(turn)
    return rounds


def _paired(calls: list[dict[str, Any]], following: list[Turn], names: dict[str, str]) -> Iterator[Turn]:
    open_places: defaultdict[str, deque[int]] = defaultdict(deque)  # a client may give several calls one id
    for place, call in enumerate(calls):
        open_places[call["id"]].append(place)

    results: dict[int, Turn] = {}
    unknown: deque[Turn] = deque()  # these name no call, so their order is all there is to go by
    rest: list[Turn] = []
    for turn in following:
        call_id = turn.get("tool_call_id", "")
        if turn["role"] != "tool":
            rest.append(turn)
        elif open_places[call_id]:
            results[open_places[call_id].popleft()] = turn
        elif call_id in names:
            label = f"[A later result of the call of {names[call_id]}:]"
            rest.append({**turn, "content": f"{label}\n{turn['content']}"})
        elif calls and not rest:
            unknown.append(turn)
        else:
            rest.append(turn)

    last_answered = max(results, default=-1)
    more_results_follow = any(turn["role"] == "tool" and turn.get("tool_call_id") in names for turn in rest)
    for place, call in enumerate(calls):
        if place in results:
            yield results[place]
        elif unknown:
            yield unknown.popleft()
        elif place < last_answered or more_results_follow:  # the next result would be read as this call's
            yield {"role": "tool", "tool_call_id": call["id"], "content": _NO_RESULT}
    yield from unknown
    yield from rest
