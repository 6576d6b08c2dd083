"""A table in Markdown, of which each row is written as soon as its two figures are known."""

from collections.abc import Sequence
from typing import NamedTuple, TextIO

from benchmarks.gpu.targets import Job, Target

COLUMNS = ("Measurement", "ms", "Baseline, ms", "Relative speed", "Target", "Result")


class Missing(NamedTuple):
    """Why there is no figure. A library or a kind of hardware that is absent is no failure."""

    reason: str
    is_failure: bool = True


Figure = float | str | Missing
"""Seconds, or a remark that gets a row of its own."""


class Table:
    def __init__(self, files: Sequence[TextIO], *, rehearsal: bool) -> None:
        self.has_failures = False
        self._files, self._rehearsal = files, rehearsal
        self._figures: dict[str, float | Missing] = {}
        self._open: list[Target] = []
        self._write(*COLUMNS)
        self._write(*["---"] * len(COLUMNS))

    def begin(self, job: Job) -> None:
        self._open = list(job.targets)

    def add(self, name: str, figure: Figure) -> None:
        if isinstance(figure, str):
            self._write(figure)
            return
        self._figures[name] = figure
        self.has_failures |= isinstance(figure, Missing) and figure.is_failure
        for target in [each for each in self._open if {each.figure, each.baseline} <= self._figures.keys()]:
            self._open.remove(target)
            self._write_target(target, self._figures[target.figure], self._figures[target.baseline])

    def end(self, job: Job, cause: Missing | None) -> None:
        """`cause` is what ended the job early."""
        self.has_failures |= bool(cause and cause.is_failure)
        if cause and not self._open:
            self._write(f"Job {job.name}", "", "", "", "", cause.reason)
        cause = cause or Missing("a figure is missing")
        for target in self._open:
            ours, baseline = (self._figures.get(name, cause) for name in (target.figure, target.baseline))
            self._write_target(target, ours, baseline)

    def _write_target(self, target: Target, ours: float | Missing, baseline: float | Missing) -> None:
        times = ["" if isinstance(each, Missing) else f"{each * 1e3:.3f}" for each in (ours, baseline)]
        if missing := [each for each in (ours, baseline) if isinstance(each, Missing)]:
            speed, result = "", f"not measured: {missing[0].reason}"
        else:
            speed, result = f"{baseline / ours:.2f}", "met" if baseline / ours >= target.least else "MISSED"
            if self._rehearsal:
                result = "rehearsed on a CPU"
        self._write(target.label, *times, speed, f"{target.least:.2f}", result)

    def _write(self, *cells: str) -> None:
        cells = (*cells, *[""] * (len(COLUMNS) - len(cells)))
        row = " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells)
        for file in self._files:
            print(f"| {row} |", file=file, flush=True)
