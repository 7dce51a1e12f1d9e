"""The state of the whole service in one document, for the dashboard and for operators."""

from datetime import datetime

from msgspec import Struct

from sluicegate.common.time import to_datetime
from sluicegate.handlers.catalog import Catalog
from sluicegate.ownership.node import Node
from sluicegate.tasks import TaskState


class KindOverview(Struct):
    """`declared` is false for a kind that is in the store but has no handler on this node."""

    name: str
    declared: bool
    default: bool
    counts: dict[TaskState, int]
    waiting: int


class NodeOverview(Struct):
    id: str
    name: str
    concurrency: int
    running: int
    kinds: list[str]
    started_at: datetime
    seen_at: datetime


class ScheduleOverview(Struct):
    name: str
    kind: str
    cron: str | None
    timezone: str
    every: float | None
    next_at: datetime | None


class Overview(Struct):
    """`now` is the store's clock. `oldest_due_at` is when the longest-waiting task fell due.

    `waiting` is how many of the Running and Cancelling tasks in `counts` hold no worker.
    """

    now: datetime
    capacity: int
    capacity_used: int
    waiting_capacity: int
    waiting_capacity_used: int
    counts: dict[TaskState, int]
    waiting: int
    oldest_due_at: datetime | None
    kinds: list[KindOverview]
    nodes: list[NodeOverview]
    schedules: list[ScheduleOverview]


async def read_overview(node: Node, catalog: Catalog) -> Overview:
    summary = await node.store.summary()
    totals = dict.fromkeys(TaskState, 0)
    by_kind = {kind: totals.copy() for kind in catalog.handlers}
    for kind, state, tasks in summary.counts:
        by_kind.setdefault(kind, dict.fromkeys(TaskState, 0))[state] = tasks
        totals[state] += tasks
    default = catalog.default and catalog.default.kind
    return Overview(
        to_datetime(summary.now),
        node.settings.capacity,
        summary.capacity_used,
        node.settings.waiting_capacity,
        summary.waiting_capacity_used,
        totals,
        sum(summary.waiting.values()),
        _moment(min(summary.oldest_ready.values(), default=None)),
        [
            KindOverview(
                kind,
                kind in catalog.handlers,
                kind == default,
                counts,
                summary.waiting.get(kind, 0),
            )
            for kind, counts in by_kind.items()
        ],
        [
            NodeOverview(
                each.id,
                each.name,
                each.concurrency,
                each.running,
                each.kinds,
                to_datetime(each.started_at),
                to_datetime(each.seen_at),
            )
            for each in summary.nodes
        ],
        [
            ScheduleOverview(
                each.name,
                each.draft.kind,
                each.cron,
                each.timezone,
                each.every,
                _moment(next(each.ticks_after(summary.now), None)),
            )
            for each in node.scheduler.schedules
        ],
    )


def _moment(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)
