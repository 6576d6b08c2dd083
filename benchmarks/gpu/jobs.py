"""Runs each job in a process of its own, so that a fault on the device, a leak or a hang costs no other job."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gpu.table import Figure, Missing, Table
from benchmarks.gpu.targets import Job
from benchmarks.servers import process_family, send_signal

JOB_SHARE = 0.25
"""The most that one job may take of the whole time."""

STOP_SECONDS = 10
"""For a job to stop its server. As much again is kept for this process to end."""

REASON_CHARACTERS = 160

Measurements = Generator[tuple[str, Callable[[], float | str]], None, None]


class Settings(NamedTuple):
    layers: int
    scratch: Path  # a folder that all the jobs share

    @property
    def is_rehearsal(self) -> bool:
        return os.environ.get("TRITON_INTERPRET") == "1"


class UnavailableError(Exception):
    """This machine cannot run the measurement."""


def run_jobs(jobs: Sequence[Job], settings: Settings, table: Table, deadline: float) -> None:
    """If the first job fails, none can run. `deadline` is on `time.monotonic`."""
    longest = JOB_SHARE * (deadline - time.monotonic())
    for job in jobs:
        table.begin(job)
        seconds = min(longest, deadline - 2 * STOP_SECONDS - time.monotonic())
        if seconds > 0:
            cause = _run(job, settings, table, seconds)
        else:
            cause = Missing(f"no time was left; run --only {job.name}")
        table.end(job, cause)
        if cause and job is jobs[0]:
            return


def _run(job: Job, settings: Settings, table: Table, seconds: float) -> Missing | None:
    """Returns what ended it early."""
    end, (receiver, sender) = time.monotonic() + seconds, multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(job, settings, sender))
    worker.start()
    sender.close()
    try:
        while (left := end - time.monotonic()) > 0 and receiver.poll(left):
            name, figure = receiver.recv()
            if name is None:
                return figure
            table.add(name, figure)
        return Missing(f"it was stopped after {seconds:.0f} s")
    except EOFError:
        return Missing("its process died")
    finally:
        family = process_family(psutil.Process(worker.pid))
        worker.terminate()
        worker.join(STOP_SECONDS)
        send_signal(family, signal.SIGKILL)
        worker.join(1)  # so that the next job finds the card's memory free
        receiver.close()


def _work(job: Job, settings: Settings, sender: Connection) -> None:
    """Sends each figure under its name, and then the cause of an early end, or None, under no name."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which stops a server
    os.dup2(2, 1)  # only the table goes to the standard output

    def measure_all() -> None:
        with closing(pkgutil.resolve_name(job.function)(settings)) as measurements:
            for name, measure in measurements:
                sender.send((name, _attempt(measure)))
                del measure  # it may hold a model, which must leave the card before the job builds its next

    sender.send((None, _attempt(measure_all)))


def _attempt(measure: Callable[[], Figure | None]) -> Figure | None:
    try:
        return measure()
    except UnavailableError as error:
        return Missing(str(error), is_failure=False)
    except Exception as error:
        traceback.print_exc()
        return Missing(f"{type(error).__name__}: {error}"[:REASON_CHARACTERS])
