"""A schedule as code declares it or a caller sets it, checked and made ready for the store."""

import datetime
import hashlib
from dataclasses import dataclass
from typing import Self, Unpack
from zoneinfo import ZoneInfo

import msgspec

from sluicegate.errors import TooLarge
from sluicegate.models.names import clean_name, invalid
from sluicegate.models.options import refuse_unknown
from sluicegate.models.schedules import SCHEDULE_OPTIONS, ScheduleOptions
from sluicegate.models.tasks import TaskDraft
from sluicegate.models.time import to_micros
from sluicegate.schedules.cron import read_zone
from sluicegate.schedules.timing import Timing
from sluicegate.store.commands import NewSchedule
from sluicegate.store.constants import UNTIL_NEXT_TICK

MAX_SCHEDULE_NAME = 150  # A tick's id adds an instant, and has 200 characters at most.
MAX_INPUT = 16_384


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    draft: TaskDraft
    timing: Timing
    catch_up: float | None
    group: str | None
    priority: int = 0

    @classmethod
    def checked(
        cls, name: str, draft: TaskDraft, priority: int = 0, /, **options: Unpack[ScheduleOptions]
    ) -> Self:
        """Raises `InvalidRequest`, naming the field at fault."""
        refuse_unknown("set_schedule", options, SCHEDULE_OPTIONS)
        given = {
            field: option.check_field(field, options.get(field, option.default))
            for field, option in SCHEDULE_OPTIONS.items()
        }
        timing = Timing.checked(given.pop("cron"), given.pop("timezone"), given.pop("every"))
        return cls(schedule_name(name), draft, timing, priority=priority, **given)

    def to_declare(self) -> NewSchedule:
        """For a schedule in code. Only nodes with that code tick it, so any `tzinfo` will do."""
        return self._stored(self.timing, is_declared=True)

    def to_set(self) -> NewSchedule:
        """For `set_schedule`. Any node may tick it, so its zone needs a name that can be stored."""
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
        # Without a priority, the version is the one that a store of format 2 holds.
        digested = (*definition, self.priority) if self.priority else definition
        version = hashlib.sha256(msgspec.json.encode(digested)).hexdigest()[:24]
        return NewSchedule(self.name, version, *definition, is_declared, self.priority)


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
        return str(datetime.timezone(zone.utcoffset(None)))  # The copy drops a custom name.
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    raise invalid("timezone", f"{zone!r} cannot be stored; give a name such as 'Europe/Berlin'")
