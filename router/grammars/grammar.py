"""Structured output: a request's constraint as a grammar, which a worker process checks before it is accepted."""

import asyncio
import re
from collections import Counter
from typing import Any

import msgspec

from baton.common.grammar.pool import GrammarError, GrammarPool, WorkersLostError
from baton.common.grammar.protocol import Source, Vocabulary
from baton.router.backend import OverloadedError, UnavailableError
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.intake.json_input import load_json
from baton.router.intake.params import Constraint, Schema
from baton.router.schemas.enforceable import enforceable

# At most one space, and only after a separator: a model that likes blank space cannot fill its answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_LARGE_CHARACTERS = 2**15  # a longer grammar starts in tier 1
_PENDING_GRAMMARS = 256  # different ones that wait for their check, of the small and of the large
_CHECK_SECONDS = 300.0
_TOKEN_ID = re.compile(r"<\[\d+\]>")  # in Lark


class GrammarChecker:
    def __init__(self) -> None:
        # Whether a grammar compiles does not depend on the vocabulary, so the router need not index the model's.
        self._pool = GrammarPool(lambda: Vocabulary(tokenizer_json=None, size=0))
        self._pending: list[Counter[Source]] = [Counter(), Counter()]  # by the tier in which they started

    def close(self) -> None:
        self._pool.stop()

    async def check(self, constraint: Constraint) -> int:
        """Returns the tier that the grammar needs. Cancelling this cancels the work."""
        source = for_byte_vocabulary(constraint.source)
        first_tier = 1 if len(source.text) > _LARGE_CHARACTERS else 0
        pending = self._pending[first_tier]
        if source not in pending and len(pending) >= _PENDING_GRAMMARS:
            raise OverloadedError(f"{_PENDING_GRAMMARS} grammars are already waiting to be compiled.")
        cursor = self._pool.open(source, tier=first_tier)
        pending[source] += 1
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await asyncio.wrap_future(cursor.mask)  # the first mask finds a grammar that nothing can match
        except TimeoutError:
            raise UnavailableError(f"The server was too busy to compile {constraint.field} in time.") from None
        except GrammarError as error:
            raise RequestError(f"{constraint.field} cannot be compiled: {error}", constraint.field) from None
        except WorkersLostError as error:
            raise RequestError(str(error), status=500) from None
        finally:
            self._pool.close(cursor)
            pending[source] -= 1
            if not pending[source]:
                del pending[source]
        return cursor.tier


def for_byte_vocabulary(source: Source) -> Source:
    """Without the ids of the model's own tokens, which the router's check does not know."""
    return Source("lark", _TOKEN_ID.sub("<[0]>", source.text)) if source.syntax == "lark" else source


def quote(text: str) -> str:
    """A Lark literal."""
    return msgspec.json.encode(text).decode().replace("\x7f", "\\u007f")


def json_rule(schema: Schema, field: str) -> str:
    """The right side of a Lark rule that matches JSON of this schema."""
    return "%json " + msgspec.json.encode({**enforceable(schema, field), "x-guidance": _LAYOUT}).decode()


def from_lark(lark: str, field: str) -> Constraint:
    """Its first rule must be `start`."""
    _check_size(lark.encode(), field)
    return Constraint(Source("lark", lark), field)


def as_rule(constraint: Constraint, name: str) -> str:
    """Lark in which the rule `name` matches what the constraint does."""
    source = constraint.source
    if source.syntax == "regex":
        return f"{name}: %pattern {quote(source.text)}"
    return name + source.text.removeprefix("start")


def from_schema(schema: Schema | str, field: str) -> Constraint:
    loaded: Any = load_json(schema.encode(), field, field) if isinstance(schema, str) else schema
    if not isinstance(loaded, dict):
        raise RequestError(f"{field} must be a JSON schema object.", field)
    check_schemas([loaded], field)
    return from_lark(f"start: {json_rule(loaded, field)}", field)


def from_regex(regex: str, field: str) -> Constraint:
    _check_size(regex.encode(), field)
    return Constraint(Source("regex", regex), field)


def from_choice(options: list[str], field: str) -> Constraint:
    if not options:
        raise RequestError(f"{field} must not be empty.", field)
    _check_size(msgspec.json.encode(options), field)  # before they are quoted one by one
    return from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(quote, options)), field)


def only_one(constraints: dict[str, Constraint | None]) -> Constraint | None:
    """The one constraint that a request's fields ask for, if any."""
    fields = [field for field, constraint in constraints.items() if constraint is not None]
    if len(fields) > 1:
        raise RequestError(f"{fields[0]} and {fields[1]} cannot be used together.", fields[1])
    return constraints[fields[0]] if fields else None


def check_schemas(schemas: list[Schema], field: str) -> None:
    """Refuse schemas that are too large, before `json_rule` spends time on them."""
    _check_size(msgspec.json.encode(schemas), field)


def _check_size(text: bytes, field: str) -> None:
    if len(text) > limits.GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than {limits.GRAMMAR_BYTES} bytes.", field)
