"""The cases of `benchmarks.compare`: which weights get which workload, and Baton's target in each."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.common.errors import UserError

PEERS = ("llama.cpp", "vllm", "zentorch", "pace")
"""zentorch is vLLM with AMD's plugin of that name."""
OURS = ("baton", "colocated")
TOKENS_PER_TRACE_REQUEST = 250
"""The trace arrives at llama.cpp's prefill rate divided by this, so that its load follows the machine."""


@dataclass(frozen=True)
class Weights:
    """One model at one width. Its name chooses all of its cases."""

    name: str
    model: str  # small, large or moe
    label: str = ""
    gguf_type: str = "F16"  # llama.cpp's weights of the same width; F16 is BF16 where the processor has that
    copy_format: str | None = None  # Baton serves a copy of the checkpoint in this format
    baton_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """A line of the table. `target` bounds the ratio of Baton's figure to the better peer's."""

    label: str
    target: float | None
    target_with_bfloat16: float | None = None  # where it differs: those instructions make the peers faster
    figure: str = "tokens_per_s"
    lower_is_better: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    weights: Weights
    workload: str
    rows: tuple[Row, ...]
    peers: tuple[str, ...] = PEERS

    def servers(self, chosen: Sequence[str]) -> list[str]:
        return [server for server in (*self.peers, *OURS) if server in chosen]


def _larger(
    weights: Weights,
    prefill: float | None = None,
    stream: float | None = None,
    chats: float | None = None,
    *,
    prefill_with_bfloat16: float | None = None,
    peers: tuple[str, ...] = ("llama.cpp",),
) -> list[Case]:
    """The two cases of a larger model, with the targets of their three rows."""
    prompt_rows = (
        Row(f"{weights.label}: prefill of 512, tokens/s", prefill, prefill_with_bfloat16),
        Row(f"{weights.label}: one stream after it, tokens/s", stream, figure="stream_tokens_per_s"),
    )
    chat_row = Row(f"{weights.label}: eight chats, tokens/s", chats)
    return [
        Case(f"{weights.name}-prefill", weights, "prompt", prompt_rows, peers),
        Case(f"{weights.name}-chats", weights, "chats", (chat_row,), peers),
    ]


SMALL = Weights("small", "small")
_INT8 = ("--quantization", "int8")
_INT4 = ("--quantization", "int4")
_INTERFERENCE_ROWS = (
    Row("Longest pause while long prompts arrive, s", 1 / 70, 1 / 25, "worst_stall_s", lower_is_better=True),
    Row("Those prompts' first token, s", 1.0, figure="long_first_token_s", lower_is_better=True),
    Row("Those prompts that met a stream, of 2", None, figure="overlapping_prompts"),
)
_LONG_ROWS = (
    Row("A prompt of 7,680 tokens, tokens/s", 2.6),
    Row("One stream after it, tokens/s", 2.8, figure="stream_tokens_per_s"),
)

# They run in this order. The trace needs llama.cpp's prefill, and cases that share a server are neighbours.
CASES = (
    Case("prefill", SMALL, "prefill", (Row("Prefill, tokens/s", 2.1, 1.5),)),
    Case("single", SMALL, "single", (Row("One stream, tokens/s", 1.6, 1.3),)),
    Case("batch", SMALL, "batch", (Row("16 streams, tokens/s", 2.5, 1.8),)),
    Case("interference", SMALL, "interference", _INTERFERENCE_ROWS),
    Case("long", SMALL, "long", _LONG_ROWS),
    Case("trace", SMALL, "trace", ()),
    Case("text", SMALL, "text", (Row("Real text with each lookup drafter, tokens/s", 2.6),), ("llama.cpp",)),
    *_larger(Weights("large", "large", "16 bits"), 1.8, 1.7, 2.0, prefill_with_bfloat16=1.0, peers=PEERS),
    *_larger(Weights("fp8", "large", "FP8 beside Q8_0", "Q8_0", copy_format="fp8-block"), 2.0, 1.6, 2.0),
    *_larger(Weights("int8", "large", "int8 beside Q8_0", "Q8_0", baton_flags=_INT8), 2.0, 1.6, 2.0),
    *_larger(Weights("awq", "large", "AWQ beside Q4_0", "Q4_0", copy_format="awq"), 1.7, 1.8, 2.0),
    *_larger(Weights("int4", "large", "int4 beside Q4_0", "Q4_0", baton_flags=_INT4), 1.7, 1.8, 2.0),
    *_larger(Weights("moe", "moe", "16 bits"), 2.8, 1.7, 2.8),
    *_larger(Weights("moe-int8", "moe", "int8 beside Q8_0", "Q8_0", baton_flags=_INT8)),
    *_larger(Weights("moe-int4", "moe", "int4 beside Q4_0", "Q4_0", baton_flags=_INT4)),
)


def named(names: Sequence[str]) -> list[Case]:
    """The cases that have one of these names, or whose weights do."""
    known = dict.fromkeys(name for case in CASES for name in (case.weights.name, case.name))
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"There is no case {', '.join(unknown)}. The names are {', '.join(known)}.")
    return [case for case in CASES if case.name in names or case.weights.name in names]


def heats(cases: Sequence[Case]) -> list[list[Case]]:
    """Cases that ask the same of llama.cpp run together, so that it is timed once for all of them.

    A heat has one width, which bounds the servers that are in memory at once.
    """
    by_width: dict[tuple[str, str], dict[str, list[Case]]] = {}
    for case in cases:
        by_workload = by_width.setdefault((case.weights.model, case.weights.gguf_type), {})
        by_workload.setdefault(case.workload, []).append(case)
    return [heat for by_workload in by_width.values() for heat in by_workload.values()]
