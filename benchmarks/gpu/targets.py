"""What is measured, in what order, and what each figure is held against. Every figure is a time."""

from collections.abc import Collection
from typing import NamedTuple


class Target(NamedTuple):
    """Met if the baseline's time, divided by the figure's, is at least `least`."""

    label: str
    figure: str
    baseline: str
    least: float


class Job(NamedTuple):
    name: str
    function: str  # takes the settings, and yields the name of each figure with a call that measures it
    targets: tuple[Target, ...] = ()  # whose last figure it gives
    needs: tuple[str, ...] = ()  # the jobs that give their others


STREAMS = {"one": "1 stream", "many": "32 streams"}
PAGED = {
    "paged chunk": "Attention, a chunk of 2,048",
    "paged streams": "Attention, 32 streams at 1,024",
    "paged long": "Attention, 1 stream at 32,768",
}
LATENT = {"latent chunk": "Latent attention, a chunk of 2,048", "latent streams": "Latent attention, 32 at 4,096"}
RECURRENT = {
    "delta chunk": "Gated DeltaNet, a chunk of 2,048",
    "delta streams": "Gated DeltaNet, 32 streams",
    "mamba chunk": "Mamba 2, a chunk of 2,048",
    "mamba streams": "Mamba 2, 32 streams",
}


def _at_the_limits(model: str) -> list[Target]:
    steps = {key: f"decode, {streams}, beside the bandwidth" for key, streams in STREAMS.items()}
    steps["prefill"] = "prefill of 2,048, beside the matmul rate"
    return [
        Target(f"{model.title()}: {label}", f"{model} {step}", f"{model} {step} limit", 0.85)
        for step, label in steps.items()
    ]


def _beside(library: str, cases: dict[str, str]) -> tuple[Target, ...]:
    return tuple(Target(f"{label}, beside {library}", case, f"{library} {case}", 1) for case, label in cases.items())


def _served(label: str, figure: str, baseline: str, least: float) -> list[Target]:
    return [Target(f"{label}, {name}", f"{figure} {key}", f"{baseline} {key}", least) for key, name in STREAMS.items()]


def _job(name: str, function: str, *targets: Target, needs: tuple[str, ...] = ()) -> Job:
    return Job(name, f"benchmarks.gpu.{function}", targets, needs)


JOBS = (
    _job("card", "card:describe"),
    _job(
        "dense",
        "steps:dense",
        *_at_the_limits("dense"),
        Target("A prompt of 32, beside a decode step of 1 stream", "dense short", "dense one", 0.8),
        Target("Top-p, 32 streams, beside greedy", "top-p", "dense many", 0.95),
        Target("Top-k and top-p, 32 streams, beside greedy", "top-k", "dense many", 0.95),
    ),
    _job(
        "int4",
        "steps:four_bits",
        Target("4 bits, 1 stream, beside 16", "int4 one", "dense one", 1.8),
        Target("4 bits, 32 streams, beside 16", "int4 many", "dense many", 1),
        needs=("dense",),
    ),
    _job("experts", "steps:mixture", *_at_the_limits("experts")),
    _job(
        "fp8",
        "steps:fp8",
        Target("FP8 by channel, prefill, beside bfloat16", "channels prefill", "dense prefill", 1.4),
        Target("FP8 by channel, 32 streams, beside bfloat16", "channels many", "dense many", 1),
        Target("FP8 in blocks, prefill, beside bfloat16", "blocks prefill", "dense prefill", 1.4),
        Target("FP8 in blocks, 32 streams, beside bfloat16", "blocks many", "dense many", 1),
        Target("One FP8 product of 2,048 rows, beside torch", "fp8 product", "torch fp8 product", 1),
        needs=("dense",),
    ),
    _job(
        "deterministic",
        "steps:deterministic",
        *_served("Deterministic decode beside the ordinary", "deterministic", "dense", 0.85),
        Target("Deterministic prefill beside the ordinary", "deterministic prefill", "dense prefill", 0.85),
        needs=("dense",),
    ),
    _job("attention", "attention:ours"),
    _job(
        "torch",
        "libraries:of_torch",
        *_beside("torch's flash attention", PAGED),
        *_beside("torch's cuDNN attention", PAGED),
        *_beside("torch", LATENT),
        needs=("attention",),
    ),
    _job(
        "lookahead",
        "serving:plain",
        Target("Served, 1 stream, beside the bare step", "plain one", "dense one", 0.9),
        *_served("Served with penalties, beside none", "penalties", "plain", 0.95),
        *_served("Served with a grammar, beside none", "grammar", "plain", 0.9),
        needs=("dense",),
    ),
    _job(
        "speculation",
        "serving:speculating",
        *_served("Lookup drafts beside none, on text that never repeats", "drafted plain", "plain", 0.97),
        *_served("Lookup drafts beside none, where 2 guesses in 3 are right", "drafted repeats", "repeats", 1),
        needs=("lookahead",),
    ),
    _job(
        "shared-card",
        "serving:both_roles",
        Target("First token of 2,048 with two roles on the card, beside one", "handed prompt", "prompt", 0.8),
        needs=("lookahead",),
    ),
    _job("fla", "libraries:of_fla", *_beside("flash-linear-attention", RECURRENT), needs=("attention",)),
    _job(
        "flash-attn",
        "libraries:of_flash_attention",
        *_beside("FlashAttention 2", PAGED),
        *_beside("FlashAttention 3", PAGED),
        needs=("attention",),
    ),
    # Last, since it may compile for minutes.
    _job("flashinfer", "libraries:of_flashinfer", *_beside("FlashInfer", PAGED | LATENT), needs=("attention",)),
)


def with_needs(names: Collection[str]) -> list[Job]:
    wanted = {JOBS[0].name, *names}
    for job in reversed(JOBS):
        if job.name in wanted:
            wanted.update(job.needs)
    return [job for job in JOBS if job.name in wanted]
