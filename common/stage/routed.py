"""Reports each token's experts, for the requests that ask.

A mixture keeps its choices as rows of every token, so they reach decode with the KV, from any pipeline or cache. Here
rank 0 of each stage reads its layers' rows after a step and passes them on, and the last gives them to the samples.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from baton.common import messages as m
from baton.common.stage.model import Model


class RoutedExperts:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._prompt_lengths: dict[int, int] = {}  # of the requests that ask

    def begin(self, begin: m.Open) -> None:
        if begin.sampling.routed_experts:
            self._prompt_lengths[begin.request] = begin.prompt_length

    def end(self, request: int) -> None:
        self._prompt_lengths.pop(request, None)

    def after_step(self, works: Sequence[m.Work], earlier: Sequence[m.Routed]) -> tuple[m.Routed, ...]:
        """`earlier` is what the stage before this one returned."""
        if not self._prompt_lengths:
            return ()
        before = {each.sample: each.rows for each in earlier}
        routed = []
        for sample, work in enumerate(work for work in works if work.sample):
            if work.request not in self._prompt_lengths:
                continue
            start, end = work.known_end - 1, work.start + len(work.tokens)
            if work.known_end == self._prompt_lengths[work.request]:  # the first token brings the whole prompt's
                start = 0
            parts = before.get(sample, b""), self._model.read_routed_experts(work.request, start, end)
            rows = np.hstack([np.frombuffer(part, np.uint8).reshape(end - start, -1) for part in parts])
            routed.append(m.Routed(sample, rows.tobytes(), rows.shape[1], work.drafted))
        return tuple(routed)


def with_routed_experts(samples: tuple[m.Sample, ...], routed: Sequence[m.Routed]) -> tuple[m.Sample, ...]:
    """Each draw gets the rows up to that of the token which it follows."""
    result = list(samples)
    for each in routed:
        last = samples[each.sample]
        draws = []
        start, end = 0, len(each.rows) - each.drafted * each.row_bytes
        for draw in (*last.accepted, last):
            draws.append(replace(draw, routed_experts=each.rows[start:end]))
            start, end = end, end + each.row_bytes
        result[each.sample] = replace(draws[-1], accepted=tuple(draws[:-1]))
    return tuple(result)
