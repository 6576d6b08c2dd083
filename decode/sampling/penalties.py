"""Changes to single logits: penalties, `logit_bias`, and the ban on stop tokens before `min_tokens`."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.common.messages import Open, Sampling
from baton.common.tokens import Tokens
from baton.decode.sampling.arrays import DeviceArrays

_MAX_LOGIT = 1e37  # an extreme penalty must leave differences of logits finite in float32


def bans_stop_tokens(sampling: Sampling) -> bool:
    """With a grammar the mask decides, since only it knows whether any other token is left."""
    return bool(sampling.min_tokens and sampling.stop_token_ids and sampling.grammar is None)


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1.0
        or sampling.logit_bias
        or bans_stop_tokens(sampling)
    )


class Penalties:
    """One request's table of the tokens whose logits change: each is scaled for repetition, then shifted."""

    def __init__(self, opened: Open) -> None:
        self._sampling = sampling = opened.sampling
        self._first_stop_position = opened.prompt_length + sampling.min_tokens
        self._bias = dict(sampling.logit_bias)
        self._counts: Counter[int] = Counter()
        # The repetition penalty counts the prompt too, unlike the other two. All its choices share that array.
        self._prompt = Tokens.copy_of(opened.tokens, opened.prompt_length).prompt
        self._in_prompt = self._prompt.distinct if sampling.repetition_penalty != 1.0 else array("i")
        self._with_slots = array("q")  # the places in it of the tokens that have a slot
        self._slots: dict[int, int] = {}
        self._tokens = array("q")
        self._scales = array("d")
        self._shifts = array("d")
        for token, bias in self._bias.items():
            self._shifts[self._slot(token)] = bias
        self._stop_slots: list[int] = []
        if bans_stop_tokens(sampling):
            self._stop_slots = [self._slot(token) for token in sampling.stop_token_ids]
        for token in opened.tokens[opened.prompt_length :]:
            self.add(token)

    def add(self, token: int) -> None:
        """Count an output token."""
        sampling = self._sampling
        if sampling.reads_history:
            self._counts[token] += 1
            slot = self._slot(token)
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._scales[slot] = sampling.repetition_penalty
            self._shifts[slot] = self._bias.get(token, 0.0) - penalty

    def after(self, tokens: Sequence[int]) -> "Penalties":
        """A copy that has counted those output tokens too."""
        later = copy(self)
        later._counts, later._slots, later._with_slots = copy(self._counts), copy(self._slots), copy(self._with_slots)
        later._tokens, later._scales, later._shifts = copy(self._tokens), copy(self._scales), copy(self._shifts)
        for token in tokens:
            later.add(token)
        return later

    def table(self, position: int) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
        """Distinct tokens, with their scales and their shifts."""
        shifts = np.array(self._shifts)
        if self._stop_slots and position < self._first_stop_position:
            shifts[self._stop_slots] = -np.inf
        if not self._in_prompt:
            return np.array(self._tokens), np.array(self._scales), shifts
        others = np.delete(np.frombuffer(self._in_prompt, np.int32), np.array(self._with_slots))
        scales = np.concatenate([self._scales, np.full(len(others), self._sampling.repetition_penalty)])
        return np.concatenate([self._tokens, others]), scales, np.concatenate([shifts, np.zeros(len(others))])

    def _slot(self, token: int) -> int:
        slot = self._slots.setdefault(token, len(self._tokens))
        if slot == len(self._tokens):
            self._tokens.append(token)
            self._scales.append(1.0)
            self._shifts.append(0.0)
            place = bisect_left(self._in_prompt, token)
            if token in self._in_prompt[place : place + 1]:
                self._with_slots.append(place)
                self._scales[slot] = self._sampling.repetition_penalty
        return slot


def apply_penalties(arrays: DeviceArrays, logits: Tensor, entries: Sequence[tuple[int, Penalties, int]]) -> None:
    """Change `logits` in place. Each entry is a row, its penalties and the position being drawn."""
    tables = [penalties.table(position) for _, penalties, position in entries]
    tokens, scales, shifts = zip(*tables, strict=True)
    rows = np.repeat([row for row, _, _ in entries], [len(row_tokens) for row_tokens in tokens])
    index = (arrays.upload(rows), arrays.upload(np.concatenate(tokens)))
    scale = arrays.upload(np.concatenate(scales))
    shift = arrays.upload(np.concatenate(shifts))
    values = logits[index].double()
    scaled = torch.where(values > 0, values / scale, values * scale)
    shifted = scaled.clamp_(-_MAX_LOGIT, _MAX_LOGIT).add_(shift)
    logits.index_put_(index, shifted.float())
