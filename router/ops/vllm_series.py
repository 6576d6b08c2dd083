"""The series that vLLM's Grafana dashboard reads, under vLLM's names."""

from collections.abc import Container, Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from baton.router.dispatch.traces import Trace
from baton.router.ops.histogram import GAP_BUCKETS, WAIT_BUCKETS, Histogram

_TOKEN_BUCKETS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "request_queue_time_seconds": ("The part of the time to first token spent queued.", WAIT_BUCKETS),
    "request_prefill_time_seconds": ("The rest of the time to first token.", WAIT_BUCKETS),
    "request_decode_time_seconds": ("From a choice's first token to its last.", WAIT_BUCKETS),
    "request_time_per_output_token_seconds": ("A choice's mean gap between tokens.", GAP_BUCKETS),
    "request_prompt_tokens": ("The length of a prompt.", _TOKEN_BUCKETS),
    "request_generation_tokens": ("The length of a choice.", _TOKEN_BUCKETS),
    "request_max_num_generation_tokens": ("The length of a call's longest choice.", _TOKEN_BUCKETS),
}
_FINISHED_REASONS = {"stop": "stop", "length": "length", "aborted": "abort", "error": "error"}


class VllmSeries:
    def __init__(self, model_name: str, shared: Mapping[str, Histogram]) -> None:
        """`shared` holds the histograms that Baton has under a name of its own too."""
        self._model_name = model_name
        self._shared = shared
        self._own = {name: Histogram(buckets) for name, (_, buckets) in _HISTOGRAMS.items()}
        self._longest: dict[str, int] = {}  # by call, until its last choice ends

    def first_token(self, trace: Trace, queued: float, total: float) -> None:
        self._own["request_queue_time_seconds"].observe(queued)
        self._own["request_prefill_time_seconds"].observe(total - queued)
        self._own["request_prompt_tokens"].observe(trace.prompt_tokens)

    def ended(self, traces: Sequence[Trace], live_calls: Container[str]) -> None:
        for trace in traces:
            if trace.first_token is None or trace.last_token is None:
                continue
            tokens, seconds = trace.completion_tokens, trace.last_token - trace.first_token
            self._own["request_generation_tokens"].observe(tokens)
            self._own["request_decode_time_seconds"].observe(seconds)
            if tokens > 1:
                self._own["request_time_per_output_token_seconds"].observe(seconds / (tokens - 1))
            self._longest[trace.id] = max(tokens, self._longest.get(trace.id, 0))
        for trace in traces:
            if trace.id in self._longest and trace.id not in live_calls:
                self._own["request_max_num_generation_tokens"].observe(self._longest.pop(trace.id))

    def families(self, outcomes: Mapping[str, int], prompt: int, cached: int, generated: int) -> Iterator[Metric]:
        """The last three count tokens."""
        for name, histogram in {**self._shared, **self._own}.items():
            help_text = _HISTOGRAMS[name][0] if name in _HISTOGRAMS else "Measured at the router."
            family = HistogramMetricFamily(f"vllm:{name}", help_text, labels=["model_name"])
            yield histogram.add_to(family, self._model_name)
        for name, help_text, count in (
            ("prompt_tokens", "Prompt tokens of answered requests.", prompt),
            ("generation_tokens", "Tokens sampled.", generated),
            ("prefix_cache_queries", "Prompt tokens of answered requests.", prompt),
            ("prefix_cache_hits", "Those that a prefix cache held.", cached),
        ):
            counter = CounterMetricFamily(f"vllm:{name}", help_text, labels=["model_name"])
            counter.add_metric([self._model_name], count)
            yield counter
        ended = CounterMetricFamily("vllm:request_success", "Ended requests.", labels=["finished_reason", "model_name"])
        for outcome, reason in _FINISHED_REASONS.items():
            ended.add_metric([reason, self._model_name], outcomes[outcome])
        yield ended
