"""Prometheus metrics. Gauges describe the whole store; counters describe this process."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sluicegate._problem_types import PROBLEM_TYPES
from sluicegate._time import to_seconds
from sluicegate.errors import SluicegateError
from sluicegate.store.interface import Census
from sluicegate.tasks import AttemptOutcome, TaskState

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._attempts = Histogram(
            "sluicegate_attempt_seconds",
            "How long attempts ran, by outcome. Its count is the number of each outcome.",
            ["kind", "outcome"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        self._refusals = Counter(
            "sluicegate_refusals",
            "Submissions over HTTP that were refused, by problem type.",
            ["reason"],
            registry=self._registry,
        )
        self._observers: dict[tuple[str, str], Histogram] = {}

    def observe_attempt(self, kind: str, outcome: AttemptOutcome, seconds: float) -> None:
        if (kind, outcome) not in self._observers:  # labels() costs more than a no-op task
            self._observers[kind, outcome] = self._attempts.labels(kind, outcome)
        self._observers[kind, outcome].observe(seconds)

    def count_refusal(self, error: SluicegateError) -> None:
        self._refusals.labels(PROBLEM_TYPES[type(error)].name).inc()

    def render(self, census: Census, capacity: int, kinds: Iterable[str]) -> bytes:
        return generate_latest(_Gauges(census, capacity, kinds)) + generate_latest(self._registry)


class _Gauges(Collector):
    def __init__(self, census: Census, capacity: int, kinds: Iterable[str]) -> None:
        self._census = census
        self._capacity = capacity
        self._kinds = sorted({*kinds, *(kind for kind, _, _ in census.counts)})

    def collect(self) -> Iterator[Metric]:
        census = self._census
        counts = {(kind, state): tasks for kind, state, tasks in census.counts}
        stored = GaugeMetricFamily("sluicegate_tasks", "Tasks stored.", labels=["kind", "state"])
        oldest = GaugeMetricFamily(
            "sluicegate_oldest_queued_seconds",
            "How long the oldest task that is due, and not held by its key, has been due.",
            labels=["kind"],
        )
        for kind in self._kinds:
            for state in TaskState:
                stored.add_metric([kind, state], counts.get((kind, state), 0))
            waited = census.now - census.oldest_ready.get(kind, census.now)
            oldest.add_metric([kind], to_seconds(waited))
        yield stored
        yield oldest
        yield GaugeMetricFamily("sluicegate_capacity", "Tasks that may be Queued.", self._capacity)
        yield GaugeMetricFamily("sluicegate_nodes", "Nodes using the store.", len(census.nodes))
