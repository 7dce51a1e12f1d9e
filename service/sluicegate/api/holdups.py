"""The schedules and groups that need attention, however many others there are."""

from msgspec import Struct

from sluicegate.models.protocol import MAX_PAGE_SIZE
from sluicegate.models.schedules import ScheduleStatus
from sluicegate.ownership.frontend import Frontend
from sluicegate.store.constants import MINUTE

RECENT_SKIP = 60 * MINUTE


class Holdups(Struct):
    """Up to 200 of each. The `schedules` are held up or paused, or skipped in the last hour."""

    schedules: list[ScheduleStatus]
    paused_groups: list[str]


async def read_holdups(node: Frontend) -> Holdups:
    names = await node.store.needing_attention(RECENT_SKIP, MAX_PAGE_SIZE)
    return Holdups(await node.operations.schedules_named(names.schedules), names.paused_groups)
