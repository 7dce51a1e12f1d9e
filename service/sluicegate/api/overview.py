"""The state of the whole service in one document, for the dashboard and for operators."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.tasks import TaskState
from sluicegate.models.time import to_datetime
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.lease import BEATS_PER_TIMEOUT
from sluicegate.ownership.node import Node
from sluicegate.store.statistics import NodeStatus, Summary

BEATS_TO_BE_LATE = 3


class KindOverview(Struct):
    """`declared` is false for a kind that is in the store but has no handler on this node.

    `queue`, `limit` and `rate` are those that the code declares.
    """

    name: str
    declared: bool
    default: bool
    counts: dict[TaskState, int]
    waiting: int
    queue: str | None
    limit: int | None
    rate: tuple[int, float] | None
    oldest_due_at: datetime | None


class NodeOverview(Struct):
    """A node is late once it has missed three heartbeats."""

    id: str
    name: str
    concurrency: int
    running: int
    kinds: list[str]
    started_at: datetime
    seen_at: datetime
    status: Literal["alive", "late"]


class LostNodeOverview(Struct):
    """A node that died or fell silent in the last hour. `tasks` were taken from it."""

    id: str
    name: str
    started_at: datetime
    seen_at: datetime
    lost_at: datetime
    tasks: int


class ScheduleOverview(Struct):
    """One that this node declares. `GET /schedules` has them all, and says more."""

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
    lost_nodes: list[LostNodeOverview]
    schedules: list[ScheduleOverview]


async def read_overview(node: Frontend, catalog: Catalog) -> Overview:
    summary = await node.store.summary()
    declared = [*node.scheduler.declared] if isinstance(node, Node) else []
    totals = dict.fromkeys(TaskState, 0)
    by_kind = {kind: totals.copy() for kind in catalog.handlers}
    for kind, state, tasks in summary.counts:
        by_kind.setdefault(kind, dict.fromkeys(TaskState, 0))[state] = tasks
        totals[state] += tasks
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
            _kind(kind, catalog.handlers.get(kind), counts, summary)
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
        [
            ScheduleOverview(
                each.name, each.kind, each.cron, each.timezone, each.every, each.next_at
            )
            for each in await node.operations.schedules_named(declared[:MAX_PAGE_SIZE])
        ],
    )


def _kind(
    name: str, handler: Handler | None, counts: dict[TaskState, int], summary: Summary
) -> KindOverview:
    waiting, due = summary.waiting.get(name, 0), _moment(summary.oldest_ready.get(name))
    if handler is None:
        return KindOverview(name, False, False, counts, waiting, None, None, None, due)
    declared = handler.queue, handler.limit, handler.rate
    return KindOverview(name, True, handler.default, counts, waiting, *declared, due)


def _node(node: NodeStatus, now: int) -> NodeOverview:
    is_late = now - node.seen_at > node.timeout * BEATS_TO_BE_LATE / BEATS_PER_TIMEOUT
    return NodeOverview(
        node.id,
        node.name,
        node.concurrency,
        node.running,
        node.kinds,
        to_datetime(node.started_at),
        to_datetime(node.seen_at),
        "late" if is_late else "alive",
    )


def _moment(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)
