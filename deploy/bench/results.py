"""The summary of a run, as it goes into the table and the JSON file."""

import math
from collections import Counter
from collections.abc import Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from baton.deploy.bench.client import Outcome
from baton.deploy.bench.limits import Limits
from baton.deploy.bench.workloads import Figures, Workload

GOOD_SHARE = 0.9

_FIGURE_FORMATS = {
    "tokens_per_s": "{:,.1f} tokens/s",
    "stream_tokens_per_s": "then one stream at {:,.1f} tokens/s",
    "worst_stall_s": "worst stall {:.3f} s",
    "long_first_token_s": "long prompts' first token {:.2f} s",
    "overlapping_prompts": "{} of them met a running stream",
}
_ERRORS_SHOWN = 5


class Spread(msgspec.Struct):
    """In seconds."""

    p50: float
    p99: float
    max: float


class Result(msgspec.Struct):
    """Failed requests count as outside the limits, and are left out of latencies and throughput."""

    workload: str
    rate: float | None
    seconds: float
    failed: int
    figures: Figures  # empty if any request failed
    first_token: Spread | None
    gap: Spread | None
    output_tokens_per_s: float
    within_limits: float
    requests: list[Outcome]
    note: str | None = None

    @property
    def title(self) -> str:
        return f"{self.workload} at {self.rate:.3g}/s" if self.rate else self.workload


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    values.sort()

    def quantile(share: float) -> float:
        return values[math.ceil(len(values) * share) - 1]

    return Spread(p50=quantile(0.5), p99=quantile(0.99), max=values[-1])


def _is_within_limits(outcome: Outcome, limits: Limits) -> bool:
    return outcome.first_token <= limits.first_token and max(outcome.gaps, default=0) <= limits.gap


def summarise(workload: Workload, outcomes: list[Outcome], seconds: float) -> Result:
    served = [outcome for outcome in outcomes if outcome.error is None]
    failed = len(outcomes) - len(served)
    return Result(
        workload=workload.name,
        rate=workload.rate,
        seconds=seconds,
        failed=failed,
        figures=workload.figures(outcomes) if workload.figures and not failed else {},
        first_token=_spread([outcome.first_token for outcome in served]),
        gap=_spread([gap for outcome in served for gap in outcome.gaps]),
        output_tokens_per_s=sum(outcome.output_tokens for outcome in served) / seconds,
        within_limits=sum(_is_within_limits(outcome, workload.limits) for outcome in served) / len(outcomes),
        requests=outcomes,
        note=workload.note,
    )


def goodput(results: Sequence[Result]) -> dict[str, float]:
    """For each workload that has rates, the highest at which enough requests met the limits, or 0."""
    best: dict[str, float] = {}
    for result in results:
        if result.rate:
            good = result.rate if result.within_limits >= GOOD_SHARE else 0.0
            best[result.workload] = max(best.get(result.workload, 0.0), good)
    return best


def print_results(console: Console, results: Sequence[Result]) -> None:
    table = Table("Workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Served", "First token s\np50 / p99", "Gap ms\np50 / p99 / max", "Output\ntokens/s", "In\nlimits"):
        table.add_column(heading, justify="right", no_wrap=True)
    notes = list(dict.fromkeys(f"{result.workload}: {result.note}" for result in results if result.note))
    for result in results:
        first, gap = result.first_token, result.gap
        table.add_row(
            result.title,
            f"{len(result.requests) - result.failed}/{len(result.requests)}",
            f"{first.p50:.2f} / {first.p99:.2f}" if first else "-",
            f"{gap.p50 * 1e3:.1f} / {gap.p99 * 1e3:.0f} / {gap.max * 1e3:.0f}" if gap else "-",
            f"{result.output_tokens_per_s:,.1f}",
            f"{result.within_limits:.0%}",
        )
        if figures := [_FIGURE_FORMATS[name].format(value) for name, value in result.figures.items()]:
            notes.append(f"{result.title}: {'; '.join(figures)}")
        errors = Counter(outcome.error for outcome in result.requests if outcome.error)
        notes += [f"{result.title}: {count} failed: {error}" for error, count in errors.most_common(_ERRORS_SHOWN)]
    for name, rate in goodput(results).items():
        highest = max(result.rate or 0 for result in results if result.workload == name)
        if not rate:
            notes.append(f"{name}: goodput is below every rate tried")
        elif rate == highest:
            notes.append(f"{name}: goodput at least {rate:.3g} requests/s")
        else:
            notes.append(f"{name}: goodput {rate:.3g} requests/s")
    console.print(table)
    for note in notes:
        console.out(note, highlight=False)
