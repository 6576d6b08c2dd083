"""Tool calls whose arguments are plain text between tags, as Qwen3-Coder writes them.

Nothing in a value is escaped, and models leave tags out. So whether a tag is markup or part of a value is decided by
where it stands and by the function's signature. Where both readings are likely, there is no call.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from baton.router.parsing.call_bodies import Body, ToolCall
from baton.router.parsing.call_json import json_line, mended
from baton.router.parsing.signature import Signature
from baton.router.parsing.text import StopFinder, StopStrings

_TAG_OR_END = re.compile(r"\s*(<|\Z)")


class Tagged:
    """A family's tags, as regexes. `function` and `parameter` have one group each, for the name."""

    def __init__(
        self,
        *,
        starts: tuple[str, ...],  # the plain texts with which a call can begin
        function: str,
        parameter: str,
        parameter_end: str,
        misspelt_parameter_end: str,
        function_end: str,
        call_end: str,
    ) -> None:
        self.starts = StopStrings(starts)
        self.function = re.compile(rf"{function}\s*")
        self.parameter = re.compile(parameter)
        self.parameter_end = re.compile(parameter_end)
        self.misspelt_parameter_end = misspelt_parameter_end
        self.closer = re.compile(f"{function_end}|{call_end}")
        # Any two of the three closing tags end a call. One alone may be in a value that max_tokens has cut short.
        ending = rf"{parameter_end}\s*(?:{function_end}(?:\s*{call_end})?|{call_end})|{function_end}\s*{call_end}"
        self.ending = re.compile(ending)
        self.whole_head = re.compile(rf"{function}\s*(?:{parameter}|(?={function_end}))")
        self.quoted_call = re.compile(rf"{self.whole_head.pattern}.*?(?:{ending}|\Z)", re.DOTALL)
        self.boundary = re.compile(rf"(?P<closer>{parameter_end}\s*)?{parameter}")

    def body(self) -> Body:
        return _TaggedBody(self)


class _TaggedBody:
    """A value may hold the tags that end a call. So the body runs to the last of them before the next call.

    The text is looked at in sections, each from the start of one call, perhaps a quoted one, to the start of the next.
    """

    def __init__(self, tags: Tagged) -> None:
        self._tags = tags
        self._next_start = StopFinder(tags.starts)
        self._section: list[str] = []
        self._held = ""  # by `_next_start`
        self._before = 0  # characters in the earlier sections
        self._open_quotes = 0  # calls that a value quotes, and that have not ended

    def length(self, text: str, final: bool) -> int | None:
        while True:
            if not self._section:  # without its first letter, the section's own start is not found again
                self._section, text = [text[:1]], text[1:]
            passed = self._next_start.feed(text, final)
            self._section.append(passed)
            self._held = (self._held + text)[len(passed) :]
            at_next_start = self._next_start.matched is not None
            if not at_next_start and not final:
                return None
            section = "".join(self._section)
            if (end := self._end_in(section)) is not None:
                return self._before + end
            if not at_next_start:
                return None
            self._before += len(section)
            self._next_start = StopFinder(self._tags.starts)
            text, self._held, self._section = self._held, "", []

    def _end_in(self, section: str) -> int | None:
        tags = self._tags
        if not self._before:
            head = tags.function.match(section)
            if not head or not tags.parameter.match(section, head.end()):
                closer = tags.closer.search(section)
                return closer.end() if closer else len(section)
        elif tags.whole_head.match(section):
            self._open_quotes += 1
        endings = list(tags.ending.finditer(section))
        if len(endings) <= self._open_quotes:
            self._open_quotes -= len(endings)
            return None
        self._open_quotes = 0
        last = endings[-1]
        after = section[last.end() :].strip()
        if after and (not tags.parameter_end.match(last[0]) or tags.parameter.search(after)):
            return None
        if after and "\n" in section[: last.start()] and "\n" not in section[last.start() - 1 : last.end()]:
            return None  # in running text
        return last.end()

    def calls(self, written: str, functions: Mapping[str, Signature]) -> list[ToolCall]:
        tags = self._tags
        head = tags.function.match(written)
        if not head or head[1] not in functions:
            return []
        name, rest = head[1], written[head.end() :]
        if tags.parameter.match(rest):
            arguments = _Parameters(tags, functions[name], rest).as_json()
        elif closer := tags.closer.search(rest):
            arguments = mended(rest[: closer.start()].strip() or "{}")
        else:
            return []
        return [ToolCall(name, arguments)] if arguments else []


@dataclass(slots=True)
class _Value:
    key: str
    start: int
    end: int = 0
    closed: bool = False


class _Parameters:
    """The text from a function's first parameter to the end of its call."""

    def __init__(self, tags: Tagged, signature: Signature, text: str) -> None:
        self._tags = tags
        self._signature = signature
        self._text = text
        self._markup = tags.quoted_call.sub(lambda quoted: "_" * len(quoted[0]), text)

    def as_json(self) -> str | None:
        values = self._values()
        if not values:
            return None
        keys = {value.key for value in values}
        texts: dict[str, str] = {}
        for value in values:
            text = self._text_of(value)
            if self._is_in_doubt(value, keys) or texts.setdefault(value.key, text) != text:
                return None
        return json_line({key: self._signature.parameter(key).value(text) for key, text in texts.items()})

    def _values(self) -> list[_Value]:
        endings = list(self._tags.ending.finditer(self._markup))
        if not endings or endings[-1].end() < len(self._markup):
            return []
        first, *boundaries = self._tags.boundary.finditer(self._markup, 0, endings[-1].start())
        values = [_Value(first[2], first.end())]
        taken = {first[2]}
        plainly_given = {each[2] for each in boundaries if each["closer"] and "\n" in each["closer"]}
        for previous, boundary in pairwise([first, *boundaries]):
            value, key = values[-1], boundary[2]
            is_awaited = self._signature.expects(key) and key not in taken
            if boundary["closer"]:
                # After an opening tag that was text, the closing one may be its partner.
                is_markup = is_awaited or previous.end() == value.start
                is_markup &= self._breaks_line(value, boundary.start() - 1, boundary.end() + 1)
            else:
                is_markup = is_awaited and key not in plainly_given
                is_markup &= self._breaks_line(value, boundary.start() - 1, boundary.start())
            if is_markup:
                value.end, value.closed = boundary.start(), bool(boundary["closer"])
                values.append(_Value(key, boundary.end()))
                taken.add(key)
        values[-1].end = endings[-1].start()
        values[-1].closed = bool(self._tags.parameter_end.match(endings[-1][0]))
        return values

    def _breaks_line(self, value: _Value, start: int, end: int) -> bool:
        """A value that begins on a new line ends at a line break. Tags in the middle of its lines are text."""
        return not self._markup.startswith("\n", value.start) or "\n" in self._markup[start:end]

    def _text_of(self, value: _Value) -> str:
        text = self._text[value.start : value.end]
        if not value.closed and f"<{value.key}" not in text:
            wrong_end = rf"(?:</{re.escape(value.key)}>|{self._tags.misspelt_parameter_end})\n?\Z"
            text = re.sub(wrong_end, "", text)
        return text.removeprefix("\n").removesuffix("\n")

    def _is_in_doubt(self, value: _Value, keys: set[str]) -> bool:
        """Whether tags within the value may be slips, behind which another argument is hidden."""
        markup = self._markup[value.start : value.end]
        openers = list(self._tags.parameter.finditer(markup))
        closers = list(self._tags.parameter_end.finditer(markup))
        if (openers or closers) and not self._signature.required <= keys:
            return True
        for opener in openers:
            is_missing = opener[1] in self._signature.named and opener[1] not in keys
            if is_missing and markup.startswith("\n", opener.end()) and opener.end() + 1 < len(markup):
                return True
        if len(closers) <= len(openers) or markup == f"\n{closers[0][0]}\n":
            return False
        for closer in closers:
            start = value.start + closer.start()
            before_tag = _TAG_OR_END.match(markup, closer.end())
            if not value.closed or (before_tag and self._breaks_line(value, start - 1, start)):
                return True
        return False
