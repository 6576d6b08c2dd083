"""Reads what Typer cannot of a vLLM or SGLang launch line: their own flags, short spellings and lists of values."""

import json
import math
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from baton.deploy.foreign_flags import most_values
from baton.deploy.setting import Setting, plain_name

TAKEN = "baton.taken"  # the key in a context's `meta` of the settings that Typer was not shown

_SHORT = {"-q": "quantization", "-ep": "enable_expert_parallel"}  # SGLang's --ep is a size
_LISTS = ("served_model_name", "allowed_origins", "api_key", "admin_api_key")


class LaunchCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        own = {spelling: not each.is_flag for each in options for spelling in (*each.opts, *each.secondary_opts)}
        kept, ctx.meta[TAKEN] = _split(args, own)
        return super().parse_args(ctx, kept)


def _split(args: list[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[Setting]]:
    """The words for Typer, which knows the flags in `takes_value`, and the other flags as settings."""
    spellings = {plain_name(spelling): spelling for spelling in takes_value if spelling.startswith("--")}
    # Unless the model has its place already, the word after a flag's value is the model.
    model_is_placed = any(re.match("--model([-_]path)?(=|$)", word) for word in args)
    kept: list[str] = []
    taken = []
    words = deque(args)
    while words and words[0] != "--":
        word = words.popleft()
        if not _is_flag(word):
            kept.append(word)
            model_is_placed = True
            continue
        typed, equals, attached = word.partition("=")
        name = _SHORT.get(typed, plain_name(typed))
        values = [attached] if equals else []
        # A short flag must be typed exactly, since vLLM's -O is not -o.
        spelling = typed if typed in takes_value else spellings.get(name)
        if spelling:
            if takes_value[spelling] and words and not values:
                values.append(words.popleft())
            most = math.inf if name in _LISTS and model_is_placed else 0
        else:
            most = most_values(name)
        while len(values) < most and words and not _is_flag(words[0]):
            values.append(words.popleft())
        if len(values) > 1:
            taken.append(Setting(name, json.dumps(values), typed))
        elif spelling and takes_value[spelling]:
            kept += [spelling, *values]
        elif spelling:
            kept.append("=".join([spelling, *values]))
        else:
            taken.append(Setting(name, values[0] if values else "true", typed))
    return [*kept, *words], taken


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))
