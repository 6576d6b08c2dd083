"""Takes numbers from the host to a stage's device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(numbers: Sequence[int] | NDArray[np.integer], device: torch.device, dtype: type = np.int64) -> Tensor:
    """Does not wait for the work that the device already has."""
    tensor = torch.from_numpy(np.asarray(numbers, dtype))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_rows(matrix: NDArray[np.int32], device: torch.device) -> Sequence[Tensor]:
    """One copy takes them all to a GPU. A CPU needs none, and NumPy makes views faster than torch."""
    if device.type == "cpu":
        return [torch.from_numpy(matrix[row]) for row in range(len(matrix))]
    return upload(matrix, device, np.int32).unbind()


def take_rows(x: Tensor, rows: list[int]) -> Tensor:
    """`rows` rise."""
    if not rows:
        return x[:0]
    if len(rows) == x.shape[0]:
        return x
    if rows[-1] - rows[0] == len(rows) - 1:
        return x[rows[0] : rows[-1] + 1]
    return x.index_select(0, upload(rows, x.device))  # copies whole rows, where indexing goes number by number
