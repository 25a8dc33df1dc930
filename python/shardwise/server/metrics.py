"""What /metrics reports. No label holds a client's text, so the number of series is bounded."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwise import _core
from shardwise.errors import Error
from shardwise.server.queue import Queue
from shardwise.server.routes import Tally

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class _EngineCollector(Collector):
    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._engine.stats()
        except Error:
            stats = None
        yield GaugeMetricFamily("shardwise_engine_up", "Whether the engine works.", stats is not None)
        if stats is None:
            return
        for name, meaning, value in [
            ("sequences_running", "Sequences in the running batch.", stats.running),
            ("sequences_waiting", "Sequences that wait for room in the batch or the KV cache.", stats.waiting),
            ("kv_pages_used", "KV cache pages that sequences hold.", stats.pages_in_use),
            ("kv_pages_cached", "KV cache pages that only the prefix cache holds.", stats.pages_cached),
            ("kv_pages_capacity", f"The cap on KV cache pages, of {_core.PAGE_TOKENS} tokens.", stats.page_capacity),
        ]:
            yield GaugeMetricFamily(f"shardwise_{name}", meaning, value)
        for name, meaning, value in [
            ("steps", "Forward passes.", stats.steps),
            ("preemptions", "Times that a sequence gave up its pages, to be resumed later.", stats.preemptions),
            ("prefix_hit_tokens", "Tokens that came from the prefix cache.", stats.prefix_hit_tokens),
            ("drafted_tokens", "Drafts that were checked.", stats.drafted_tokens),
            ("accepted_tokens", "Drafts that became tokens.", stats.accepted_tokens),
        ]:
            yield CounterMetricFamily(f"shardwise_{name}", meaning, value)


class Metrics:
    def __init__(self, engine: _core.Engine, queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)
        length = Gauge("shardwise_queue_length", "Choices that count against --max-queue.", registry=registry)
        length.set_function(lambda: queue.length)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"shardwise_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"shardwise_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests that have ended. 499: the client left.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have ended.")
        self._completion_tokens = counter("completion_tokens", "New tokens of requests that have ended.")
        self._first_token = histogram("first_token", "From a request's arrival to its first token.")
        self._between_tokens = histogram("between_tokens", "Each finished request's mean time between tokens.")
        self._duration = histogram("request", "From a request's arrival to its last token.")

    def record(self, route: str, status: int, tally: Tally) -> None:
        self._requests.labels(route, status).inc()
        self._prompt_tokens.inc(tally.usage.prompt_tokens)
        self._completion_tokens.inc(tally.usage.completion_tokens)
        if tally.first_token is None:
            return
        now = time.monotonic()
        self._first_token.observe(tally.first_token - tally.arrived)
        if tally.longest_choice:
            self._duration.observe(now - tally.arrived)
        if tally.longest_choice > 1:
            self._between_tokens.observe((now - tally.first_token) / (tally.longest_choice - 1))
