# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""What a matmul's results pass through, and a gate by a sigmoid. They compute in float32 and round when they store."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gate import ALPHA, LIMIT, Gate

WIDTH = 1024


@triton.jit
def gated(
    y, result,
    FEATURES: tl.constexpr, WIDTH: tl.constexpr, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """GATE is the gate's name. GELU's tanh form is x times the sigmoid of a cubic."""
    row = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = features < FEATURES
    if GATE == "RELU_SQUARED":
        x = tl.load(y + row * FEATURES + features, mask=real).to(tl.float32)
        activated = tl.where(x < 0, 0.0, x * x)
    else:
        gate = tl.load(y + row * 2 * FEATURES + features, mask=real).to(tl.float32)
        up = tl.load(y + (row * 2 + 1) * FEATURES + features, mask=real).to(tl.float32)
        argument = gate
        if GATE == "GELU_TANH":
            argument = gate * (1.59576912 + 0.0713548163 * (gate * gate))
        if GATE == "CLAMPED_SILU":  # by comparisons, which keep a NaN
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
            argument = gate * ALPHA
        activated = gate * tl.sigmoid(argument) * up
    tl.store(result + row * FEATURES + features, activated, mask=real)


@triton.jit
def times_sigmoid(x, gates, FEATURES: tl.constexpr, GATES: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = features < FEATURES
    gate = tl.load(gates + row * GATES + features // (FEATURES // GATES), mask=real).to(tl.float32)
    at = x + row * FEATURES + features
    tl.store(at, tl.load(at, mask=real).to(tl.float32) * tl.sigmoid(gate), mask=real)


def apply_gate(y: Tensor, gate: Gate) -> Tensor:
    if gate == Gate.NONE:
        return y
    count, features = y.shape
    if gate.paired:
        features //= 2
    result = y.new_empty(count, features)
    gated[count, triton.cdiv(features, WIDTH)](
        y, result, FEATURES=features, WIDTH=WIDTH, GATE=gate.name, ALPHA=ALPHA, LIMIT=LIMIT
    )
    return result


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    count, features = x.shape
    times_sigmoid[count, triton.cdiv(features, WIDTH)](x, gates, FEATURES=features, GATES=gates.shape[1], WIDTH=WIDTH)
    return x
