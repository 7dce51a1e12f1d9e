"""Reads a list of schedules page by page, for the service and for its clients."""

from collections.abc import Awaitable, Callable

from sluicegate.errors import InvalidRequest
from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.schedules import SchedulePage, ScheduleStatus


async def collect_schedules(
    read_page: Callable[[str | None, int], Awaitable[SchedulePage]],
    after: str | None,
    limit: int | None,
) -> list[ScheduleStatus]:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidRequest("limit: must be a whole number, 1 or more", "limit")
    found: list[ScheduleStatus] = []
    while True:
        size = MAX_PAGE_SIZE if limit is None else min(limit - len(found), MAX_PAGE_SIZE)
        page = await read_page(after, size)
        found += page.schedules
        if (after := page.next_cursor) is None or len(found) == limit:
            return found
