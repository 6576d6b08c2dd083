"""Temperature, top-k, top-p and min-p, and the draw from what they leave.

Probabilities become integer weights, whose sums are exact in any order. Each filter is a threshold, so tokens
that tie at its edge stay together. A token therefore depends on its own row and one uniform number alone.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from baton.common.messages import Sampling
from baton.common.stage.softmax import softmax
from baton.decode.sampling.arrays import DeviceArrays

_BITS = 48  # of a weight and of a uniform number: float64 then keeps `uniform * total` below `total`
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30  # its inverse is still above zero in float32, so a masked logit stays -inf
_KEY = struct.Struct("<qqq")


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1


def with_temperature(arrays: DeviceArrays, logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Overwrites `logits` with those of the distribution before any filter. A greedy row is not scaled."""
    inverses = [1.0 if is_greedy(sampling) else _inverse_temperature(sampling) for sampling in samplings]
    logits.sub_(logits.amax(dim=1, keepdim=True))
    return logits.mul_(arrays.upload(np.array(inverses, np.float32)).unsqueeze(1))


def _inverse_temperature(sampling: Sampling) -> float:
    return 1 / min(sampling.temperature, _MAX_TEMPERATURE)


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else."""
    digest = xxhash.xxh3_64_intdigest(_KEY.pack(seed, choice, position))
    return (digest >> (64 - _BITS)) / (1 << _BITS)


def draw_tokens(arrays: DeviceArrays, logits: Tensor, samplings: Sequence[Sampling], uniforms: list[float]) -> Tensor:
    """One token for each row of `logits`, which is overwritten. A row of NaN or -inf gets an arbitrary one."""
    vocab_size = logits.shape[1]
    settings = [
        [_inverse_temperature(sampling) for sampling in samplings],
        [sampling.top_p for sampling in samplings],
        [sampling.min_p for sampling in samplings],
        uniforms,
    ]
    inverse_temperature, top_p, min_p, fraction = arrays.upload(np.array(settings, np.float64)).unsqueeze(2)

    top_k = [sampling.top_k if sampling.top_k < vocab_size else 0 for sampling in samplings]
    if any(top_k):
        _keep_top_k(arrays, logits, top_k)
    logits.sub_(logits.amax(dim=1, keepdim=True))
    logits.mul_(inverse_temperature.float())
    # softmax works row by row, whereas an elementwise exp may round differently in a vector's tail.
    masses = softmax(logits).mul_(1 << _BITS)
    weights = masses.long()

    thresholds = []
    if any(sampling.top_p < 1 for sampling in samplings):
        total = weights.sum(dim=1, keepdim=True)
        thresholds.append(_top_p_threshold(arrays, masses, total, top_p))
    if any(sampling.min_p for sampling in samplings):
        thresholds.append(masses.amax(dim=1, keepdim=True) * min_p.float())
    for threshold in thresholds:
        weights.mul_(masses >= threshold)

    cumulative = arrays.cumsum(weights)
    target = (cumulative[:, -1:] * fraction).long()
    tokens = torch.searchsorted(cumulative, target, right=True).squeeze(1)
    return tokens.clamp_(max=vocab_size - 1)


def _keep_top_k(arrays: DeviceArrays, logits: Tensor, top_k: list[int]) -> None:
    """A row whose `top_k` is 0 keeps every token."""
    last = arrays.upload(np.array(top_k, np.int64)[:, None] - 1)
    threshold = arrays.top_values(logits, max(top_k)).gather(1, last.clamp(min=0))
    threshold.masked_fill_(last < 0, -torch.inf)
    logits.masked_fill_(logits < threshold, -torch.inf)


def _top_p_threshold(arrays: DeviceArrays, masses: Tensor, total: Tensor, top_p: Tensor) -> Tensor:
    """The mass of the token with which the likeliest tokens first reach `top_p` of the total."""
    vocab_size = masses.shape[1]
    disabled = top_p >= 1
    needed = (total * top_p).ceil_().long().masked_fill_(disabled, 0)
    for count in (arrays.top_p_candidates(vocab_size), vocab_size):
        likeliest = arrays.top_values(masses, count)
        last = torch.searchsorted(arrays.cumsum(likeliest.long()), needed)
        if count == vocab_size or arrays.known_true(last < count):
            break
    threshold = likeliest.gather(1, last.clamp_(max=count - 1))
    return threshold.masked_fill_(disabled, 0)
