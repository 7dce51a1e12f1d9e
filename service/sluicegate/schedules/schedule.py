"""A schedule as code declares it or a caller sets it, checked and made ready for the store."""

import datetime
import hashlib
from dataclasses import dataclass
from typing import Self, TypedDict
from zoneinfo import ZoneInfo

import msgspec

from sluicegate.errors import TooLarge
from sluicegate.handlers.options import seconds
from sluicegate.models.names import clean_group, clean_name, invalid
from sluicegate.models.tasks import Duration, GroupName, TaskDraft
from sluicegate.models.time import to_micros
from sluicegate.schedules.cron import read_zone
from sluicegate.schedules.timing import Timing
from sluicegate.store.commands import NewSchedule
from sluicegate.store.constants import UNTIL_NEXT_TICK

MAX_SCHEDULE_NAME = 150  # A tick's id adds an instant, and has 200 characters at most.
MAX_INPUT = 16_384


class ScheduleOptions(TypedDict, total=False):
    """What `set_schedule` takes besides the work. `schedule` says what each means."""

    cron: str | None
    timezone: str | datetime.tzinfo
    every: Duration | None
    catch_up: Duration | None
    group: GroupName | None


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    draft: TaskDraft
    timing: Timing
    catch_up: float | None
    group: str | None

    @classmethod
    def checked(
        cls,
        name: str,
        draft: TaskDraft,
        *,
        cron: str | None = None,
        timezone: str | datetime.tzinfo = "UTC",
        every: Duration | None = None,
        catch_up: Duration | None = None,
        group: GroupName | None = None,
    ) -> Self:
        """Raises `InvalidRequest`, naming the field at fault."""
        return cls(
            schedule_name(name),
            draft,
            Timing.checked(cron, timezone, every),
            None if catch_up is None else seconds("catch_up", catch_up, 1),
            None if group is None else clean_group(group),
        )

    def to_declare(self) -> NewSchedule:
        """Only nodes that declare it tick it, so its zone can be any object."""
        return self._stored(self.timing, is_declared=True)

    def to_set(self) -> NewSchedule:
        """Any node may tick it, and has only the store to go by."""
        if (size := len(self.draft.json.encode())) > MAX_INPUT:
            raise TooLarge(
                f"input: has {size:,} bytes, over a schedule's limit of {MAX_INPUT:,}", "input"
            )
        timing = self.timing
        zone = read_zone(zone_name(timing.zone))
        return self._stored(Timing(timing.cron, timing.fields, zone, timing.every), False)

    def _stored(self, timing: Timing, is_declared: bool) -> NewSchedule:
        catch_up = UNTIL_NEXT_TICK if self.catch_up is None else to_micros(self.catch_up)
        definition = (self.draft, self.group, timing.stored, catch_up)
        version = hashlib.sha256(msgspec.json.encode(definition)).hexdigest()[:24]
        return NewSchedule(self.name, version, *definition, is_declared)


def schedule_name(text: object) -> str:
    name = clean_name("name", text)
    if len(name) > MAX_SCHEDULE_NAME:
        raise invalid("name", f"has {len(name)} characters, over the limit of {MAX_SCHEDULE_NAME}")
    if "/" in name or name in (".", ".."):
        raise invalid("name", "must not contain '/', or be '.' or '..'")
    return name


def zone_name(zone: datetime.tzinfo) -> str:
    """The name by which another machine finds the same zone."""
    if isinstance(zone, datetime.timezone):
        return str(datetime.timezone(zone.utcoffset(None)))  # Its own name can be anything.
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    raise invalid("timezone", f"{zone!r} cannot be stored; give a name such as 'Europe/Berlin'")
