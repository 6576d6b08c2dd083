"""/metrics. A scrape reads what the router already knows and asks no pipeline anything."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from baton import __version__
from baton.common.messages import TierName
from baton.router.cluster import Cluster
from baton.router.dispatch.outputs import Outputs
from baton.router.dispatch.traces import ORIGINS, Trace
from baton.router.ops import phases
from baton.router.ops.histogram import GAP_BUCKETS, WAIT_BUCKETS, Histogram
from baton.router.ops.roles import Roles, pool_usage
from baton.router.ops.vllm_series import VllmSeries

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OUTCOMES = ("stop", "length", "aborted", "error", "refused")
_PIPELINE_COUNTERS = (
    # The metric, its name in `Totals`, and its help.
    ("baton_computed_prompt_tokens", "prompt_tokens_computed", "Prompt tokens run forward, repeats included."),
    ("baton_chunks_committed", "chunks_committed", "Chunks that this pipeline committed."),
    ("baton_chunks_released", "chunks_released", "Chunks that this pipeline issued and has released."),
    ("baton_kv_sent_bytes", "kv_bytes_sent", "KV sent to other pipelines."),
    ("baton_draft_tokens", "draft_tokens", "Drafted tokens that a step verified."),
    ("baton_accepted_draft_tokens", "accepted_draft_tokens", "Those that were right, and saved a step."),
    ("baton_preemptions", "preemptions", "Requests that made way for lack of blocks."),
    ("baton_retries", "retries", "Attempts that failed here and were followed by another."),
    ("baton_missing_requests", "missing_requests", "Requests that it should have had and did not. Any is a bug."),
    ("baton_restarts", "restarts", "Times that this pipeline was lost."),
    ("baton_audit_failures", "audit_failures", "Times that its blocks or loans did not add up."),
)
_TIER_COUNTERS = {
    # Their names in `Totals`, after the tier's, and their help.
    "loaded_tokens": "Prompt tokens that came from a tier, and so were not computed.",
    "read_bytes": "KV read from it.",
    "written_bytes": "KV written to it.",
    "bad_reads": "Reads that met a missing or damaged block.",
    "failed_writes": "Writes that it refused.",
    "timeouts": "Times that requests gave up waiting for it.",
    "dropped_blocks": "Blocks that left the pool before it could take them.",
}
_ROLE_GAUGES = {
    # Fields of `RoleLoad`, and their help.
    "backlog_requests": "Requests that wait because of this role.",
    "backlog_tokens": "The prompt tokens of those requests.",
    "busy_ratio": "Recent busy share of each pipeline's busiest stage, averaged. 1 is never idle.",
    "pool_usage_ratio": "Held blocks over all blocks. 1 is full.",
}
_OF_PIPELINES = {
    "vllm:kv_cache_usage_perc",
    "baton_role_busy_ratio",
    "baton_role_pool_usage_ratio",
    "baton_chunks_open",
    "baton_model_version",
}
_GATEWAY_POLL_SECONDS = 0.05
_MAX_RENDER_SHARE = 0.05  # of the router's time


def _how_to_combine(family: Metric) -> str:
    """Each router reports its own requests, and all report the same pipelines."""
    is_of_pipelines = any("pipeline" in sample.labels for sample in family.samples[:1]) or family.name in _OF_PIPELINES
    is_of_own_requests = family.name in ("baton_retries", "baton_missing_requests")
    return "max" if is_of_pipelines and not is_of_own_requests else "sum"


def _tier_families(counters: Mapping[str, Mapping[str, float]]) -> Iterator[Metric]:
    """A pipeline has samples only for the tiers that it has."""
    for what, help_text in _TIER_COUNTERS.items():
        family = CounterMetricFamily(f"baton_tier_{what}", help_text, labels=["pipeline", "tier"])
        for pipeline_id, counted in counters.items():
            for tier in get_args(TierName):
                if (key := f"tier_{tier}_{what}") in counted:
                    family.add_metric([pipeline_id, tier], counted[key])
        yield family


class _Source(Collector):
    def __init__(self, families: Callable[[], Iterator[Metric]]) -> None:
        self._families = families
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            family.documentation += f" Across routers: {_how_to_combine(family)}."
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Metrics:
    def __init__(self, cluster: Cluster, model_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._cluster = cluster
        self._model_name = model_name
        self._clock = clock
        self._started = clock()
        self.roles = Roles(cluster, clock)
        self._first_tokens = Histogram(WAIT_BUCKETS)
        self._phases = {phase: Histogram(WAIT_BUCKETS) for phase in phases.FIRST_TOKEN_PHASES}
        self._gaps = Histogram(GAP_BUCKETS)
        self._durations = Histogram(WAIT_BUCKETS)
        shared = {
            "e2e_request_latency_seconds": self._durations,
            "time_to_first_token_seconds": self._first_tokens,
            "inter_token_latency_seconds": self._gaps,
        }
        self._vllm = VllmSeries(model_name, shared)
        self.refusals: Mapping[int, int] = {}  # by HTTP status, counted by the fronts
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._waits = dict.fromkeys(phases.CAUSES, 0.0)
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._cached_from = dict.fromkeys(ORIGINS, 0)
        self._choices_answered = 0
        self._idle: dict[tuple[str, str], float] = {}
        self._gateway = _Source(self._gateway_families)
        self._own = _Source(self._own_families)
        self._rendered = b""
        self._fresh_until = self._started

    # From the dispatcher

    def observe(self, outputs: Outputs) -> None:
        for trace in outputs.first_tokens:
            self._first_token(trace)
        for seconds in outputs.token_gaps:
            self._gaps.observe(seconds)
        for trace in outputs.ended:
            self._ended(trace)
        if outputs.ended:
            self._vllm.ended(outputs.ended, self._cluster.dispatcher.trace_log.live)

    def _first_token(self, trace: Trace) -> None:
        self._choices_answered += 1
        if trace.choice == 0:
            self._prompt_tokens += trace.prompt_tokens
            self._cached_tokens += trace.cached_tokens
            for origin, tokens in trace.cached_from.items():
                self._cached_from[origin] += tokens
            spans = phases.to_first_token(trace)
            self._count_waits(spans)
            seconds = phases.seconds_by_phase(spans)
            total = sum(seconds.values())
            self._first_tokens.observe(total)
            self._vllm.first_token(trace, seconds["queue"], total)
            for phase, histogram in self._phases.items():
                histogram.observe(seconds[phase])

    def _ended(self, trace: Trace) -> None:
        if trace.choice == 0:
            assert trace.outcome and trace.ended is not None
            self._outcomes[trace.outcome] += 1
            self._durations.observe(trace.ended - trace.arrived)
            if trace.first_token is None:  # the longest waits are often those that the client gave up
                self._count_waits(phases.to_first_token(trace))

    def _count_waits(self, spans: list[phases.Span]) -> None:
        for cause, seconds in phases.seconds_by_cause(spans).items():
            self._waits[cause] += seconds

    def refused(self, prompts: int) -> None:
        self._outcomes["refused"] += prompts

    # For a scrape

    def render(self) -> bytes:
        """The gateway's gauges are always fresh. So is the rest, unless the cluster is too large to afford it."""
        now = self._clock()
        if now >= self._fresh_until:
            began = time.thread_time()
            self._rendered = self._own.render()
            cost = time.thread_time() - began
            self._fresh_until = now + cost / _MAX_RENDER_SHARE - _GATEWAY_POLL_SECONDS
        return self._gateway.render() + self._rendered

    def _gateway_families(self) -> Iterator[Metric]:
        dispatcher = self._cluster.dispatcher
        usage = max(map(pool_usage, dispatcher.pipelines.values()))
        for name, help_text, value in (
            ("vllm:num_requests_waiting", "Requests accepted and not yet granted.", dispatcher.queue.queued),
            ("vllm:num_requests_running", "Requests granted and not yet ended.", dispatcher.queue.running),
            ("vllm:kv_cache_usage_perc", "Held blocks over all blocks, in the fuller role. 1 is full.", usage),
        ):
            family = GaugeMetricFamily(name, help_text, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

    def _own_families(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_ready", "1 while /ready answers 200.", int(self._cluster.ready))
        yield from self._version_families()
        yield from self._request_families()
        yield from self._role_families()
        yield from self._pipeline_families()

    def _version_families(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("baton_build_info", "1, with Baton's release as its label.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        # Without the model's name, which may be a path: this route needs no key.
        weights = GaugeMetricFamily("baton_model_version", "1 for the weights that new calls get.", labels=["version"])
        for version in self._cluster.models:
            weights.add_metric([version], int(version == self._cluster.dispatcher.fleet.versions.serving))
        yield weights

    def _request_families(self) -> Iterator[Metric]:
        outcomes = CounterMetricFamily("baton_requests", "Requests that have ended.", labels=["outcome"])
        for outcome, count in self._outcomes.items():
            outcomes.add_metric([outcome], count)
        yield outcomes
        refusals = CounterMetricFamily("baton_refused_calls", "Calls answered with an error status.", labels=["status"])
        for status, count in self.refusals.items():
            refusals.add_metric([str(status)], count)
        yield refusals
        yield CounterMetricFamily("baton_prompt_tokens", "Prompt tokens of answered requests.", self._prompt_tokens)
        yield CounterMetricFamily("baton_cached_prompt_tokens", "Those that a prefix cache held.", self._cached_tokens)
        origins = CounterMetricFamily("baton_prefix_tokens", "The same, by where they came from.", labels=["origin"])
        for origin, tokens in self._cached_from.items():
            origins.add_metric([origin], tokens)
        yield origins
        generated = self._choices_answered + sum(self._gaps.counts)  # every token but a first one ends a gap
        yield CounterMetricFamily("baton_generated_tokens", "Tokens sampled.", generated)
        yield from self._vllm.families(self._outcomes, self._prompt_tokens, self._cached_tokens, generated)
        for name, help_text, histogram in (
            ("baton_request_duration_seconds", "From acceptance to the end.", self._durations),
            ("baton_time_to_first_token_seconds", "From acceptance to the first token.", self._first_tokens),
            ("baton_token_gap_seconds", "Between two tokens of one choice.", self._gaps),
        ):
            yield histogram.add_to(HistogramMetricFamily(name, help_text))
        parts = HistogramMetricFamily("baton_first_token_phase_seconds", "Time to first token.", labels=["phase"])
        for phase, histogram in self._phases.items():
            histogram.add_to(parts, phase)
        yield parts
        waits = CounterMetricFamily("baton_wait_seconds", "Time queued before a first token.", labels=["cause"])
        for cause, seconds in self._waits.items():
            waits.add_metric([cause], seconds)
        yield waits

    def _role_families(self) -> Iterator[Metric]:
        loads = self.roles.loads()
        for field, help_text in _ROLE_GAUGES.items():
            family = GaugeMetricFamily(f"baton_role_{field}", help_text, labels=["role"])
            for role, load in loads.items():
                family.add_metric([role], getattr(load, field))
            yield family

    def _pipeline_families(self) -> Iterator[Metric]:
        state = self._cluster.own_state()
        totals = self._cluster.dispatcher.totals
        up = GaugeMetricFamily("baton_pipeline_up", "1 while it is ready or draining.", labels=["pipeline", "role"])
        blocks = GaugeMetricFamily("baton_pool_blocks", "Blocks in its KV pool.", labels=["pipeline", "state"])
        for pipeline in state["pipelines"]:
            up.add_metric([pipeline["id"], pipeline["role"]], int(pipeline["state"] != "starting"))
            for kind in ("free", "cached", "held"):
                blocks.add_metric([pipeline["id"], kind], pipeline["blocks"][kind])
        yield from (up, blocks)
        yield GaugeMetricFamily("baton_chunks_open", "Chunks issued and not yet released.", state["chunks"]["open"])
        # Pipelines that were scaled away stay, so that sums over the cluster never fall.
        counters = {name: totals.of(name) for name in sorted({*totals.pipelines(), *self._cluster.pipeline_infos})}
        for name, key, help_text in _PIPELINE_COUNTERS:
            family = CounterMetricFamily(name, help_text, labels=["pipeline"])
            for pipeline_id, counted in counters.items():
                family.add_metric([pipeline_id], counted[key])
            yield family
        yield self._idle_family(counters)
        yield from _tier_families(counters)

    def _idle_family(self, counters: Mapping[str, Mapping[str, float]]) -> Metric:
        help_text = "Time since the router started in which the stage ran no step."
        family = CounterMetricFamily("baton_stage_idle_seconds", help_text, labels=["pipeline", "stage"])
        elapsed = self._clock() - self._started
        for info in self._cluster.pipeline_infos.values():
            for stage in range(self._cluster.options.pp(info.role)):
                key = info.id, str(stage)
                # A step is reported only when it is over, and a counter must not fall when that news comes.
                idle = elapsed - counters[info.id][f"busy_seconds_{stage}"]
                self._idle[key] = max(self._idle.get(key, 0.0), idle)
                family.add_metric(key, self._idle[key])
        return family
