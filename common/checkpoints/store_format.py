"""The layout of a host's store of weights, for processes that have no torch too. `store.py` says what it is for.

    file:   end of the last whole record | record | record | ...
    record: key, lengths | description | tensors

A record counts only once the file's first field covers it, so a writer may die at any moment. If a trainer has sent
the weights, the first record holds them as they came, and stands in for a checkpoint's files.
"""

import struct

ALIGNMENT = 64  # of tensors: a cache line
END = struct.Struct("Q")
HEADER = struct.Struct("16sQQ")  # the key's digest, then the bytes of the description and of the tensors
FIRST_RECORD = ALIGNMENT
RECEIVED_START = FIRST_RECORD + ALIGNMENT


def round_up(number: int, unit: int) -> int:
    return number + -number % unit


def head_for_received(end: int) -> bytes:
    """The file's bytes before `RECEIVED_START`, for received tensors that lie from there to `end`."""
    header = HEADER.pack(b"received", 0, end - RECEIVED_START)
    return (END.pack(end).ljust(FIRST_RECORD, b"\0") + header).ljust(RECEIVED_START, b"\0")
