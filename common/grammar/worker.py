"""The fork server, which indexes the vocabulary once, and the workers that it forks.

A worker does not police itself. The kernel ends it when a job passes its tier's limits:
SIGPROF for processor time, SIGABRT for memory and SIGSEGV for the stack.
"""

import os
import resource
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from llguidance import LLTokenizer
from msgspec import msgpack

from baton.common.children import die_with_parent
from baton.common.grammar.matchers import Matchers, index_vocabulary
from baton.common.grammar.protocol import ROUND_SECONDS, Fork, Kill, Outcome, Progress, Round, Vocabulary
from baton.common.grammar.tiers import MIB, Tier

_STACK_BYTES = 16 * MIB


def serve_forks(control: socket.socket) -> None:
    """Raises `EOFError` once the pool's process has closed the socket, or died."""
    pool = Connection(os.dup(control.fileno()))
    try:
        tokenizer = index_vocabulary(msgpack.decode(pool.recv_bytes(), type=Vocabulary))
    except (ValueError, KeyError, TypeError) as error:
        pool.send_bytes(msgpack.encode(f"llguidance cannot use the tokenizer: {error}"))
        return
    pool.send_bytes(msgpack.encode(None))

    while True:
        match msgpack.decode(pool.recv_bytes(), type=Fork | Kill):
            case Fork(tier):
                _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
                parent = os.getpid()
                answer = os.fork()
                if answer == 0:
                    pool.close()
                    control.close()
                    _become_worker(parent, tokenizer, tier, *descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
            case Kill(pid):
                os.kill(pid, signal.SIGKILL)
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        pool.send_bytes(msgpack.encode(answer))


def _become_worker(parent: int, tokenizer: LLTokenizer, tier: Tier, connection: int, progress: int) -> NoReturn:
    try:
        die_with_parent()
        if os.getppid() == parent:  # or else it died before that call
            _confine(tier)
            _serve_rounds(Matchers(tokenizer), tier, Connection(connection), Progress(progress))
    except MemoryError:
        os.abort()  # as Rust does
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _confine(tier: Tier) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _lower_limit(resource.RLIMIT_AS, mapped + tier.memory_bytes)
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    os.nice(tier.niceness)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Rust's last words are no news for the log. Python's would be.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _lower_limit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


def _serve_rounds(matchers: Matchers, tier: Tier, pool: Connection, progress: Progress) -> None:
    decoder = msgpack.Decoder(Round)
    while True:
        round_ = decoder.decode(pool.recv_bytes())
        matchers.forget(round_.forget_cursors, round_.forget_grammars)
        outcomes: list[Outcome] = []
        spent = 0.0
        for job in round_.jobs:
            progress.start(job.cursor)
            signal.setitimer(signal.ITIMER_PROF, tier.cpu_seconds)
            began = time.thread_time()
            result = matchers.run(job)
            seconds = time.thread_time() - began
            signal.setitimer(signal.ITIMER_PROF, 0)
            progress.finish()
            if outcomes:  # the first job may be costly, and the cheap ones still get their round
                spent += seconds
            outcomes.append(Outcome(result, seconds))
            if spent > ROUND_SECONDS:
                break
        pool.send_bytes(msgpack.encode(outcomes))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve_forks(socket.socket(fileno=sys.stdin.fileno()))
