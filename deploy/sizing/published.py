"""A profile that is worked out from a card's data sheet, for those who have yet to get the card."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix
from baton.common.models.shard import tp_obstacle
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import shard_of
from baton.deploy.sizing import profile as p
from baton.deploy.sizing.kinds import (
    Need,
    Series,
    StepShape,
    chunk_series,
    kinds_of,
    matrix_need,
    state_need,
    stream_series,
)

# These are assumptions: no card has been timed against them.
ARITHMETIC_SHARE = 0.5
MEMORY_SHARE = 0.75
_LINK_SHARE = 0.6
_LAUNCH_SECONDS = 3e-6
_SUM_SECONDS = 15e-6
_MESSAGE_SECONDS = 200e-6
_MOST_LINK_RATE = 25e9  # two stages may be on different hosts
_PYTHON = p.PythonSpeed(step_seconds=100e-6, row_seconds=12e-6)
_BATCH = p.Curve(0, [1, 256], [200e-6, 800e-6])


class Card(NamedTuple):
    """As NVIDIA publishes them. Quantized weights are multiplied in 16 bits too."""

    name: str
    gigabytes: int
    teraflops: float  # in 16 bits, without sparsity
    memory_rate: float  # in GB/s
    link_rate: float  # in GB/s, one way: NVLink, or else PCIe


CARDS = (
    Card("A10", 24, 125, 600, 32),
    Card("A100-40GB", 40, 312, 1555, 300),
    Card("A100", 80, 312, 2039, 300),
    Card("L4", 24, 121, 300, 32),
    Card("L40S", 48, 362, 864, 32),
    Card("RTX-4090", 24, 165, 1008, 32),
    Card("H100", 80, 989, 3350, 450),
    Card("H200", 141, 989, 4800, 450),
    Card("B200", 180, 2250, 7700, 900),
)
USUAL_CARD = "H100"


def card_named(name: str) -> Card:
    def plain(text: str) -> str:
        return re.sub(r"nvidia|sxm\d?|[\W_]", "", text.lower())

    for card in CARDS:
        if plain(name) in (plain(card.name), plain(f"{card.name}{card.gigabytes}GB")):
            return card
    names = ", ".join(card.name for card in CARDS)
    raise UserError(f"There are no published rates for the card {name!r}; name one of {names}, or give --profile.")


def published_profile(card: Card, config: ModelConfig, options: ResolvedOptions, widths: list[int]) -> p.Profile:
    return p.Profile(
        version=p.VERSION,
        model=config.model_type,
        shape=p.ModelShape.of(config),
        settings=p.settings_of(options),
        device=p.Device("cuda", card.name, card.gigabytes * 10**9, cores=1),
        ranks=[_rank_times(card, config, options, tp) for tp in widths if not tp_obstacle(config, tp)],
        link=p.Link(_MESSAGE_SECONDS, min(_LINK_SHARE * card.link_rate * 1e9, _MOST_LINK_RATE)),
        python=_PYTHON,
    )


def _rank_times(card: Card, config: ModelConfig, options: ResolvedOptions, tp: int) -> p.RankTimes:
    wide = options.model_copy(update={"decode_tp": tp})
    shard = shard_of(config, wide, "decode", (0, config.layers), rank=tp - 1)
    chunks = chunk_series(options.chunked_prefill_size, options.context_length)
    streams = stream_series(options.max_running_requests, options.context_length)
    kinds = []
    for layers in kinds_of(config):
        curve = partial(_curve, partial(_layer_seconds, card, shard.layers[layers[0]], options))
        kinds.append(p.KindTimes(layers, list(map(curve, chunks)), list(map(curve, streams))))
    assert shard.head
    head = _curve(partial(_head_seconds, card, shard.head, options), streams[0])
    copies = MEMORY_SHARE * card.memory_rate * 1e9 / 3  # a read, a write and a checksum
    # In a ring, each rank sends all but its own part, twice.
    sums = p.Link(_SUM_SECONDS, _LINK_SHARE * card.link_rate * 1e9 * tp / (2 * (tp - 1))) if tp > 1 else None
    return p.RankTimes(tp, kinds, head, _BATCH, copies, copies, sums)


def _curve(seconds: Callable[[StepShape], float], series: Series) -> p.Curve:
    return p.Curve(series[0].start, [step.rows for step in series], list(map(seconds, series)))


def _layer_seconds(card: Card, layer: Layer, options: ResolvedOptions, step: StepShape) -> float:
    needs = matrix_need(layer, step, options), state_need(layer, step, options)
    return sum(_seconds(card, need) for need in needs) + len(layer.operations) * _LAUNCH_SECONDS


def _head_seconds(card: Card, head: Matrix, options: ResolvedOptions, step: StepShape) -> float:
    outputs, inputs = head.shape
    return _seconds(card, Need(2 * step.rows * outputs * inputs, head.nbytes(options.dtype))) + _LAUNCH_SECONDS


def _seconds(card: Card, need: Need) -> float:
    arithmetic = need.flops / (ARITHMETIC_SHARE * card.teraflops * 1e12)
    return max(arithmetic, need.nbytes / (MEMORY_SHARE * card.memory_rate * 1e9))
