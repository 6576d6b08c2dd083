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

_BITS_OF_ONE = 0x3F800000  # in float32. A smaller mass has no weight.
_DIGIT = 15  # two such digits span the bits of all greater masses
_OUTER_BINS = 1024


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
        kept = [k for k, sampling in zip(top_k, samplings, strict=True) if sampling.top_p < 1]
        thresholds.append(_top_p_threshold(arrays, masses, weights, top_p, max(kept) if all(kept) else 0))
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


def _top_p_threshold(arrays: DeviceArrays, masses: Tensor, weights: Tensor, top_p: Tensor, top_k: int) -> Tensor:
    """The mass of the token with which the likeliest tokens first reach `top_p` of the total.

    With a `top_k`, any token that has weight is among that many of the likeliest, or ties with the last of them.
    """
    vocab_size = masses.shape[1]
    disabled = top_p >= 1
    total = weights.sum(dim=1, keepdim=True)
    needed = (total * top_p).ceil_().long().clamp_(min=1).masked_fill_(disabled, 1)
    for count in (top_k,) if top_k else arrays.top_p_candidates(vocab_size):
        likeliest = arrays.top_values(masses, count)
        last = torch.searchsorted(arrays.cumsum(likeliest.long()), needed)
        if count in (top_k, vocab_size) or arrays.known_true(last < count):
            threshold = likeliest.gather(1, last.clamp_(max=count - 1))
            break
    else:
        threshold = _lightest_kept(arrays, masses, weights, dropped=total - needed)
    return threshold.masked_fill_(disabled, 0)


def _lightest_kept(arrays: DeviceArrays, masses: Tensor, weights: Tensor, dropped: Tensor) -> Tensor:
    """The mass with which the least likely tokens first weigh more than `dropped`.

    Positive floats rise as their bits do, so a histogram of the weights finds each digit of those bits, without a sort.
    Tokens outside its range spread over many bins at either end, since additions to one bin wait for each other.
    """
    rows, vocab_size = masses.shape
    bits = masses.view(torch.int32)
    below = torch.arange(vocab_size, dtype=torch.int32, device=masses.device) % _OUTER_BINS
    above = below + (_OUTER_BINS + (1 << _DIGIT))
    found = bits.new_full((rows, 1), _BITS_OF_ONE)
    for shift in (_DIGIT, 0):
        found -= _OUTER_BINS << shift  # where the first bin starts
        bins = (bits - found).bitwise_right_shift_(shift).clamp_(below, above).long()
        histogram = weights.new_zeros(rows, (1 << _DIGIT) + 2 * _OUTER_BINS).scatter_add_(1, bins, weights)
        found += torch.searchsorted(arrays.cumsum(histogram), dropped, right=True, out_int32=True) << shift
    return found.view(torch.float32)
