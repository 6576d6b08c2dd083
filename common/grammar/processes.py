"""The pool's ends of its fork server and its workers. A lost process raises `OSError` or `EOFError`."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from msgspec import msgpack

from baton.common.children import socket_pair
from baton.common.grammar.protocol import Fork, Kill, Outcome, Progress, Round, Vocabulary
from baton.common.grammar.tiers import Tier

_FORK_SERVER_SECONDS = 120.0  # enough to index any vocabulary on a busy machine
_POLL_SECONDS = 0.05
_OUTCOMES = msgpack.Decoder(list[Outcome])


class ForkServer:
    """Makes a worker in a millisecond or two. It ends when its socket closes, and its workers die with it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._lock = threading.Lock()
        self._socket, theirs = socket_pair(_FORK_SERVER_SECONDS)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.common.grammar.worker"],
                stdin=theirs.fileno(),
                env=os.environ | {"RUST_BACKTRACE": "0"},  # or an abort first reads the library's symbols
                process_group=0,  # Ctrl-C is for the server, which may still have requests to finish
            )
        if problem := self._ask(vocabulary):
            self.close()
            raise OSError(problem)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, tier: Tier, descriptors: list[int]) -> int:
        pid = self._ask(Fork(tier), descriptors)
        assert isinstance(pid, int)
        return pid

    def kill(self, pid: int) -> int:
        code = self._ask(Kill(pid))
        assert isinstance(code, int)
        return code

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with self._lock:
            self._connection.close()
            self._socket.close()

    def _ask(self, message: Vocabulary | Fork | Kill, descriptors: list[int] | None = None) -> object:
        try:
            with self._lock:
                self._connection.send_bytes(msgpack.encode(message))
                if descriptors:
                    socket.send_fds(self._socket, [b"\0"], descriptors)
                return msgpack.decode(self._connection.recv_bytes())
        except (OSError, EOFError):
            self.close()  # a late answer would be taken for the next one's
            raise


class Worker:
    def __init__(self, fork_server: ForkServer, tier: Tier) -> None:
        self._fork_server = fork_server
        self._tier = tier
        ours, theirs = socket_pair(tier.frozen_seconds)
        with ours, theirs, open(os.memfd_create("baton-grammar"), "r+b") as shared:
            shared.truncate(Progress.BYTES)
            self.progress = Progress(shared.fileno())
            self._pid = fork_server.fork(tier, [theirs.fileno(), shared.fileno()])
            self._connection = Connection(ours.detach())

    def run(self, round_: Round, abandoned: Callable[[], bool]) -> list[Outcome] | None:
        """None if `abandoned` came true before the answer."""
        deadline = time.monotonic() + self._tier.frozen_seconds
        self._connection.send_bytes(msgpack.encode(round_))
        while not self._connection.poll(_POLL_SECONDS):
            if abandoned():
                return None
            if time.monotonic() > deadline:
                raise TimeoutError
        return _OUTCOMES.decode(self._connection.recv_bytes())

    def kill(self) -> int | None:
        """Returns the exit code, which tells of an earlier death, or None if the fork server is lost too."""
        try:
            return self._fork_server.kill(self._pid)
        except (OSError, EOFError):
            return None
        finally:
            self._connection.close()
