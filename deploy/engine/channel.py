"""What an engine and its Ray driver say to each other, over a socket pair that only they hold."""

import logging
import pickle
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.common.checkpoints.tokenizer import Exported
from baton.common.messages import Role
from baton.common.options import ResolvedOptions
from baton.common.runtime.actor import StageActor
from baton.common.transfer.credentials import Credentials

Actors = Mapping[Role, type[StageActor]]
"""Other processes import these classes by name."""


@dataclass(frozen=True)
class ClusterAccess:
    """What a router needs to know of the cluster that it has joined."""

    router: int  # its own number
    options: ResolvedOptions
    credentials: Credentials
    checkpoint: PinnedCheckpoint
    has_folder: bool  # this host has the checkpoint's small files, in its folder
    tokenizer: Exported | None = None  # if another router has already built it
    head_address: str = ""  # Ray's


class Request(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    number: int
    result: Any
    error: Exception | None


class Output(NamedTuple):
    """A line of progress, or text that was printed: by a download, or by a stage, whose output Ray relays."""

    to: Literal["progress", "stdout", "stderr"]
    text: str


class Saved(NamedTuple):
    """For the engine to keep, in case it must replace the driver. With None, it forgets that name."""

    name: str
    data: bytes | None


Message = Request | Reply | Output | Saved | logging.LogRecord


class Channel:
    """Any thread may send, and one reads."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._sending = threading.RLock()

    def send(self, message: Message) -> None:
        """To a peer that has gone, it sends nothing. The reader is the one who notices that."""
        data = pickle.dumps(message)
        with self._sending, suppress(OSError):
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def __iter__(self) -> Iterator[Message]:
        """Ends when the peer hangs up or dies, even in the middle of a message."""
        with self._socket.makefile("rb") as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                yield pickle.load(stream)

    def hang_up(self) -> None:
        """Unlike closing, this reaches the peer even if a forked process has a copy of the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
