"""Times the links between stages, and the sums over ranks, with the processes of `baton check`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from baton.common.errors import UserError
from baton.deploy.check.checks import Cards
from baton.deploy.check.command import open_cards
from baton.deploy.check.processes import CheckError, call_together
from baton.deploy.sizing.profile import Link

_ROUNDS = 5


def time_links(gpus: list[str], widths: list[int], advance: Callable[[], None]) -> tuple[Link, dict[int, Link]]:
    """The link between the first two devices, and the sums at each of the widths above 1."""
    with _cards(gpus, on_cpu=max(2, *widths)) as cards:
        link = _time_link(cards, "torch" if len(gpus) > 1 else "zmq")
        advance()
        sums = {}
        for width in widths:
            if width > 1:
                sums[width] = _time_sums(cards, width)
                advance()
        return link, sums


@contextmanager
def _cards(gpus: list[str], on_cpu: int) -> Iterator[Cards]:
    try:
        with TemporaryDirectory(prefix="baton-profile-") as folder, open_cards(gpus, Path(folder), on_cpu) as cards:
            yield cards
    except CheckError as error:
        raise UserError(f"The links could not be timed ({error}); `baton check` says what to do.") from None


def _time_link(cards: Cards, transport: str) -> Link:
    near, far = cards.processes[:2]
    near_shard, far_shard = call_together([(near, "open_mailbox"), (far, "open_mailbox")])
    near.call("open_link", far_shard, transport)
    far.call("open_link", near_shard, "zmq")
    round_trip, _ = call_together([(near, "ping", far_shard), (far, "echo", near_shard)])
    rates = [call_together([(far, "receive_bulk"), (near, "send_bulk", far_shard)])[0] for _ in range(_ROUNDS)]
    return Link(round_trip / 2, median(rates))


def _time_sums(cards: Cards, width: int) -> Link:
    ranks = cards.processes[:width]
    address = ranks[0].call("host_ranks")
    rates = call_together([(card, "join_ranks", address, rank, width) for rank, card in enumerate(ranks)])
    seconds = call_together([(card, "time_small_sums") for card in ranks])
    return Link(max(seconds), min(rates))
