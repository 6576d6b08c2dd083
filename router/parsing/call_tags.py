"""Tool calls whose arguments are plain text between tags, as Qwen3-Coder, GLM, MiniMax and DeepSeek V3.2 write them.

Nothing in a value is escaped, and models leave tags out. So whether a tag is markup or part of a value is decided by
where it stands and by the function's signature. Where both readings are likely, there is no call.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from baton.router.parsing.call_bodies import Body, ToolCall
from baton.router.parsing.call_json import is_json, json_line, mended
from baton.router.parsing.signature import Parameter, Signature
from baton.router.parsing.text import StopFinder, StopStrings
from baton.router.schemas.parts import TYPES

_TAG_OR_END = re.compile(r"\s*(<|\Z)")
_WORD_IN_A_TAG = re.compile(r"""(?<![\w.-])([\w.-]++)["']?\s*+[<>]""")
_MISSPELT_PARAMETER_END = r"</param\w{0,8}(?:=\w{1,64})?>?"
_STATED = {"true": Parameter(frozenset(("string",))), "false": Parameter(TYPES - {"string"})}


class Tagged:
    """A family's tags, as regexes. The first group of `function` and of `parameter` is the name.

    A second group of `parameter` says whether the value is a string, with `true` or `false`.
    """

    def __init__(
        self,
        *,
        starts: tuple[str, ...],  # the plain texts with which a call can begin
        function: str,
        parameter: str,
        parameter_end: str,
        function_end: str,
        call_end: str = "(?!)",  # if the format has one apart from the function's
        gap: str = "\n",  # between two elements
        padded: bool = False,  # whether a value has a line break on each side, which is no part of it
    ) -> None:
        self.starts = StopStrings(starts)
        self.function = re.compile(rf"{function}\s*")
        self.parameter = re.compile(parameter)
        self.parameter_end = re.compile(parameter_end)
        self.gap = gap
        self.padded = padded
        self.closer = re.compile(f"{function_end}|{call_end}")
        # Any two of the three closing tags end a call. One alone may be in a value that max_tokens has cut short.
        ending = rf"{parameter_end}\s*(?:{function_end}(?:\s*{call_end})?|{call_end})|{function_end}\s*{call_end}"
        self.ending = re.compile(ending)
        self.whole_head = re.compile(rf"{function}\s*(?:{parameter}|(?={function_end}\s*{call_end}))")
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
        if after and "\n" in section[: last.start()] and tags.gap not in section[last.start() - 1 : last.end()]:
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
    stated: Parameter | None  # what its tag says of its type
    end: int = 0
    closed: bool = False

    @classmethod
    def after(cls, boundary: re.Match[str]) -> "_Value":
        _, key, *is_string = boundary.groups("")
        return cls(key, boundary.end(), _STATED.get("".join(is_string)))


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
        parameters = {value.key: value.stated or self._signature.parameter(value.key) for value in values}
        return json_line({key: parameters[key].value(text) for key, text in texts.items()})

    def _values(self) -> list[_Value]:
        endings = list(self._tags.ending.finditer(self._markup))
        if not endings or endings[-1].end() < len(self._markup):
            return []
        first, *boundaries = self._tags.boundary.finditer(self._markup, 0, endings[-1].start())
        values = [_Value.after(first)]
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
                is_markup = self._tags.padded and is_awaited and key not in plainly_given
                is_markup &= self._breaks_line(value, boundary.start() - 1, boundary.start())
            if is_markup:
                value.end, value.closed = boundary.start(), bool(boundary["closer"])
                values.append(_Value.after(boundary))
                taken.add(key)
        values[-1].end = endings[-1].start()
        values[-1].closed = bool(self._tags.parameter_end.match(endings[-1][0]))
        return values

    def _breaks_line(self, value: _Value, start: int, end: int) -> bool:
        """A padded value ends at a line break. Tags in the middle of its lines are text."""
        is_padded = self._tags.padded and self._markup.startswith("\n", value.start)
        return not is_padded or "\n" in self._markup[start:end]

    def _text_of(self, value: _Value) -> str:
        text = self._text[value.start : value.end]
        if not value.closed and f"<{value.key}" not in text:
            wrong_end = rf"(?:</{re.escape(value.key)}>|{_MISSPELT_PARAMETER_END})\n?\Z"
            text = re.sub(wrong_end, "", text)
        if self._tags.padded:
            return text.removeprefix("\n").removesuffix("\n")
        return text if value.closed else text.removesuffix(self._tags.gap)

    def _is_in_doubt(self, value: _Value, keys: set[str]) -> bool:
        """Whether tags within the value may be slips, behind which another argument is hidden."""
        markup = self._markup[value.start : value.end]
        openers = list(self._tags.parameter.finditer(markup))
        closers = list(self._tags.parameter_end.finditer(markup))
        if not openers and not closers:
            return False
        if markup.lstrip().startswith(("{", "[")) and is_json(markup):  # the tags are within its strings
            return False
        if not self._signature.required <= keys:
            return True
        missing = self._signature.named.keys() - keys
        if any(opener[1] in missing and self._stands_like_markup(opener) for opener in openers):
            return True
        padding = "\n" if self._tags.padded else ""
        if len(closers) <= len(openers) or markup == f"{padding}{closers[0][0]}{padding}":
            return False
        if not value.closed:
            return True
        if not self._tags.padded:
            after = markup[closers[0].end() :]
            return not after.strip() or not missing.isdisjoint(_WORD_IN_A_TAG.findall(after))
        for closer in closers:
            start = value.start + closer.start()
            if _TAG_OR_END.match(markup, closer.end()) and self._breaks_line(value, start - 1, start):
                return True
        return False

    def _stands_like_markup(self, opener: re.Match[str]) -> bool:
        """Without padding, any place will do."""
        after = opener.string[opener.end() : opener.end() + 2]
        return not self._tags.padded or (after.startswith("\n") and after != "\n")
