"""Reads the answers of the routes under `/overview`, each of which sums up many tasks."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.models.access import Access, bounds_of
from sluicegate.models.overview import (
    SPANS,
    DeclaredKind,
    FailureGroup,
    Failures,
    FailureSample,
    FoundGroups,
    History,
    HistoryPoint,
    Holdups,
    KindOverview,
    LostNodeOverview,
    NodeOverview,
    Overview,
    Viewer,
)
from sluicegate.models.status import Status
from sluicegate.models.tasks import TaskError, TaskState
from sluicegate.models.time import to_datetime, to_seconds
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.health import is_late, is_silent
from sluicegate.ownership.limits import as_limits
from sluicegate.store.constants import MINUTE
from sluicegate.store.histograms import percentile
from sluicegate.store.interface import Store
from sluicegate.store.statistics import DeclaredLimits, NodeStatus, Period, StoredFailures, Summary

T = TypeVar("T")

FAILURE_GROUPS_SHOWN = 100
GROUPS_SHOWN = 50
CACHE_TIME_RATIO = 100  # So one view keeps the store busy for at most about 1% of the time.
MAX_CACHE_TIME = 30  # After a write, the dashboard asks for fresh answers for longer than this.


async def read_overview(node: Frontend, catalog: Catalog) -> Overview:
    summary = await node.store.summary()
    declared: dict[str, list[DeclaredLimits]] = {}
    for limits in await node.store.declared_limits():
        declared.setdefault(limits.kind, []).append(limits)
    totals = dict.fromkeys(TaskState, 0)
    by_kind = {kind: totals.copy() for kind in [*catalog.handlers, *sorted(declared)]}
    for kind, state, tasks in summary.counts:
        by_kind.setdefault(kind, dict.fromkeys(TaskState, 0))[state] = tasks
        totals[state] += tasks
    return Overview(
        to_datetime(summary.now),
        node.settings.capacity,
        summary.capacity_used,
        node.settings.waiting_capacity,
        summary.waiting_capacity_used,
        next((each[0].group_limit for each in declared.values()), node.settings.group_limit),
        node.settings.group_capacity,
        totals,
        sum(summary.waiting.values()),
        _moment(min(summary.oldest_ready.values(), default=None)),
        [
            _kind(kind, catalog.handlers.get(kind), declared.get(kind, []), counts, summary)
            for kind, counts in by_kind.items()
        ],
        [_node(each, summary.now) for each in summary.nodes],
        [
            LostNodeOverview(
                each.id,
                each.name,
                to_datetime(each.started_at),
                to_datetime(each.seen_at),
                to_datetime(each.lost_at),
                each.tasks,
            )
            for each in summary.lost_nodes
        ],
    )


async def read_viewer(store: Store, catalog: Catalog, access: Access) -> Viewer:
    kinds = [DeclaredKind(each.kind, each.default) for each in catalog.handlers.values()]
    bounds, now = bounds_of(access), to_datetime((await store.summary()).now)
    can = sorted(each for each in access.can if each != "submit" or access.task is UNSET)
    group = None if access.group is UNSET else str(access.group)
    return Viewer(now, can, bool(bounds.keys() - {"can"}), group, kinds)


def _kind(
    name: str,
    handler: Handler | None,
    declared: list[DeclaredLimits],
    counts: dict[TaskState, int],
    summary: Summary,
) -> KindOverview:
    limit, rate = (handler.limit, handler.rate) if handler else (None, None)
    if declared:
        limit = max((each.max_running for each in declared), key=lambda most: most or math.inf)
        rates = [
            (each.max_starts, to_seconds(each.period)) if each.max_starts and each.period else None
            for each in declared
        ]
        rate = max(rates, key=lambda each: each[0] / each[1] if each else math.inf)
    return KindOverview(
        name,
        handler is not None,
        handler is not None and handler.default,
        counts,
        summary.waiting.get(name, 0),
        handler.queue if handler else None,
        limit,
        rate,
        _moment(summary.oldest_ready.get(name)),
    )


async def find_groups(store: Store, text: str) -> FoundGroups:
    found = await store.largest_groups(text, GROUPS_SHOWN + 1)
    shown = found[:GROUPS_SHOWN]
    limits = [as_limits(stored) for _, stored in shown if stored]
    return FoundGroups([group for group, _ in shown], limits, len(found) > GROUPS_SHOWN)


def _node(node: NodeStatus, now: int) -> NodeOverview:
    return NodeOverview(
        node.id,
        node.name,
        node.concurrency,
        node.running,
        node.kinds,
        to_datetime(node.started_at),
        to_datetime(node.seen_at),
        "silent" if is_silent(node, now) else "late" if is_late(node, now) else "alive",
    )


def _moment(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)


async def read_history(store: Store, span: str, kind: str | None) -> History:
    minutes, count = SPANS[span]
    rollups = await store.rollups(kind, minutes, count)
    stored = {period.start_at: period for period in rollups.periods}
    step = minutes * MINUTE
    last = rollups.now // step * step
    starts = range(last - (count - 1) * step, last + 1, step)
    periods = [stored.get(start) or Period(start) for start in starts]
    points = [*map(_point, periods)]
    return History(to_datetime(rollups.now), kind, 60 * minutes, points, _point(_whole(periods)))


def _whole(periods: list[Period]) -> Period:
    return Period(
        periods[0].start_at,
        sum(each.accepted for each in periods),
        sum(each.succeeded for each in periods),
        sum(each.failed for each in periods),
        sum(each.cancelled for each in periods),
        max((each.backlog for each in periods if each.backlog is not None), default=None),
        sum(each.timed for each in periods),
        sum(each.total_wait for each in periods),
        max(each.max_wait for each in periods),
        sum(each.total_run for each in periods),
        max(each.max_run for each in periods),
        sum((Counter(each.waits) for each in periods), Counter[int]()),
        sum((Counter(each.runs) for each in periods), Counter[int]()),
    )


def _point(period: Period) -> HistoryPoint:
    def seconds(micros: int | None, tasks: int = 1) -> float | None:
        return to_seconds(micros // tasks) if period.timed and micros is not None else None

    return HistoryPoint(
        to_datetime(period.start_at),
        period.accepted,
        period.succeeded,
        period.failed,
        period.cancelled,
        period.backlog,
        mean_wait=seconds(period.total_wait, period.timed),
        max_wait=seconds(period.max_wait),
        mean_run=seconds(period.total_run, period.timed),
        max_run=seconds(period.max_run),
        median_wait=seconds(percentile(period.waits, 0.5, period.max_wait)),
        p99_wait=seconds(percentile(period.waits, 0.99, period.max_wait)),
        median_run=seconds(percentile(period.runs, 0.5, period.max_run)),
        p99_run=seconds(percentile(period.runs, 0.99, period.max_run)),
    )


async def read_failures(store: Store, kind: str | None, since: int) -> Failures:
    now, total, groups = await store.failures(kind, since, FAILURE_GROUPS_SHOWN)
    return Failures(to_datetime(now), list(map(_group, groups)), total - len(groups))


def _group(stored: StoredFailures) -> FailureGroup:
    error = msgspec.json.decode(stored.error, type=TaskError)
    traceback = stored.traceback and msgspec.json.decode(stored.traceback)
    return FailureGroup(
        stored.kind,
        error.type,
        stored.tasks,
        stored.roots,
        to_datetime(stored.first_at),
        to_datetime(stored.last_at),
        FailureSample(stored.id, error.message, traceback),
    )


async def read_holdups(node: Frontend, status: Status) -> Holdups:
    named = [(each.subject, each.type, each.name) for each in status.concerns if each.name]
    schedules = [name for subject, _, name in named if subject == "schedule"]
    groups = [name for subject, type, name in named if (subject, type) == ("group", "paused")]
    return Holdups(await node.operations.schedules_named(schedules), sorted(groups))


class SharedReads:
    """Lets viewers share a costly read, so that open dashboards cannot slow the work down.

    An answer is cached for a time in proportion to what it cost, so a cheap one is never old.
    """

    def __init__(self) -> None:
        self._reads: dict[Hashable, asyncio.Task[Any]] = {}

    async def get(
        self, key: Hashable, read: Callable[[], Coroutine[Any, Any, T]], *, fresh: bool
    ) -> T:
        loop = asyncio.get_running_loop()
        task: asyncio.Task[T] | None = self._reads.get(key)
        if fresh or task is None or task.get_loop() is not loop:
            task = self._reads[key] = loop.create_task(read(), name="sluicegate-view")
            task.add_done_callback(partial(self._keep, key, loop.time()))
        return await asyncio.shield(task)

    def _keep(self, key: Hashable, started_at: float, task: asyncio.Task[Any]) -> None:
        if task.cancelled() or task.exception():
            self._forget(key, task)
        else:
            loop = task.get_loop()
            seconds = min((loop.time() - started_at) * CACHE_TIME_RATIO, MAX_CACHE_TIME)
            loop.call_later(seconds, self._forget, key, task)

    def _forget(self, key: Hashable, task: asyncio.Task[Any]) -> None:
        if self._reads.get(key) is task:  # Otherwise a fresh read has taken its place.
            del self._reads[key]
