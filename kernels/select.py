"""Chooses a kernel set. Only the chosen one is imported."""

from importlib.util import find_spec

import torch

from baton.kernels.cpu.cores import CoreShare
from baton.kernels.interface import Kernels
from baton.kernels.reference.kernels import ReferenceKernels

HEAD_SIZES = range(16, 257, 16)
"""Of the native and Triton kernels. The reference takes any."""


class KernelsUnavailableError(Exception):
    """The message says why the set that was asked for by name cannot run."""


def select_kernels(
    name: str, device: torch.device, dtype: torch.dtype, head_size: int, *, threads: int, share: CoreShare | None
) -> Kernels:
    """`dtype` is that of a GPU's activations; a CPU's are float32. Only "auto" falls back to the reference."""
    if name != "reference":
        try:
            if head_size not in HEAD_SIZES:
                raise KernelsUnavailableError(f"the model's head size, {head_size}, is not a multiple of 16 up to 256")
            return _native(threads, share) if device.type == "cpu" else _triton(device, dtype)
        except KernelsUnavailableError:
            if name != "auto":
                raise
    return ReferenceKernels(device, torch.float32 if device.type == "cpu" else dtype)


def _native(threads: int, share: CoreShare | None) -> Kernels:
    from baton.kernels.cpu.kernels import NativeKernels, available

    if not available():
        raise KernelsUnavailableError("Baton was installed without a C++ compiler, so they were not built")
    return NativeKernels(threads, share=share)


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    if find_spec("triton") is None:
        raise KernelsUnavailableError("the triton package is not installed")
    from baton.kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, dtype)
