"""`baton size`."""

import gc
import json
import math
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.cards import USUAL_GPUS_PER_HOST, Cards
from baton.common.plan.layout import count, shard_count
from baton.common.plan.resolve import resolve
from baton.common.plan.search import SHAPE_FLAGS, with_flags
from baton.deploy.bench.traces import read_trace
from baton.deploy.config import Config
from baton.deploy.fitting import fit, read_configs
from baton.deploy.output_files import check_plot, writing
from baton.deploy.sizing import published, report
from baton.deploy.sizing.deployment import USUAL_WIDTHS, Planner
from baton.deploy.sizing.estimate import capacity
from baton.deploy.sizing.loads import Load, SteadyLoad, TraceLoad
from baton.deploy.sizing.prediction import Run, Targets
from baton.deploy.sizing.profile import Profile, check_model, check_settings, read_profile
from baton.deploy.sizing.search import Candidate, Effort, Search, deploy_for

USUAL_DEVICES = 64
_LAYOUT_FLAGS = SHAPE_FLAGS | {"prefill_replicas", "decode_replicas"}
_SEARCH_EFFORT, _CURVE_EFFORT = 20.0, 8.5
_MOST_SECONDS = 45
_CURVE = (0.8, 0.5, 0.95, 0.25)  # shares of the capacity, in the order in which they are worth simulating
_MOST_LAYOUTS = 6
_YOUNG_OBJECTS = 100_000


class Question(NamedTuple):
    """The flags of `baton size`, beside those of `baton serve`."""

    profile: Path | None = None
    card: str | None = None
    input_len: int | None = None
    output_len: int | None = None
    rate: float | None = None
    trace: Path | None = None
    targets: Targets = Targets()
    devices: int | None = None
    requests: int | None = None


def size(launch: Config, question: Question, plot: Path | None, as_json: bool) -> None:
    if plot:
        check_plot(plot)
        if os.path.realpath(plot) in [os.path.realpath(path) for path in (question.profile, question.trace) if path]:
            raise UserError("--plot would overwrite the profile or the trace.")
    console = Console(stderr=True)
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_YOUNG_OBJECTS)  # a simulation makes many objects, and few cycles
        if console.is_terminal:
            stack.enter_context(console.status("Simulating"))
        answer, failure = answer_to(launch, question)
    if as_json:
        print(json.dumps(report.as_json(answer), indent=2))
    elif not failure:
        print(report.as_text(answer))
    if failure:
        raise UserError(" ".join([failure, *answer.notes[:1]]))
    if plot:
        with writing(plot):
            report.save_plot(answer, plot)


def answer_to(launch: Config, question: Question) -> tuple[report.Report, str | None]:
    """With the reason, if it has no layout."""
    _check_flags(question)
    deadline = time.monotonic() + _MOST_SECONDS
    config = read_configs(launch)
    profile, source = _profile(question, config, launch.options())
    planner = Planner(config, profile)
    lone = planner.resolve(_lone(launch.options(), profile.device.kind))
    if lone.speculative_algorithm == "ngram" and launch.speculative_algorithm == "auto":
        launch = launch.model_copy(update={"speculative_algorithm": "none"})  # so that the line runs what is predicted
    given = with_flags(launch.options(), device=profile.device.kind)
    load, notes = _load(question, lone.context_length)
    if lone.draft_tokens:
        notes.append("Speculation is left out, since its gain depends on the text. With it, tokens may come sooner.")

    effort, failure = Effort(_SEARCH_EFFORT, deadline), None
    if question.requests:  # whoever asks for them waits for them
        effort = Effort(math.inf, math.inf, question.requests)
    if _LAYOUT_FLAGS & given.model_dump(exclude_unset=True, exclude_none=True).keys():
        layouts = [_as_given(launch, given, planner, load, question.devices, effort)]
    else:
        search = Search(planner, given, load, question.targets, question.devices or USUAL_DEVICES, effort)
        layouts = search.run()[:_MOST_LAYOUTS]
        if not layouts:
            failure = _why_none(search, question)
        elif search.was_cut_short:
            notes.append("The search ran out of time, so fewer pipelines may do. Layout flags predict any one layout.")
    curve = _curve(layouts[0], load, question.requests, deadline) if layouts else []
    notes = [source, *notes, *(_method_notes(layouts[0], load, profile) if layouts else ())]
    is_measured = question.profile is not None
    return report.Report(
        launch, profile.device, is_measured, load.demand, question.targets, layouts, curve, notes
    ), failure


def _check_flags(question: Question) -> None:
    if question.profile and question.card:
        raise UserError("Give --profile or --card, and not both.")
    lengths = question.input_len, question.output_len
    if question.trace and any(lengths):
        raise UserError("A trace has its own lengths, so leave out --input-len and --output-len.")
    if not question.trace and not all((*lengths, question.rate)):
        raise UserError("Say what the load is, with --input-len, --output-len and --rate, or with --trace FILE.")


def _lone(given: Options, device: str) -> Options:
    """The smallest layout, which settles all that does not depend on the layout."""
    shape = dict.fromkeys(SHAPE_FLAGS)
    return with_flags(given, device=device, prefill_replicas=0, decode_replicas=1, **shape)


def _profile(question: Question, config: ModelConfig, given: Options) -> tuple[Profile, str]:
    """With a sentence on where its times come from."""
    kind = "cuda"
    if question.profile:
        profile = read_profile(question.profile)
        kind = profile.device.kind
    if given.device not in ("auto", kind) or (kind == "cuda" and given.kernels == "native"):
        raise UserError(
            f"The times are for --device {kind}; for another, run `baton profile` on it and give --profile."
        )
    if question.profile:
        check_model(profile, question.profile, config)
        check_settings(profile, question.profile, Planner(config, profile).resolve(_lone(given, kind)))
        return profile, f"Step times are from the profile {question.profile}."
    card = published.card_named(question.card or published.USUAL_CARD)
    options = resolve(_lone(given, kind), config, gpus=1)
    widths = sorted({*USUAL_WIDTHS, given.prefill_tp, given.decode_tp})
    source = (
        f"No profile was given, so this is an estimate from the {card.name}'s published rates, at "
        f"{published.ARITHMETIC_SHARE:.0%} of its arithmetic and {published.MEMORY_SHARE:.0%} of its bandwidth. "
        "Name another with --card, or measure yours with `baton profile`."
    )
    return published.published_profile(card, config, options, widths), source


def _load(question: Question, context: int) -> tuple[Load, list[str]]:
    if question.trace is None:
        assert question.rate and question.input_len and question.output_len
        if (tokens := question.input_len + question.output_len) > context:
            raise UserError(f"--input-len and --output-len make {tokens:,} tokens, and the context is {context:,}.")
        return SteadyLoad(question.rate, question.input_len, question.output_len), []
    rows = list(read_trace(question.trace))
    served = [row for row in rows if row.input_length + max(row.output_length, 1) <= context]
    if not served:
        what = f"no request that fits the context of {context:,} tokens" if rows else "no requests"
        raise UserError(f"The trace {question.trace} has {what}.")
    notes = []
    if refused := len(rows) - len(served):
        notes.append(f"Left out: {refused:,} of the trace's {len(rows):,} requests, which exceed the context.")
    load = TraceLoad.of(served)
    if question.rate is None:
        return load, notes
    if load.is_one_burst:
        raise UserError(f"All the requests of {question.trace} arrive at once, so --rate cannot change its speed.")
    return load.at_rate(question.rate), notes


def _as_given(
    launch: Config, given: Options, planner: Planner, load: Load, devices: int | None, effort: Effort
) -> Candidate:
    """As `baton serve` would start it. On a CPU that is on one host, unless it joins a Ray cluster."""
    device = planner.profile.device
    on_one_host = device.kind == "cpu" and not launch.ray_address
    options: ResolvedOptions = planner.resolve(given)
    if device.kind == "cuda":
        cards = Cards.alike(devices or max(USUAL_DEVICES, shard_count(options)), device.nbytes, USUAL_GPUS_PER_HOST)
        options = fit(launch, planner.config, cards).options
    deployment = deploy_for(planner, options, load, on_one_host=on_one_host)
    if devices and deployment.devices > devices:
        raise UserError(f"That layout needs {deployment.devices} devices, and --devices is {devices}.")
    return Candidate(options, deployment, effort.predict(deployment, load))


def _curve(layout: Candidate, load: Load, requests: int | None, deadline: float) -> list[report.Point]:
    points = [report.Point(load.demand.rate, layout.prediction)]
    if load.is_one_burst:
        return points
    most = capacity(layout.deployment, load.demand)
    if requests and Run(layout.deployment, load, requests).effort > _CURVE_EFFORT / len(_CURVE):
        requests = None
    effort = Effort(_CURVE_EFFORT, deadline if requests is None else math.inf, requests)
    for rate in (share * most for share in _CURVE):
        if abs(rate - load.demand.rate) > 0.05 * most:
            points.append(report.Point(rate, effort.predict(layout.deployment, load.at_rate(rate))))
    asked, *others = points
    kept = [asked, *(point for point in others if not _is_refuted(point, points))]
    return sorted(kept, key=lambda point: point.rate)


def _is_refuted(point: report.Point, points: list[report.Point]) -> bool:
    """An estimate is corrected by the simulations so far, and one near the capacity can inflate it tenfold."""
    if point.prediction.requests:
        return False
    busier = [each.prediction for each in points if each.rate > point.rate and each.prediction.requests]
    return any(point.prediction.latencies.ttft_p99 > each.latencies.ttft_p99 for each in busier)


def _why_none(search: Search, question: Question) -> str:
    devices = count(question.devices or USUAL_DEVICES, "device")
    if not search.tried:
        if not search.obstacles:
            return f"The profile has no times for a TP that fits {devices}."
        largest = max(search.obstacles)
        return f"No layout fits {devices}. On {count(largest, 'device')}: {search.obstacles[largest]}"

    def distance(each: Candidate) -> tuple[float, float]:
        prediction = each.prediction
        overload = 0.0 if prediction.keeps_up else max(prediction.estimate.busy.values())
        return overload, question.targets.share_used(prediction.latencies)

    nearest = min(search.tried, key=distance)
    latencies = nearest.prediction.latencies
    result = (
        f"has a p99 TTFT of {report.duration(latencies.ttft_p99)} and TPOT of {report.duration(latencies.tpot_p99)}"
    )
    if not nearest.prediction.keeps_up:
        result = "falls behind, so raise --devices"
    text = f"No layout of up to {devices} meets the limits. The nearest, {report.describe(nearest.options)}, {result}."
    if nearest.prediction.keeps_up and not all(each.prediction.requests for each in search.tried):
        text += " Not every layout was simulated; --requests N takes the time for that."
    return text


def _method_notes(best: Candidate, load: Load, profile: Profile) -> list[str]:
    prediction, notes = best.prediction, []
    if not prediction.requests:
        notes.append(
            "These are queueing formulas, since a simulation would take too long. --requests N insists on one."
        )
    elif prediction.requests < load.requests:
        where = "" if load.requests == math.inf else f" from the busiest stretch of the trace's {load.requests:,}"
        part = f", on {prediction.share:.0%} of the pipelines" if prediction.share < 1 else ""
        notes.append(
            f"The figures are of {prediction.requests:,} simulated requests{where}{part}. --requests runs more."
        )
        if load.requests < math.inf:
            notes.append(
                "TPOT is that stretch's. TTFT is scaled from it to the trace, by a simpler model of the queue."
            )
    if profile.device.kind == "cpu" and not best.deployment.on_one_host:
        notes.append("Each stage needs a host of its own, so start Ray's workers with --num-cpus 1.")
    return notes
