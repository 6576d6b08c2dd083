"""Chooses a kernel set. Only the chosen one is imported."""

import os
from collections.abc import Set
from importlib.util import find_spec

import torch

from baton.kernels.arithmetic import Arithmetic
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.cuda.scratch import HEAD_SIZES
from baton.kernels.program import KernelSet
from baton.kernels.reference.kernels import ReferenceKernels

OLDEST_GPU = (8, 0)


class KernelsUnavailableError(Exception):
    """The message says why the set that was asked for by name cannot run."""


def select_kernels(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_sizes: Set[int],
    *,
    threads: int,
    share: CoreShare | None,
    arithmetic: Arithmetic = "float32",
    deterministic: bool = False,
    fall_back: bool = False,
) -> KernelSet:
    """`dtype` is that of a GPU's activations; a CPU's are float32.

    With `fall_back`, the reference takes the place of a set that cannot run.
    """
    if device.type == "cpu":
        dtype = torch.float32
    if name != "reference":
        try:
            _check_head_sizes(head_sizes)
            if name == "native":
                return _native(threads, share, arithmetic)
            return _triton(device, dtype, deterministic)
        except KernelsUnavailableError:
            if not fall_back:
                raise
    return ReferenceKernels(device, dtype)


def _check_head_sizes(sizes: Set[int]) -> None:
    for size in sorted(sizes):
        if size not in HEAD_SIZES:
            rule = f"a multiple of {HEAD_SIZES.step} up to {HEAD_SIZES[-1]}"
            raise KernelsUnavailableError(f"the model's head size, {size}, is not {rule}")


def _native(threads: int, share: CoreShare | None, arithmetic: Arithmetic) -> KernelSet:
    from baton.kernels.cpu.kernels import NativeKernels, available

    if not available():
        raise KernelsUnavailableError("on a stage's host, Baton was installed without a C++ compiler")
    return NativeKernels(threads, share=share, arithmetic=arithmetic)


def _triton(device: torch.device, dtype: torch.dtype, deterministic: bool) -> KernelSet:
    if find_spec("triton") is None:
        raise KernelsUnavailableError("the triton package is not installed")
    if device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise KernelsUnavailableError("on a CPU they run only with TRITON_INTERPRET=1")
    else:
        _check_gpu(device)
    from baton.kernels.cuda.deterministic import DeterministicKernels
    from baton.kernels.cuda.kernels import TritonKernels

    return DeterministicKernels(device, dtype) if deterministic else TritonKernels(device, dtype)


def _check_gpu(device: torch.device) -> None:
    import triton

    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        raise KernelsUnavailableError(f"the GPU's compute capability, {capability[0]}.{capability[1]}, is below 8.0")
    try:
        triton.runtime.driver.active.get_current_target()  # the first use builds a C module
    except Exception as error:  # the compiler's, the loader's or an assertion
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:120]
        raise KernelsUnavailableError(
            f"Triton needs a C compiler, Python's headers and libcuda.so.1, and did not start ({cause})"
        ) from None
