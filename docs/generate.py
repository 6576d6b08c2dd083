"""Writes the reference pages that the code already describes: python -m docs.generate"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args, get_origin

from baton.common.options import Options
from baton.deploy.command.flags import flag, has_unstated_default
from baton.deploy.config import Config
from baton.deploy.foreign_flags import RULES, Rule
from baton.deploy.merging import ALIASES, BOTH_ROLES, EP_SIZE, EP_SIZE_MEANING, OPPOSITES
from baton.deploy.speculative_config import SPECULATIVE_CONFIG

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by `python -m docs.generate`. Edit the code, not this page. -->"

Row = tuple[str, ...]


def table(header: Row, rows: Iterable[Row]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([heading, "|---" * len(header) + "|", *body])


def page(*blocks: str) -> str:
    return "\n\n".join([NOTICE, *blocks]) + "\n"


def quoted(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def with_flags_quoted(text: str) -> str:
    return re.sub(r"(?<![`\w-])--[a-z][a-z-]*", r"`\g<0>`", text)


def sentence(text: str) -> str:
    """A library's name keeps its case."""
    text = with_flags_quoted(text)
    if not re.match(r"llguidance|torch", text):
        text = text[0].upper() + text[1:]
    return text + "."


def spellings(name: str) -> str:
    aliases = [alias for alias, target in ALIASES.items() if target == name]
    return quoted(map(flag, [name, *aliases]))


def setting_row(name: str) -> Row:
    field = Config.model_fields[name]
    meaning = str(field.description)
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {quoted(get_args(field.annotation))}."
    if has_unstated_default(field):
        meaning += f" Default: `{field.default}`."
    return spellings(name), with_flags_quoted(meaning)


def shorthand_rows() -> Iterable[Row]:
    for name, roles in BOTH_ROLES.items():
        yield spellings(name), f"Sets {quoted(map(flag, roles))}, unless those are given."
    for name, opposite in OPPOSITES.items():
        yield quoted([flag(name), flag(f"no_{name}")]), f"The opposite of `{flag(opposite)}`."
    yield spellings(EP_SIZE), with_flags_quoted(EP_SIZE_MEANING)
    yield spellings(SPECULATIVE_CONFIG), "vLLM's JSON for the other speculative flags."


def flags_page() -> str:
    header = ("Flag and aliases", "Meaning")
    server = [name for name in Config.model_fields if name not in Options.model_fields]
    return page(
        "# Flags",
        "Each flag of `baton serve` is also a key of [the config file](commands.md#the-config-file).",
        "## Server",
        table(header, map(setting_row, server)),
        "## Pipelines",
        table(header, map(setting_row, Options.model_fields)),
        "## Shorthands",
        table(header, shorthand_rows()),
    )


def foreign_spellings(rule: Rule) -> str:
    names = [name.partition("=")[0] for name in rule.flags.split()]
    return quoted(f"-{name}" if re.fullmatch(r"O\d?|cc", name) else f"--{name}" for name in names)


def refusal_row(rule: Rule) -> Row:
    flags = foreign_spellings(rule)
    if re.fullmatch(r"[\w|]+", rule.only):
        flags += f" (except {', '.join(rule.only.split('|'))})"
    elif rule.only != Rule.only:
        flags += " (except values that agree)"
    return flags, sentence(rule.fact), sentence(rule.instead)


def foreign_flags_page() -> str:
    unneeded = [(foreign_spellings(rule), sentence(rule.fact)) for rule in RULES if not rule.instead]
    refused = [refusal_row(rule) for rule in RULES if rule.instead]
    return page(
        "# Other servers' flags",
        "These flags of vLLM and SGLang are not [settings of Baton](flags.md).",
        "## Accepted, but not needed",
        table(("Flags", "Why"), unneeded),
        "## Refused",
        "A switch that is turned off is accepted.",
        table(("Flags", "Why", "Instead"), refused),
    )


def pages() -> dict[Path, str]:
    return {
        REFERENCE / "flags.md": flags_page(),
        REFERENCE / "foreign-flags.md": foreign_flags_page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
