"""What `baton size` prints: a table, launch lines and a plot, or the same as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from baton.common.options import Options
from baton.common.plan.layout import count, roles
from baton.deploy.config import Config
from baton.deploy.fitting import launch_line
from baton.deploy.sizing.estimate import Latencies
from baton.deploy.sizing.loads import Demand
from baton.deploy.sizing.prediction import Prediction, Targets
from baton.deploy.sizing.profile import Device
from baton.deploy.sizing.search import Candidate

_BAR = 20


class Point(NamedTuple):
    rate: float
    prediction: Prediction


@dataclass(frozen=True)
class Report:
    launch: Config
    device: Device
    is_measured: bool
    demand: Demand
    targets: Targets
    layouts: Sequence[Candidate]  # best first
    curve: Sequence[Point]  # of the first
    notes: Sequence[str]

    def line_for(self, layout: Candidate) -> str:
        launch = self.launch
        if self.device.kind == "cpu" and not layout.deployment.on_one_host and not launch.ray_address:
            launch = launch.model_copy(update={"ray_address": "auto"})
        return launch_line(launch, layout.options)


def describe(options: Options) -> str:
    parts = [
        f"{options.replicas(role)} {role} x PP {options.pp(role)} x TP {options.tp(role)}" for role in roles(options)
    ]
    return ", ".join(parts) if options.prefill_replicas else parts[0].replace("decode", "colocated")


def as_json(report: Report) -> dict[str, Any]:
    demand = report.demand
    limits = {f"{name}_s": limit if limit < math.inf else None for name, limit in report.targets._asdict().items()}
    return {
        "model": report.launch.model,
        "device": report.device.name,
        "source": "profile" if report.is_measured else "published rates",
        "load": {"rate": demand.rate, "input_len": demand.input, "output_len": demand.output},
        "limits": limits,
        "layouts": [_layout_json(report, layout) for layout in report.layouts],
        "curve": [{"rate": point.rate} | _prediction_json(report, point.prediction) for point in report.curve],
        "notes": report.notes,
    }


def _layout_json(report: Report, layout: Candidate) -> dict[str, Any]:
    options = layout.options
    fields: dict[str, Any] = {"devices": layout.deployment.devices, "colocated": not options.prefill_replicas}
    for role in ("prefill", "decode"):
        exists = bool(options.replicas(role))
        fields[f"{role}_replicas"] = options.replicas(role)
        fields[f"{role}_pp"] = options.pp(role) if exists else 0
        fields[f"{role}_tp"] = options.tp(role) if exists else 0
    fields["routers"] = layout.prediction.estimate.routers
    return fields | _prediction_json(report, layout.prediction) | {"launch_line": report.line_for(layout)}


def _prediction_json(report: Report, prediction: Prediction) -> dict[str, Any]:
    return {f"{name}_s": seconds for name, seconds in prediction.latencies._asdict().items()} | {
        "meets_limits": prediction.meets(report.targets),
        "keeps_up": prediction.keeps_up,
        "utilization": max(prediction.estimate.busy.values()),
        "simulated_requests": prediction.requests,
        "simulated_share": prediction.share,
    }


def as_text(report: Report) -> str:
    demand = report.demand
    load = f"{_rate(demand.rate)} requests/s of {demand.input:,.0f} tokens in and {demand.output:,.0f} out"
    blocks = [f"{report.launch.model} on {report.device.name}, at {load}", _table(report)]
    best = report.layouts[0]
    blocks.append(report.line_for(best))
    if (routers := best.prediction.estimate.routers) > 1:
        blocks[-1] += f"\nThis load needs {routers} routers: run that line on as many hosts, with one --cluster-name."
    blocks += [_plot(report), "\n".join(report.notes)]
    return "\n\n".join(blocks)


def _table(report: Report) -> str:
    unit = "GPUs" if report.device.kind == "cuda" else "Hosts"
    rows: list[tuple[str, ...]] = [(unit, "Layout", "TTFT p50", "p99", "TPOT p50", "p99", "Busy", "")]
    for layout in report.layouts:
        prediction = layout.prediction
        times = map(duration, prediction.latencies)
        busy = f"{max(prediction.estimate.busy.values()):.0%}"
        rows.append(
            (str(layout.deployment.devices), describe(layout.options), *times, busy, _remark(report, prediction))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "><>>>>><"
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    )


def _remark(report: Report, prediction: Prediction) -> str:
    remarks = []
    if not prediction.keeps_up:
        remarks.append("falls behind")
    elif not prediction.meets(report.targets):
        remarks.append("misses the limits")
    if not prediction.requests:
        remarks.append("not simulated")
    return ", ".join(remarks)


def _plot(report: Report) -> str:
    """A bar for each rate, with a mark at the limit."""
    all_latencies = [point.prediction.latencies for point in report.curve]
    ttfts = _bars([each.ttft_p99 for each in all_latencies], report.targets.ttft)
    tpots = _bars([each.tpot_p99 for each in all_latencies], report.targets.tpot)
    lines = [f"Latency against rate, on {count(report.layouts[0].deployment.devices, 'device')}"]
    lines.append(f"Requests/s  {'TTFT p99':<{len(ttfts[0])}}  TPOT p99")
    for point, ttft, tpot in zip(report.curve, ttfts, tpots, strict=True):
        lines.append(f"{_rate(point.rate):>10}  {ttft}  {tpot}  {_remark(report, point.prediction)}".rstrip())
    return "\n".join(lines)


def _bars(values: list[float], limit: float) -> list[str]:
    full = min(max(values), 2 * limit) or 1.0
    bars = []
    for value in values:
        cells = list(("#" * math.ceil(_BAR * min(value / full, 1))).ljust(_BAR))
        if limit < full:
            cells[int(_BAR * limit / full)] = "|"
        bars.append(f"{duration(value):>8} {''.join(cells)}")
    return bars


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1.00 s"


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 4), layout="constrained")
    rates = [point.rate for point in report.curve]
    columns = dict(
        zip(Latencies._fields, zip(*(p.prediction.latencies for p in report.curve), strict=True), strict=True)
    )
    for axes, (name, limit) in zip(figure.subplots(1, 2), report.targets._asdict().items(), strict=True):
        for percentile in ("p50", "p99"):
            axes.plot(rates, columns[f"{name}_{percentile}"], marker="o", label=percentile)
        if limit < math.inf:
            axes.axhline(limit, color="#e8590c", linestyle="--", label="limit")
        axes.axvline(report.demand.rate, color="#c3c8cf", label="this load")
        axes.set(xlabel="Requests/s", ylabel=f"{name.upper()}, seconds", xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    source = "a profile" if report.is_measured else "published rates"
    figure.suptitle(f"{describe(report.layouts[0].options)}: predicted from {source}")
    figure.savefig(path, format="png", dpi=120)
