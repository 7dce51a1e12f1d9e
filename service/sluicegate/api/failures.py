"""The Failed tasks, grouped by kind and by the type of their error."""

from datetime import datetime

import msgspec
from msgspec import Struct

from sluicegate.models.tasks import TaskError, TaskId
from sluicegate.models.time import to_datetime
from sluicegate.store.interface import Store
from sluicegate.store.statistics import StoredFailures

GROUPS_SHOWN = 50


class FailureSample(Struct):
    id: TaskId
    message: str
    traceback: str | None


class FailureGroup(Struct):
    """`count` includes children, and `roots` does not. The sample is the latest failure."""

    kind: str
    error: str
    count: int
    roots: int
    first_at: datetime
    last_at: datetime
    sample: FailureSample


class Failures(Struct):
    """The groups that failed last come first, and `more` are left out. It was read at `now`."""

    now: datetime
    groups: list[FailureGroup]
    more: int


async def read_failures(store: Store, kind: str | None, since: int) -> Failures:
    now, total, groups = await store.failures(kind, since, GROUPS_SHOWN)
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
