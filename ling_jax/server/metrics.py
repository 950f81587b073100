"""Collects what /metrics reports. A reply's tokens and times are counted when it ends.

The figures appear under this project's names, and also under vLLM's, for its dashboards.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from ling_jax.engine.engine import Engine
from ling_jax.engine.scheduler import Scheduler
from ling_jax.llm.request import Request
from ling_jax.server.histogram import Histogram

_Metric = TypeVar("_Metric", Counter, Gauge)
_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_TOKENS = [scale * 10**power for power in range(7) for scale in (1, 2, 5)]


def _waiting(scheduler: Scheduler) -> int:
    return sum(not sequence.finish_reason for sequence in scheduler.waiting.copy())


# Each row has a metric's names, its description, and how to read it.
_GAUGES: list[tuple[str, str, Callable[[Scheduler], int]]] = [
    (
        "ling_jax_num_requests_running vllm:num_requests_running",
        "Sequences that are running.",
        lambda x: len(x.running),
    ),
    (
        "ling_jax_num_requests_waiting vllm:num_requests_waiting",
        "Sequences that wait to start or resume.",
        _waiting,
    ),
    ("ling_jax_pages", "Cache pages in all.", lambda x: x.pages.size),
    (
        "ling_jax_pages_in_use",
        "Cache pages that running sequences hold.",
        lambda x: len(x.pages_in_use),
    ),
    ("ling_jax_cached_prefixes", "Entries in the prefix cache.", lambda x: len(x.prefixes.entries)),
]
_TOTALS: list[tuple[str, str, Callable[[Request], int]]] = [
    (
        "ling_jax_prompt_tokens vllm:prompt_tokens vllm:prefix_cache_queries",
        "Tokens of prompts.",
        lambda x: x.generation.prompt_length,
    ),
    (
        "ling_jax_cached_tokens vllm:prefix_cache_hits",
        "Prompt tokens from the prefix cache.",
        lambda x: x.generation.cached_tokens,
    ),
    (
        "ling_jax_generation_tokens vllm:generation_tokens",
        "Tokens of replies.",
        lambda x: x.reply_length,
    ),
    (
        "ling_jax_drafted_tokens vllm:spec_decode_num_draft_tokens",
        "Draft tokens that were verified.",
        lambda x: x.generation.drafted_tokens,
    ),
    (
        "ling_jax_accepted_tokens vllm:spec_decode_num_accepted_tokens",
        "Draft tokens that were accepted.",
        lambda x: x.generation.accepted_tokens,
    ),
    (
        "ling_jax_preemptions vllm:num_preemptions",
        "Times that a sequence was preempted.",
        lambda x: x.generation.preemptions,
    ),
]
_LENGTHS: list[tuple[str, str, Callable[[Request], int]]] = [
    ("vllm:request_prompt_tokens", "Tokens in a prompt.", lambda x: x.generation.prompt_length),
    (
        "vllm:request_generation_tokens vllm:request_max_num_generation_tokens",
        "Tokens in a reply.",
        lambda x: x.reply_length,
    ),
    (
        "vllm:request_params_max_tokens",
        "The most tokens that a reply could have had.",
        lambda x: x.generation.max_length - x.generation.prompt_length,
    ),
]
# These take the times at which a reply was submitted, was first run, and got each of its tokens.
_DURATIONS: list[tuple[str, str, Callable[[float, float, list[float]], list[float]]]] = [
    (
        "ling_jax_time_to_first_token_seconds vllm:time_to_first_token_seconds",
        "Includes queueing, not compiling.",
        lambda submitted, started, tokens: [tokens[0] - submitted],
    ),
    (
        "ling_jax_time_per_output_token_seconds vllm:request_time_per_output_token_seconds",
        "A reply's mean, after its first.",
        lambda submitted, started, tokens: (
            [(tokens[-1] - tokens[0]) / (len(tokens) - 1)] if len(tokens) > 1 else []
        ),
    ),
    (
        "vllm:inter_token_latency_seconds vllm:time_per_output_token_seconds",
        "From each token to the next.",
        lambda submitted, started, tokens: [after - before for before, after in pairwise(tokens)],
    ),
    (
        "vllm:e2e_request_latency_seconds",
        "From the request to its last token.",
        lambda submitted, started, tokens: [tokens[-1] - submitted],
    ),
    (
        "vllm:request_queue_time_seconds",
        "From the request to its first step.",
        lambda submitted, started, tokens: [started - submitted],
    ),
    (
        "vllm:request_prefill_time_seconds",
        "From the first step to the first token.",
        lambda submitted, started, tokens: [tokens[0] - started],
    ),
    (
        "vllm:request_decode_time_seconds",
        "From the first token to the last.",
        lambda submitted, started, tokens: [tokens[-1] - tokens[0]],
    ),
    (
        "vllm:request_inference_time_seconds",
        "From the first step to the last token.",
        lambda submitted, started, tokens: [tokens[-1] - started],
    ),
]
_VLLM_REASONS = {"cancelled": "abort"}


class Metrics:
    """The Prometheus registry of one server."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._schedulers = engine.schedulers
        self._vllm_labels = {"model_name": model_name, "engine": "0"}

        for names, text, read in _GAUGES:
            for gauge in self._series(Gauge, names, text):
                gauge.set_function(partial(self._sum, read))
        names = "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc"
        for gauge in self._series(Gauge, names, "The share of the pages that is in use, up to 1."):
            gauge.set_function(self._share_in_use)
        self._totals = [(self._series(Counter, names, text), read) for names, text, read in _TOTALS]
        self._lengths = [
            (self._histogram(names, text, _TOKENS), read) for names, text, read in _LENGTHS
        ]
        self._durations = [
            (self._histogram(names, text, _SECONDS), read) for names, text, read in _DURATIONS
        ]
        counter = partial(Counter, registry=self.registry)
        ended = "Replies that have ended."
        self._finished = counter("ling_jax_requests", ended, ["finish_reason"])
        self._successes = counter(
            "vllm:request_success", ended, [*self._vllm_labels, "finished_reason"]
        )
        self.errors = counter("ling_jax_errors", "Responses that were errors.", ["status"])

    def record(self, request: Request) -> None:
        """Counts a reply that has ended."""
        generation = request.generation
        reason = str(request.finish_reason)
        self._finished.labels(reason).inc()
        self._successes.labels(*self._vllm_labels.values(), _VLLM_REASONS.get(reason, reason)).inc()
        for counters, read in self._totals:
            for counter in counters:
                counter.inc(read(request))
        for histogram, read in self._lengths:
            histogram.observe([read(request)])
        submitted, *tokens = generation.times
        if tokens and generation.started is not None:
            for histogram, measure in self._durations:
                histogram.observe(measure(submitted, generation.started, tokens))

    def _series(self, kind: type[_Metric], names: str, text: str) -> list[_Metric]:
        """Registers a metric under each of its names."""
        series = []
        for name, labels in self._labels_by_name(names).items():
            metric = kind(name, text, list(labels), registry=self.registry)
            series.append(metric.labels(**labels) if labels else metric)
        return series

    def _histogram(self, names: str, text: str, bounds: Sequence[float]) -> Histogram:
        histogram = Histogram(self._labels_by_name(names), text, bounds)
        self.registry.register(histogram)
        return histogram

    def _labels_by_name(self, names: str) -> dict[str, dict[str, str]]:
        """vLLM's names have its labels."""
        return {x: self._vllm_labels if x.startswith("vllm:") else {} for x in names.split()}

    def _sum(self, read: Callable[[Scheduler], int]) -> int:
        return sum(map(read, self._schedulers))

    def _share_in_use(self) -> float:
        return self._sum(lambda x: len(x.pages_in_use)) / max(1, self._sum(lambda x: x.pages.size))
