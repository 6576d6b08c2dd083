"""What a grammar may cost. docs/reference/limits.md states these limits.

A tier affects only speed. Tier 0 holds about 300 ordinary schemas at once; with more running, it keeps rebuilding them.
The time to compile optional properties grows with the square of their number, and 10,000 take about 10 s.
"""

import msgspec

MIB = 1 << 20

_FORK_SERVER_BYTES = 32 * MIB  # Python and llguidance
_INDEX_BYTES_PER_TOKEN = 1024  # llguidance's index of the vocabulary, which the workers share


class Tier(msgspec.Struct, frozen=True):
    """The limits of one worker. A grammar that passes them moves to the next tier, or is refused after the last."""

    cpu_seconds: float  # for one job
    memory_bytes: int  # for all that the worker holds
    niceness: int
    frozen_seconds: float  # by the clock: a worker that has not answered by then is replaced


TIERS = (
    Tier(cpu_seconds=0.1, memory_bytes=96 * MIB, niceness=0, frozen_seconds=10),
    Tier(cpu_seconds=2, memory_bytes=96 * MIB, niceness=5, frozen_seconds=60),
    Tier(cpu_seconds=60, memory_bytes=192 * MIB, niceness=5, frozen_seconds=1200),
)


def pool_bytes(vocab_size: int) -> int:
    """The most host memory that the processes of one pool use together."""
    workers = sum(tier.memory_bytes for tier in TIERS)
    return _FORK_SERVER_BYTES + _INDEX_BYTES_PER_TOKEN * vocab_size + workers
