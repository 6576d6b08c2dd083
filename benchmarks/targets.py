"""What a comparison stores, and the tables that judge it by Baton's targets."""

from dataclasses import dataclass, field
from statistics import median

from baton.deploy.bench.results import GOOD_SHARE, Result
from baton.deploy.bench.workloads import text_figures
from benchmarks.cases import CASES, SMALL, Case, Row
from benchmarks.servers import Launch

Results = dict[str, dict[str, list[Result]]]
"""By server and case, one for each round. A case is missing if its server failed before the last round."""
Line = dict[str, str]
"""A table's cells, by heading."""

_JUDGEMENT = ("Ratio", "Target", "Verdict", "llama.cpp's best", "Ratio to that")


@dataclass
class Report:
    """What the JSON file holds."""

    machine: str
    results: Results
    launches: dict[str, Launch] = field(default_factory=dict)
    ready_seconds: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    finished: dict[str, str] = field(default_factory=dict)  # each case that has had its turns, and its model
    bfloat16: bool = False
    version: int = 1


def figure_of(results: Results, server: str, case: str, figure: str) -> float | None:
    """The median of the rounds, or None if any failed."""
    rounds = results.get(server, {}).get(case)
    if not rounds or any(result.failed for result in rounds):
        return None
    if case == "text":  # its rounds have different prompts, so they are parts of one measurement
        return text_figures([outcome for result in rounds for outcome in result.requests]).get(figure)
    if any(figure not in result.figures for result in rounds):
        return None
    return median(result.figures[figure] for result in rounds)


def judge(report: Report, case: Case, row: Row) -> Line:
    """The ratio to the better peer, the target, and the verdict."""
    results = report.results
    bound = row.target
    if report.bfloat16 and row.target_with_bfloat16:
        bound = row.target_with_bfloat16
    line = {}
    if bound:
        line["Target"] = f"{'≤' if row.lower_is_better else '≥'} {_format_ratio(bound)}"
    ours = figure_of(results, "baton", case.name, row.figure)
    peers = [figure_of(results, peer, case.name, row.figure) for peer in case.peers if peer in results]
    theirs = [figure for figure in peers if figure]
    if not ours or not theirs or row.figure == "overlapping_prompts":
        return line
    better = min if row.lower_is_better else max
    ratio = ours / better(theirs)
    line["Ratio"] = _format_ratio(ratio)
    if not bound:
        return line
    overlapped = all(result.figures.get("overlapping_prompts", 2) == 2 for result in results["baton"][case.name])
    if better(ratio, bound) != ratio:
        line["Verdict"] = "MISSED"
    elif len(theirs) < len(peers) or not overlapped:
        line["Verdict"] = "unproven"
    else:
        line["Verdict"] = "met"
    return line


def _beside_the_best_width(results: Results, case: Case, row: Row) -> Line:
    """llama.cpp's best figure for the same model and workload, if it was timed at several widths."""
    by_width = {}
    for other in CASES:
        figure = figure_of(results, "llama.cpp", other.name, row.figure)
        if figure and (other.weights.model, other.workload) == (case.weights.model, case.workload):
            by_width[other.weights.gguf_type.replace("F16", "16 bits")] = figure
    ours = figure_of(results, "baton", case.name, row.figure)
    if len(by_width) < 2 or not ours:
        return {}
    width = max(by_width, key=by_width.__getitem__)
    return {
        "llama.cpp's best": f"{_format_figure(by_width[width])} ({width})",
        "Ratio to that": _format_ratio(ours / by_width[width]),
    }


def _trace_line(results: Results, case: Case) -> Line:
    line = {"": "Trace, within the limits", "Target": f"≥ {GOOD_SHARE:.0%}"}
    for server in case.servers(list(results)):
        line[server] = "failed"
        for result in results[server].get(case.name, []):
            line[""] = f"Trace at {result.rate:.3g} requests/s, within the limits"
            line[server] = f"{result.within_limits:.0%}"
            if server == "baton":
                line["Verdict"] = "met" if result.within_limits >= GOOD_SHARE else "MISSED"
    return line


def _lines(report: Report, case: Case) -> list[Line]:
    results = report.results
    if case.workload == "trace":
        return [_trace_line(results, case)]
    lines = []
    for row in case.rows:
        line = {"": row.label}
        for server in case.servers(list(results)):
            line[server] = _format_figure(figure_of(results, server, case.name, row.figure))
        lines.append(line | judge(report, case, row) | _beside_the_best_width(results, case, row))
    return lines


def _start_line(report: Report, model: str) -> Line:
    line = {"": "Start to ready, s"}
    for server in report.results:
        if seconds := report.ready_seconds.get(f"{server}, {model}"):
            line[server] = f"{seconds:.1f}"
    return line


def _format_ratio(ratio: float) -> str:
    return f"1/{1 / ratio:.0f}" if ratio < 0.1 else f"{ratio:.2f}"


def _format_figure(value: float | None) -> str:
    if value is None:
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _markdown(title: str, servers: list[str], lines: list[Line]) -> str:
    headings = [heading for heading in ("", *servers, *_JUDGEMENT) if any(heading in line for line in lines)]
    rows = [[title, *headings[1:]], *([line.get(heading, "") for heading in headings] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def tables(report: Report) -> str:
    """The manual's Markdown: a table for each model, of the cases that have finished."""
    by_model: dict[str, list[Case]] = {}
    for case in CASES:
        if case.name in report.finished:
            by_model.setdefault(case.weights.model, []).append(case)
    parts = [report.machine]
    for cases in by_model.values():
        model = report.finished[cases[0].name]
        lines = [line for case in cases for line in _lines(report, case)]
        if cases[0].weights == SMALL:
            lines.append(_start_line(report, model))
        parts.append(_markdown(model, list(report.results), lines))
    return "\n\n".join([*parts, *report.failures])
