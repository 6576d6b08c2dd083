"""Each kind of attention at a published model's shape, on Baton's kernels. `libraries.py` runs the same cases."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from baton.kernels.interface import RowPlace, SnapshotPlace
from baton.kernels.latent import LatentHeads, Rotation
from baton.kernels.recurrence import Recurrence
from benchmarks.gpu.card import PAGE, Card
from benchmarks.gpu.jobs import Measurements, Settings
from benchmarks.harness import synthetic


class Paged(NamedTuple):
    """A whole prompt, or one query for each sequence."""

    sequences: int
    queries: int
    context: int


class Latent(NamedTuple):
    sequences: int
    queries: int
    context: int
    heads: int = 16  # DeepSeek V3's, on one of 8 ranks
    rank: int = 512
    size: int = 128
    rotary: int = 64

    @property
    def scale(self) -> float:
        return (self.size + self.rotary) ** -0.5


class Recurrent(NamedTuple):
    sequences: int
    tokens: int
    groups: int
    shape: Recurrence


Call = Callable[[], object]


def paged_cases(card: Card) -> dict[str, Paged]:
    sizes = card.sizes
    return {
        "paged chunk": Paged(1, sizes.chunk, sizes.chunk),
        "paged streams": Paged(sizes.streams, 1, sizes.context),
        "paged long": Paged(1, 1, sizes.streams * sizes.context),
    }


def latent_cases(card: Card) -> dict[str, Latent]:
    sizes, shape = card.sizes, () if card.device.type == "cuda" else (2, 32, 16, 16)
    return {
        "latent chunk": Latent(1, sizes.chunk, sizes.chunk, *shape),
        "latent streams": Latent(sizes.streams, 1, 4 * sizes.context, *shape),
    }


def recurrent_cases(card: Card) -> dict[str, Recurrent]:
    """At the shapes of Qwen3.5-27B and Nemotron 3 Nano."""
    shapes = {"delta": (16, Recurrence(3, 128, 128, True)), "mamba": (8, Recurrence(8, 128, 64, False))}
    if card.device.type != "cuda":
        shapes = {name: (1, Recurrence(2, 16, 16, shape.delta_rule)) for name, (_, shape) in shapes.items()}
    steps = {"chunk": (1, card.sizes.chunk), "streams": (card.sizes.streams, 1)}
    return {f"{name} {step}": Recurrent(*steps[step], *shapes[name]) for name in shapes for step in steps}


def timed(card: Card, cases: Mapping[str, tuple], prepare: Callable[..., Call], library: str = "") -> Measurements:
    """`prepare(card, case)` gives the call that is timed."""
    for name, case in cases.items():
        yield f"{library} {name}".strip(), lambda case=case: card.seconds(prepare(card, case), graph=True)


def _scattered(card: Card, case: Paged | Latent) -> tuple[list[list[int]], object]:
    tables = synthetic.scattered_blocks([case.context] * case.sequences, PAGE)
    return tables, synthetic.batch([(case.queries, case.context)] * case.sequences, tables, PAGE, card.device)


def _paged(card: Card, case: Paged) -> Call:
    config, kernels, (tables, batch) = card.sizes.dense, card.kernels, _scattered(card, case)
    shape = PAGE, config.kv_heads, config.head_size, kernels.dtype
    pool = synthetic.filled_pool(kernels, 1, [case.context] * case.sequences, tables, *shape)
    queries = card.random(case.sequences * case.queries, config.heads * config.head_size)
    return partial(kernels.attention, queries, 0, pool, 0, batch)


def _latent(card: Card, case: Latent) -> Call:
    tables, batch = _scattered(card, case)
    rows = RowPlace(0, card.random(1 + sum(map(len, tables)), PAGE, case.rank + case.rotary))
    matrices = card.random(case.heads, case.rank, case.size) / 16, card.random(case.heads, case.size, case.rank)
    weights = {"matrices": matrices, "table": synthetic.rope_table(case.rotary, card.device, case.context)}
    heads = LatentHeads("matrices", Rotation("table", case.size, interleaved=True), case.scale, 0)
    queries = card.random(case.sequences * case.queries, case.heads * (case.size + case.rotary))
    return partial(card.kernels.latent_attention, heads, queries, weights, rows, batch)


def _recurrent(card: Card, case: Recurrent) -> Call:
    """Each sequence goes on from a state that it keeps in a page of its own."""
    shape, groups, rows = case.shape, case.groups, case.sequences * case.tokens
    state_floats = groups * shape.tiles * shape.tile_floats
    pages = torch.zeros(case.sequences, state_floats + groups * shape.tile_floats, device=card.device)
    offsets = torch.arange(0, pages.shape[1], shape.tile_floats, dtype=torch.int32, device=card.device)
    where = torch.stack([torch.zeros_like(offsets), offsets], 1).split(groups * shape.tiles)
    states, pending = (SnapshotPlace(0, pages, each.view(groups, -1, 2)) for each in where)
    context, tables = case.tokens + 1, [[page] for page in range(case.sequences)]
    batch = synthetic.batch([(case.tokens, context)] * case.sequences, tables, context, card.device)
    x, controls = card.random(rows, groups * shape.inputs), card.random(rows, groups * shape.controls)
    weights = -torch.rand(3, groups * shape.heads, device=card.device)
    return partial(card.kernels.recur, x, controls, weights, shape, states, pending, batch)


def ours(settings: Settings) -> Measurements:
    card = Card(settings)
    yield from timed(card, paged_cases(card), _paged)
    yield from timed(card, latent_cases(card), _latent)
    yield from timed(card, recurrent_cases(card), _recurrent)
