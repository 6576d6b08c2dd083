"""Tools as a request offers them, and what a reader must know about them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.router.intake.params import Schema
from baton.router.parsing.signature import Signature, read_signature

# Python's $ also matches before a last newline, and JSON Schema has no \Z.
Name = Annotated[str, Meta(pattern=r'^[^\x00-\x20"\\]+$(?!\n)', max_length=256)]


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: Annotated[Any, Meta(description="If true, every call of it fits `parameters`.")] = None

    def arguments_schema(self) -> Schema:
        return {**(self.parameters or {"properties": {}}), "type": "object"}

    def signature(self) -> Signature:
        return read_signature(self.parameters or {})


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


def for_template(function: Function) -> dict[str, Any]:
    """`strict` is left out: it is addressed to the server, not to the model."""
    return {"type": "function", "function": msgspec.to_builtins(msgspec.structs.replace(function, strict=None))}
