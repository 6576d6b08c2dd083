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
