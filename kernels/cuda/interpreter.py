"""Adjusts Triton's interpreter, which runs the kernels on a CPU. None of this is imported beside a GPU.

Triton has no setting for these three things, so this is where Baton replaces some of its private parts.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter


@cache
def adjust_interpreter() -> None:
    builder = interpreter.interpreter_builder
    builder.create_dot = _dot
    # It works out whether each integer operation overflows, and then ignores the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language on every call of a function, which takes a third of its time.
    patch_language, patched_modules = interpreter._patch_lang, set()

    def patch_language_once(function: Any) -> SimpleNamespace:
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_language_once


def _dot(left: Any, right: Any, total: Any, *_: object) -> Any:
    """Adds in the order of the inputs. NumPy's BLAS, unlike a GPU, rounds a row according to its place in the tile."""
    operands = (np.ascontiguousarray(_numbers(each), total.data.dtype) for each in (left, right))
    return interpreter.TensorHandle(np.einsum("ik,kj->ij", *operands) + total.data, total.dtype.scalar)


def _numbers(operand: Any) -> Any:
    """It keeps FP8 as bytes."""
    if operand.dtype.is_fp8():
        return torch.tensor(operand.data).view(torch.float8_e4m3fn).float().numpy()
    return operand.data
