"""Follows cursors to their end, for `Service` and for the clients: bulk calls, and schedules."""

from collections.abc import Awaitable, Callable

from sluicegate.errors import InvalidRequest, OutcomeUnknown, Unavailable
from sluicegate.models.protocol import MAX_PAGE_SIZE, BulkOutcome
from sluicegate.models.schedules import SchedulePage, ScheduleStatus

Part = Callable[[bool, str | None], Awaitable[BulkOutcome]]
"""Does the next part of a bulk call, given whether it is a dry run, and the cursor."""


async def run_in_parts(
    part: Part,
    dry_run: bool,
    confirm: Callable[[int], bool] | None,
    progress: Callable[[int], object] | None,
) -> int:
    """How many tasks a bulk call took. Raises `OutcomeUnknown` if it stops after taking some."""
    if dry_run or confirm is None:
        return (await _to_the_end(part, dry_run, None, progress)).count
    counted = await _to_the_end(part, True, None, None)
    if not counted.count or not confirm(counted.count):
        return 0
    return (await _to_the_end(part, False, counted.first_cursor, progress)).count


async def _to_the_end(
    part: Part, dry_run: bool, cursor: str | None, progress: Callable[[int], object] | None
) -> BulkOutcome:
    count, first_cursor = 0, cursor
    while True:
        try:
            outcome = await part(dry_run, cursor)
        except Unavailable as fault:
            if dry_run or not count:
                raise
            # Plain `Unavailable` would say that nothing was written.
            raise OutcomeUnknown(f"it stopped after {count:,} tasks or more: {fault}") from None
        count, cursor = count + outcome.count, outcome.next_cursor
        first_cursor = first_cursor or outcome.first_cursor
        if progress:
            progress(count)
        if cursor is None:
            return BulkOutcome(count, None, first_cursor)


async def collect_schedules(
    read_page: Callable[[str | None, int], Awaitable[SchedulePage]],
    after: str | None,
    limit: int | None,
) -> list[ScheduleStatus]:
    """The schedules named after `after`, up to `limit` of them. Raises `InvalidRequest`."""
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidRequest("limit: must be a whole number, 1 or more", "limit")
    found: list[ScheduleStatus] = []
    while True:
        size = MAX_PAGE_SIZE if limit is None else min(limit - len(found), MAX_PAGE_SIZE)
        page = await read_page(after, size)
        found += page.schedules
        if (after := page.next_cursor) is None or len(found) == limit:
            return found
