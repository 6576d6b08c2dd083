"""The few array operations that the sampler does differently on a GPU and on a CPU. Both give the same answers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SLICE_LOGITS = 1 << 19
"""A slice of rows needs under 64 bytes of scratch for each logit, so this many stay within 32 MiB."""

_FEW_TOKENS = 256
_HISTOGRAM_VOCABULARY = 30_000
"""Top-p's histogram has about this many bins, so a smaller vocabulary is sorted."""

PackedBits = NDArray[np.uint8]
"""One bit for each token, lowest first."""

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS_OF_BYTE, np.inf, -np.inf).astype(np.float32)
"""For each byte of a mask, the most that its eight logits may be."""


class Fence(NamedTuple):
    wait: Callable[[], None]
    is_passed: Callable[[], bool]


_PASSED = Fence(lambda: None, lambda: True)


class DeviceArrays:
    """Plain torch, for any device. Nothing here waits for the device, except a fence's `wait`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def slice_rows(self, max_rows: int, vocab_size: int) -> int:
        # Launches cost more than arithmetic here, and a quarter of the rows needs at most 4 times the logits.
        return max(max_rows // 4, SLICE_LOGITS // vocab_size, 1)

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """A copy in pinned host memory, which may be read once a later `fence` has been waited for."""
        return tensor.to("cpu", non_blocking=True)

    def fence(self) -> Fence:
        """Behind all the work queued so far."""
        if self.device.type != "cuda":
            return _PASSED
        event: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return Fence(event.synchronize, event.query)

    def mask(self, logits: Tensor, allowed: Mapping[int, PackedBits]) -> None:
        """In each row that `allowed` names, set the logits of all other tokens to -inf."""
        index = self.upload(np.array(list(allowed), np.int64))
        mask_bytes = self.upload(np.stack(list(allowed.values())))
        ceilings = self.upload(_CEILINGS)[mask_bytes.long()].flatten(1)[:, : logits.shape[1]]
        logits.index_copy_(0, index, torch.minimum(logits.index_select(0, index), ceilings))

    def finite(self, rows: Tensor) -> Tensor:
        low, high = torch.aminmax(rows, dim=1)
        return low.isfinite() & high.isfinite()

    def argmax(self, rows: Tensor) -> Tensor:
        """The first of each row's largest values."""
        return rows.argmax(dim=1)

    def argmax_and_finite(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Needs no scratch, however many rows there are."""
        return self.argmax(rows), self.finite(rows)

    def top_values(self, rows: Tensor, count: int) -> Tensor:
        """Each row's `count` largest values, in falling order. Values alone leave no tie to break."""
        if count == rows.shape[1]:
            return rows.sort(dim=1, descending=True).values
        return rows.topk(count, dim=1).values

    def cumsum(self, rows: Tensor) -> Tensor:
        """Running sums along each int64 row, in place. Whatever a row holds, wrap-around keeps it from the others."""
        first = rows[:, :1].clone()
        rows.view(-1).cumsum_(0)  # a GPU scans one long vector with all its cores, but a row with only one
        return rows.sub_(rows[:, :1] - first)

    def known_true(self, conditions: Tensor) -> bool:
        """Whether all conditions are known to hold, without waiting to find out."""
        return False

    def top_p_candidates(self, vocab_size: int) -> tuple[int, ...]:
        """How many of the likeliest tokens to sort, in turn. If none of those will do, a histogram is made."""
        return (vocab_size,) if vocab_size < _HISTOGRAM_VOCABULARY else ()


class HostArrays(DeviceArrays):
    """On a CPU, NumPy searches and sorts several times faster than torch, and looking at a result costs nothing."""

    def slice_rows(self, max_rows: int, vocab_size: int) -> int:
        return max(SLICE_LOGITS // vocab_size, 1)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor

    def mask(self, logits: Tensor, allowed: Mapping[int, PackedBits]) -> None:
        rows = logits.numpy()
        for row, mask_bytes in allowed.items():
            ceilings = _CEILINGS.take(mask_bytes, axis=0).ravel()[: rows.shape[1]]
            np.minimum(rows[row], ceilings, out=rows[row])

    def finite(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.isfinite(rows.numpy()).all(axis=1))

    def argmax(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(rows.numpy().argmax(axis=1))

    def argmax_and_finite(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Row by row, so that each leaves memory once. Both searches stop at a NaN."""
        tokens, finite = [], []
        for row in rows.numpy():
            token = row.argmax()
            tokens.append(token)
            finite.append(math.isfinite(row[token]) and math.isfinite(row[row.argmin()]))
        return torch.from_numpy(np.array(tokens, np.int64)), torch.from_numpy(np.array(finite, np.bool_))

    def top_values(self, rows: Tensor, count: int) -> Tensor:
        if count <= _FEW_TOKENS:
            return rows.topk(count, dim=1).values
        descending = np.sort(rows.numpy(), axis=1)[:, ::-1]
        return torch.from_numpy(descending[:, :count].copy())

    def cumsum(self, rows: Tensor) -> Tensor:
        return rows.cumsum_(dim=1)

    def known_true(self, conditions: Tensor) -> bool:
        return bool(conditions.all())

    def top_p_candidates(self, vocab_size: int) -> tuple[int, ...]:
        return min(vocab_size, _FEW_TOKENS), vocab_size
