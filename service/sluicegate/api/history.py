"""The last hour or day as points for a chart, from the store's rollups."""

from datetime import datetime

from msgspec import Struct

from sluicegate.models.time import to_datetime, to_seconds
from sluicegate.store.constants import MINUTE
from sluicegate.store.interface import Store
from sluicegate.store.statistics import Period

SPANS = {"hour": (1, 60), "day": (15, 96)}
"""The minutes in each point, and the number of points."""


class HistoryPoint(Struct):
    """`backlog` is the most tasks that were seen Queued at once, or null if no node ran.

    The times are seconds, of the last attempts of the tasks that succeeded or failed.
    """

    start_at: datetime
    accepted: int
    succeeded: int
    failed: int
    cancelled: int
    backlog: int | None
    mean_wait: float | None
    max_wait: float | None
    mean_run: float | None
    max_run: float | None


class History(Struct):
    """Each point covers `step` seconds. The oldest comes first, and the last is still filling."""

    now: datetime
    kind: str | None
    step: int
    points: list[HistoryPoint]


async def read_history(store: Store, span: str, kind: str | None) -> History:
    minutes, count = SPANS[span]
    rollups = await store.rollups(kind, minutes, count)
    stored = {period.start_at: period for period in rollups.periods}
    step = minutes * MINUTE
    last = rollups.now // step * step
    starts = range(last - (count - 1) * step, last + 1, step)
    points = [_point(stored.get(start) or Period(start)) for start in starts]
    return History(to_datetime(rollups.now), kind, 60 * minutes, points)


def _point(period: Period) -> HistoryPoint:
    def seconds(micros: int, tasks: int = 1) -> float | None:
        return to_seconds(micros // tasks) if period.timed else None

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
    )
