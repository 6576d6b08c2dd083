"""Reads a trace in Mooncake's format: one JSON object on each line, for one request."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from baton.common.errors import UserError

BLOCK_TOKENS = 512
MOST_TOKENS = 1 << 24  # of a prompt, or of an answer
MOST_ROWS = 2_000_000
_LONGEST_LINE = 1 << 20


class TraceRow(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]  # in milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
    hash_ids: tuple[int, ...] = ()  # one for each block of the prompt; without any, it shares nothing

    def __post_init__(self) -> None:
        if self.hash_ids and len(self.hash_ids) * BLOCK_TOKENS < self.input_length:
            raise ValueError(f"its hash_ids, one for each {BLOCK_TOKENS} tokens, do not cover its input_length")


def read_trace(path: Path) -> Iterator[TraceRow]:
    """In the file's order. Blocks are numbered anew from 1, and a row without `hash_ids` gets blocks of its own."""
    numbers: dict[int | tuple[int, int], int] = {}
    for count, row in enumerate(_rows(path), 1):
        if count > MOST_ROWS:
            raise UserError(f"{path} has more than {MOST_ROWS:,} requests; give a part of it.")
        blocks = range(-(-row.input_length // BLOCK_TOKENS))
        names = [row.hash_ids[block] if row.hash_ids else (count, block) for block in blocks]
        yield msgspec.structs.replace(row, hash_ids=tuple(numbers.setdefault(name, len(numbers) + 1) for name in names))


def _rows(path: Path) -> Iterator[TraceRow]:
    decoder = msgspec.json.Decoder(TraceRow, strict=False)  # a spreadsheet's export has its numbers in quotes
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                try:
                    if line.strip():
                        yield decoder.decode(line)
                except (ValueError, RecursionError) as error:
                    raise UserError(
                        f"Line {number} of {path} is not a trace row: {error}. Each line should be one JSON object, "
                        "with timestamp (in milliseconds), input_length and output_length."
                    ) from None
    except OSError as error:
        raise UserError(f"Could not read the trace {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"The trace {path} is not UTF-8 text; save it as that.") from None
