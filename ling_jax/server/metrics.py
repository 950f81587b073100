"""Collects what /metrics reports. A reply's tokens and times are counted when it ends."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ling_jax.engine.engine import Engine
from ling_jax.engine.requests import Generation
from ling_jax.engine.scheduler import Scheduler

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_GAUGES: dict[str, tuple[str, Callable[[Scheduler], int]]] = {
    "num_requests_running": ("Sequences that are running.", lambda x: len(x.running)),
    "num_requests_waiting": ("Sequences that wait to start or resume.", lambda x: len(x.waiting)),
    "pages": ("Cache pages in all.", lambda x: x.pages.size),
    "pages_in_use": ("Cache pages that running sequences hold.", lambda x: len(x.pages_in_use)),
    "cached_prefixes": ("Entries in the prefix cache.", lambda x: len(x.prefixes.entries)),
}
_TOTALS: dict[str, tuple[str, Callable[[Generation], int]]] = {
    "prompt_tokens": ("Tokens of prompts.", lambda x: x.prompt_length),
    "cached_tokens": ("Prompt tokens from the prefix cache.", lambda x: x.cached_tokens),
    "generation_tokens": ("Tokens of replies.", lambda x: x.reply_length),
    "drafted_tokens": ("Draft tokens that were verified.", lambda x: x.drafted_tokens),
    "accepted_tokens": ("Draft tokens that were accepted.", lambda x: x.accepted_tokens),
    "preemptions": ("Times that a sequence was preempted.", lambda x: x.preemptions),
}


class Metrics:
    """The Prometheus registry of one server."""

    def __init__(self, engine: Engine) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, text: str, read: Callable[[Scheduler], int]) -> None:
            made = Gauge(f"ling_jax_{name}", text, registry=registry)
            made.set_function(lambda: sum(map(read, engine.schedulers)))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"ling_jax_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"ling_jax_{name}_seconds", text, registry=registry, buckets=_SECONDS)

        for name, (text, read) in _GAUGES.items():
            gauge(name, text, read)
        self._totals = [(counter(name, text), read) for name, (text, read) in _TOTALS.items()]
        self._finished = counter("requests", "Replies that have ended.", "finish_reason")
        self.errors = counter("errors", "Responses that were errors.", "status")
        self._first_token = seconds("time_to_first_token", "Includes queueing, not compiling.")
        self._per_token = seconds("time_per_output_token", "A reply's mean, after its first.")

    def record(self, generation: Generation) -> None:
        """Counts a reply that has ended."""
        self._finished.labels(generation.finish_reason).inc()
        for total, read in self._totals:
            total.inc(read(generation))
        times = generation.times
        if len(times) > 1:
            self._first_token.observe(max(0, times[1] - times[0]))
        if len(times) > 2:
            self._per_token.observe((times[-1] - times[1]) / (len(times) - 2))
