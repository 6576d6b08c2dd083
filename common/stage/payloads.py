"""Readies payloads for their transport: in pinned host memory for ZeroMQ, and otherwise on the device."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from baton.common.tiers.store import Rows

ROW_WORDS = 4096
SLICE_ROWS = 256
"""Rows that are folded at a time. Their products take 8 MiB."""


class Payloads:
    def __init__(self, device: torch.device, *, through_host: bool) -> None:
        self._through_host = through_host
        keys = bytearray(hashlib.shake_128(b"baton").digest(8 * ROW_WORDS))
        self._keys = (torch.frombuffer(keys, dtype=torch.int64) | 1).to(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def hand_over(self, tensor: Tensor) -> Tensor:
        """A tensor that the current stream is still computing, in the form that the mailbox wants."""
        if self._stream is None or not self._through_host:
            return tensor
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        torch.cuda.current_stream(tensor.device).synchronize()
        return pinned

    def hand_over_piece(self, kv: Tensor) -> Tensor:
        """The same, for a tensor whose `checksum_input` may be asked for."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(kv.device))
        return self.hand_over(kv)

    def hand_over_rows(self, rows: Tensor) -> Callable[[], Rows]:
        """For a tier. A GPU copies them out beside the steps that follow, and only the tier's thread waits for it."""
        if self._stream is None:
            return rows.numpy
        pinned = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True)
        self._stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(self._stream):
            pinned.copy_(rows, non_blocking=True)
        rows.record_stream(self._stream)
        copied = self._stream.record_event()

        def wait() -> Rows:
            copied.synchronize()
            return pinned.numpy()

        return wait

    def checksum_input(self, kv: Tensor) -> memoryview:
        """The bytes to hash, of a piece that was handed over or received. A GPU folds it to a 2,048th."""
        if self._stream is None:
            if self._through_host:
                return kv.reshape(-1).view(torch.uint8).numpy().data
            return self._fold(kv).numpy().data
        # Apart from compute, so that checking a received piece does not wait for the steps in flight.
        with torch.cuda.stream(self._stream):
            return self._fold(kv).cpu().numpy().data

    def _fold(self, kv: Tensor) -> Tensor:
        """Each row of 32-bit words times odd 64-bit keys, summed with wrap-around: any one wrong word shows."""
        words = kv.reshape(-1).view(torch.int32)
        whole = len(words) // ROW_WORDS * ROW_WORDS
        slices = *torch.split(words[:whole].view(-1, ROW_WORDS), SLICE_ROWS), words[None, whole:]
        # A piece in pinned memory goes to the GPU for this, a slice at a time. That is faster than a CPU's hash.
        near = (rows.to(self._keys.device, non_blocking=True) for rows in slices)
        return torch.cat([(rows * self._keys[: rows.shape[1]]).sum(1) for rows in near])
