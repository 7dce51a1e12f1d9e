"""Prometheus metrics. All of them are read from the store, so any node can answer a scrape."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from sluicegate.api.problems import problem_type_of
from sluicegate.errors import SluicegateError, Unavailable
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.quotas import Quota
from sluicegate.models.settings import Settings
from sluicegate.models.status import Status
from sluicegate.models.tasks import TaskState
from sluicegate.models.time import to_seconds
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.upkeep import BUCKETS
from sluicegate.store.statistics import Summary, Total

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_QUOTA_GAUGES: dict[str, tuple[str, Callable[[Quota], int | None]]] = {
    "running": ("Steps that have a slot.", lambda each: each.running),
    "waiting": ("Steps that wait for it.", lambda each: each.waiting),
    "limit": ("Steps that may run at once.", lambda each: each.limit),
    "used": ("Units that count against its rate.", lambda each: each.used),
    "units": ("Units that its rate allows in a period.", lambda each: each.rate and each.rate[0]),
    "paused": ("1 while it is paused or held.", lambda each: each.paused or bool(each.held_until)),
}


def count_refusal(node: Callable[[], Frontend], error: SluicegateError) -> None:
    with suppress(Unavailable):  # A service that is not running has no store to count in.
        node().totals.count_refusal(problem_type_of(error).name)


async def render(node: Frontend, kinds: Iterable[str], status: Status) -> bytes:
    # A count that is only in this node's memory is never shown: the next scrape may reach another.
    await node.totals.flush()
    gauges = _Gauges(await node.store.summary(), node.settings, kinds, await _paused(node))
    others = _Counters(await node.store.totals()), _QuotaGauges(await node.store.quotas())
    return b"".join(map(generate_latest, (_Health(status), gauges, *others)))


async def _paused(node: Frontend) -> set[str]:
    """The paused kinds. Groups are left out, because a label needs a bounded set of values."""
    found: set[str] = set()
    cursor = None
    while True:
        page = await node.operations.limits(cursor, MAX_PAGE_SIZE)
        found.update(each.kind for each in page.limits if each.kind and each.paused)
        if (cursor := page.next_cursor) is None or page.limits[-1].group:
            return found


class _Health(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        level = ("ok", "warning", "critical").index(self._status.level)
        yield GaugeMetricFamily("sluicegate_status", "0 is ok, 1 a warning and 2 critical.", level)
        concerns = GaugeMetricFamily(
            "sluicegate_concerns",
            "What needs attention. Only a kind is named, as a label needs a bounded set of values.",
            labels=["severity", "type", "subject", "kind"],
        )
        found = Counter(
            (each.severity, each.type, each.subject, (each.subject == "kind" and each.name) or "")
            for each in self._status.concerns
        )
        for labels, count in found.items():
            concerns.add_metric(labels, count)
        yield concerns


class _Counters(Collector):
    def __init__(self, totals: list[Total]) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        attempts = HistogramMetricFamily(
            "sluicegate_attempt_seconds",
            "How long attempts ran, by outcome. Its count is the number of each outcome.",
            labels=["kind", "outcome"],
        )
        refusals = CounterMetricFamily(
            "sluicegate_refusals",
            "Submissions over HTTP that were refused, by problem type.",
            labels=["reason"],
        )
        events: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        micros: Counter[tuple[str, str]] = Counter()
        for total in self._totals:
            if total.metric == "attempts":
                events[total.kind, total.label][total.bucket] = total.events
                micros[total.kind, total.label] += total.micros
            elif total.metric == "refusals":
                refusals.add_metric([total.label], total.events)
        for labels, by_bucket in events.items():
            counts = accumulate(by_bucket[bucket] for bucket in BUCKETS)
            buckets = list(zip(BUCKETS, counts, strict=True))
            attempts.add_metric(labels, buckets, to_seconds(micros[labels]))
        yield attempts
        yield refusals


class _QuotaGauges(Collector):
    def __init__(self, quotas: list[Quota]) -> None:
        self._quotas = quotas

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in _QUOTA_GAUGES.items():
            gauge = GaugeMetricFamily(f"sluicegate_quota_{name}", meaning, labels=["quota"])
            for quota in self._quotas:
                if (value := read(quota)) is not None:
                    gauge.add_metric([quota.name], value)
            yield gauge


class _Gauges(Collector):
    def __init__(
        self, summary: Summary, settings: Settings, kinds: Iterable[str], paused: set[str]
    ) -> None:
        self._summary = summary
        self._settings = settings
        self._paused = paused
        self._kinds = sorted({*kinds, *paused, *(kind for kind, _, _ in summary.counts)})

    def collect(self) -> Iterator[Metric]:
        summary, settings = self._summary, self._settings
        counts = {(kind, state): tasks for kind, state, tasks in summary.counts}
        stored = GaugeMetricFamily("sluicegate_tasks", "Tasks stored.", labels=["kind", "state"])
        oldest = GaugeMetricFamily(
            "sluicegate_oldest_queued_seconds",
            "How long the oldest task that is due, and not held by its key, has been due.",
            labels=["kind"],
        )
        waiting = GaugeMetricFamily(
            "sluicegate_waiting_tasks",
            "Running and Cancelling tasks that wait, and hold no worker.",
            labels=["kind"],
        )
        paused = GaugeMetricFamily("sluicegate_paused", "1 while it is paused.", labels=["kind"])
        for kind in self._kinds:
            paused.add_metric([kind], kind in self._paused)
            waiting.add_metric([kind], summary.waiting.get(kind, 0))
            for state in TaskState:
                stored.add_metric([kind, state], counts.get((kind, state), 0))
            waited = summary.now - summary.oldest_ready.get(kind, summary.now)
            oldest.add_metric([kind], to_seconds(waited))
        yield stored
        yield oldest
        yield waiting
        yield paused
        for name, meaning, value in (
            ("capacity", "Roots that may be Queued or wait for children.", settings.capacity),
            ("capacity_used", "Roots that count against capacity.", summary.capacity_used),
            (
                "waiting_capacity",
                "Roots that may wait for a signal or a time.",
                settings.waiting_capacity,
            ),
            (
                "waiting_capacity_used",
                "Roots that count against waiting_capacity.",
                summary.waiting_capacity_used,
            ),
            ("nodes", "Nodes using the store.", len(summary.nodes)),
        ):
            yield GaugeMetricFamily(f"sluicegate_{name}", meaning, value)
