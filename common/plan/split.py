"""Divides a model's layers among a pipeline's stages, so that the slowest stage is as fast as it can be.

A layer costs the bytes of weights that one token passes through. On a GPU's decode stage it costs those that a
full step reads, with tokens spread evenly over the experts.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from baton.common.messages import Range


def split_by_cost(costs: Sequence[int], stages: int) -> list[Range]:
    """Runs of at least one layer each, as even as the slowest allows. A spare layer goes to a later stage."""
    before = [0, *accumulate(costs)]

    def fewest_stages(limit: int) -> list[int]:
        """For each count of layers from the first: the stages that they need, if none may cost more than `limit`."""
        needed, start = [0, 1], 0
        for end in range(2, len(before)):
            full = before[end] - before[start] > limit
            needed.append(needed[-1] + full)
            if full:
                start = end - 1
        return needed

    limits = range(max(costs), before[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: fewest_stages(limit)[-1] <= stages)]
    needed = fewest_stages(limit)

    runs: list[Range] = []
    end = len(costs)
    for earlier in reversed(range(1, stages)):
        starts = [at for at in range(earlier, end) if needed[at] <= earlier and before[end] - before[at] <= limit]
        # The latest start that still gives this stage its even share of what is left, or else the earliest.
        start = max((at for at in starts if before[at] * (earlier + 1) <= before[end] * earlier), default=starts[0])
        runs.append((start, end))
        end = start
    return [(0, end), *reversed(runs)]
