"""A stage's end of one child process: a thread that makes one call at a time, and kills a child that hangs."""

import logging
import mmap
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from msgspec import msgpack

from baton.common.children import socket_pair
from baton.common.tiers.folder.child import Answer, Beat, Call
from baton.common.tiers.folder.files import Folder

log = logging.getLogger(__name__)

Result = TypeVar("Result")

HUNG_SECONDS = 10.0
"""A child that finishes no file for this long is killed. Calls then fail at once for as long again."""

_WARNING_SECONDS = 60.0
_REPLIES = msgpack.Decoder(Answer | Beat)


class FolderError(Exception):
    """The child is well, and the file system has refused."""


class Child:
    """A lost one raises OSError or EOFError, and a hung one BlockingIOError."""

    def __init__(self, folder: Folder, buffer_bytes: int, hung_seconds: float) -> None:
        ours, theirs = socket_pair(hung_seconds)
        # A buffer of its own, since one that was killed inside a read may yet finish it.
        with ours, theirs, open(os.memfd_create("baton-folder"), "r+b") as shared:
            shared.truncate(buffer_bytes)
            self.buffer = np.frombuffer(mmap.mmap(shared.fileno(), 0), np.uint8)
            descriptors = theirs.fileno(), shared.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.common.tiers.folder.child", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C is for the server, which still has blocks to write
            )
            self._connection = Connection(ours.detach())
        self._unsent = [msgpack.encode(folder)]

    def ask(self, call: Call) -> Answer:
        messages, self._unsent = [*self._unsent, msgpack.encode(call)], []
        for message in messages:
            self._connection.send_bytes(message)
        while True:
            reply: Answer | Beat = _REPLIES.decode(self._connection.recv_bytes())
            if isinstance(reply, Beat):
                continue
            if reply.error:
                raise FolderError(reply.error)
            return reply

    def kill(self) -> None:
        """Does not wait: a process that is inside a hung disk's driver ends only once that lets go."""
        self.process.kill()
        self._connection.close()


class Lane:
    """Its queue is bounded by the scheduler, which limits what is in flight."""

    def __init__(self, folder: Folder, buffer_bytes: int, hung_seconds: float = HUNG_SECONDS) -> None:
        self._folder = folder
        self._buffer_bytes = buffer_bytes
        self._hung_seconds = hung_seconds
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._child: Child | None = None
        self._hung: Child | None = None  # until it has ended, so that a dead disk does not collect processes
        self._rests_until = 0.0
        self._next_warning = 0.0
        self._thread = threading.Thread(target=self._run, name="baton-folder", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[Child], Result], done: Callable[[Result], None], failure: Result) -> None:
        """`done` gets the job's result, or `failure`. The job runs a second time if its child dies."""
        self._jobs.put(lambda: done(self._try(job, failure)))

    def close(self) -> None:
        """Waits for the jobs so far."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or its blocks would stay in memory until the next one
        if self._child:
            self._child.kill()
            self._child.process.wait()

    def _try(self, job: Callable[[Child], Result], failure: Result) -> Result:
        if self._hung and (self._hung.process.poll() is None or time.monotonic() < self._rests_until):
            return failure
        self._hung = None
        for _ in range(2):
            try:
                self._child = self._child or Child(self._folder, self._buffer_bytes, self._hung_seconds)
                return job(self._child)
            except FolderError as error:
                self._warn(str(error))
                break
            except BlockingIOError:
                self._warn(f"The disk has not answered for {self._hung_seconds:g} s")
                self._hung = self._drop_child()
                self._rests_until = time.monotonic() + self._hung_seconds
                break
            except (OSError, EOFError) as error:
                self._warn(f"Its process was lost ({error!r})")
                self._drop_child()
            except Exception:  # such as a GPU's failure, which the step loop deals with
                log.exception("A call to --kv-cache-dir failed")
                break
        return failure

    def _drop_child(self) -> Child | None:
        child, self._child = self._child, None
        if child:
            child.kill()
        return child

    def _warn(self, cause: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("Cannot use --kv-cache-dir %s for now: %s. Prompts are computed.", self._folder.path, cause)
