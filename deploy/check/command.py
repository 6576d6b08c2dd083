"""Runs the checks in order. After a failure, the next check gets new processes."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from baton.common.errors import UserError
from baton.deploy.check.checks import CHECKS, Cards, Check, cure_for, driver
from baton.deploy.check.processes import CardProcess, CheckError
from baton.deploy.cluster.ray_session import local_gpus


def check(device: str, checks: Sequence[Check] = CHECKS) -> None:
    gpus = [] if device == "cpu" else visible_gpus()
    if device == "cuda" and not gpus:
        raise UserError("No NVIDIA GPU was found; install its driver, and in a container pass --gpus all.")
    if not gpus:
        print("Checking the CPU, with two processes for two GPUs and gloo for NCCL.")
    remaining, failed = list(checks), []
    with tempfile.TemporaryDirectory(prefix="baton-check-") as folder:
        while remaining:
            with open_cards(gpus, Path(folder)) as cards:
                while remaining and _passes(remaining[0], cards):
                    del remaining[0]
            if remaining:
                failed.append(remaining.pop(0))
                if failed[-1].run is driver:  # every other check needs it
                    break
    if failed:
        raise UserError(f"These checks failed: {', '.join(each.name for each in failed)}.")
    print("All checks passed.")


def _passes(check: Check, cards: Cards) -> bool:
    print(check.name, flush=True)
    try:
        for finding in check.run(cards):
            print(f"  {finding}", flush=True)
    except CheckError as error:
        print(f"  FAILED: {error}\n  Cure: {cure_for(check, str(error))}", flush=True)
        return False
    return True


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name each."""
    count = local_gpus()
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",")[:count]]
    return [str(index) for index in range(count)]


@contextmanager
def open_cards(gpus: list[str], folder: Path, on_cpu: int = 2) -> Iterator[Cards]:
    """A process for each GPU and a second on the first, or without any, `on_cpu` of them."""
    places: list[tuple[str, str | None]] = [(f"GPU {gpu}", gpu) for gpu in gpus]
    if gpus:
        places.append((f"GPU {gpus[0]}'s second process", gpus[0]))
    places = places or [(f"process {number}", None) for number in range(on_cpu)]
    secret = secrets.token_hex(32)
    with ExitStack() as stack:
        cards = [stack.enter_context(closing(CardProcess(name, gpu, folder, secret))) for name, gpu in places]
        yield Cards(cards, devices=len(gpus) or len(cards), cuda=bool(gpus))
