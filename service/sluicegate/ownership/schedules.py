"""Reads and writes stored schedules, for callers and for the scheduler."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from sluicegate.errors import (
    InvalidRequest,
    ScheduleNotFound,
    ScheduleRefused,
    TaskConflict,
    Unavailable,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.names import clean_group, clean_name
from sluicegate.models.schedules import SchedulePage, ScheduleRun, ScheduleStatus, SkippedTick
from sluicegate.models.settings import Settings
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import Task, TaskId
from sluicegate.models.text import size_of
from sluicegate.models.time import to_datetime, to_seconds
from sluicegate.ownership.admission import group_full, queue_full
from sluicegate.ownership.committer import Committer, after_commit
from sluicegate.schedules.schedule import Schedule
from sluicegate.schedules.scheduler import PlannedTick
from sluicegate.schedules.timing import StoredTiming, read_timing
from sluicegate.store.commands import (
    SCHEDULES,
    Admit,
    Amend,
    Amendment,
    Define,
    NewSchedule,
    NewTick,
    ScheduleAction,
    Tick,
    Ticked,
)
from sluicegate.store.constants import UNTIL_NEXT_TICK
from sluicegate.store.interface import Store
from sluicegate.store.rows import ScheduleRow


class Schedules:
    def __init__(
        self, store: Store, committer: Committer, settings: Settings, catalog: Catalog
    ) -> None:
        self._store = store
        self._committer = committer
        self._settings = settings
        self._catalog = catalog
        self.on_change: Callable[[], None] = lambda: None

    async def set(self, schedule: Schedule) -> ScheduleStatus:
        verdict = await self.define(new := schedule.to_set())
        if verdict == "declared":
            raise _declared(new.name)
        if verdict == "too_many":
            raise ScheduleRefused(f"there are {SCHEDULES:,} schedules, which is the limit")
        return await self._changed(new.name)

    async def amend(self, name: str, action: ScheduleAction) -> bool:
        """Returns false if there is no such schedule."""
        verdict = await self._committer.request(Amend, Amendment(name, action))
        if verdict == "declared":
            raise _declared(name)
        return verdict == "done"

    async def switch(self, name: str, action: ScheduleAction) -> ScheduleStatus:
        if not await self.amend(name, action):
            raise _not_found(name)
        return await self._changed(name)

    async def run(self, name: str, task_id: TaskId) -> Task | None:
        """Submits a run by hand. Returns the earlier run that stands in its place, if any."""
        while True:  # The loop repeats only if another write came between the read and the tick.
            row = await self._row(name)
            new = row.schedule.task(task_id)
            found = await self._store.get([task_id, *filter(None, [row.unfinished])])
            if (same := found.get(task_id)) and same.task.key != row.schedule.key.lstrip():
                raise TaskConflict(
                    f"the id {task_id!r} belongs to a task that is no run of {name!r}"
                )
            if earlier := same or found.get(row.unfinished or ""):
                return earlier.task
            tick = NewTick(name, row.schedule.version, task_id)
            ticked = await self.tick([PlannedTick(tick, new)])
            if ticked.admitted.stored.pop(task_id, None) is not None:  # The first caller wins.
                return None
            if task_id in ticked.admitted.contended:
                raise Unavailable(f"{task_id!r} had to give way to an open transaction; try again")
            if ticked.outcomes.get(name) == "capacity":
                if new.group and new.group in ticked.admitted.full_groups:
                    raise group_full(new.group, ticked.admitted.full_groups[new.group])
                raise queue_full(self._settings, ticked.admitted.too_many_wait)

    async def page(self, group: object, after: str | None, limit: int) -> SchedulePage:
        rows = await self._store.schedules(
            None if group is None else clean_group(group),
            "" if after is None else clean_name("cursor", after),
            limit + 1,
        )
        statuses = [status_of(row) for row in rows[:limit]]
        return SchedulePage(statuses, statuses[-1].name if len(rows) > limit else None)

    async def named(self, names: Sequence[str]) -> list[ScheduleStatus]:
        rows = await self._store.schedules_named(names) if names else []
        return [status_of(row) for row in rows]

    async def define(self, schedule: NewSchedule) -> str:
        return await self._committer.request(Define, schedule, size_of(schedule.draft.input))

    async def tick(self, plans: Sequence[PlannedTick]) -> Ticked:
        for_run = self._catalog.for_run
        plans = [
            PlannedTick(tick, task and msgspec.structs.replace(task, draft=for_run(task.draft)))
            for tick, task in plans
        ]
        size = sum(size_of(plan.task.draft.input) for plan in plans if plan.task)
        return await self._committer.request(self._tick_command, plans, size)

    def _tick_command(self, requests: Sequence[Sequence[PlannedTick]]) -> Tick:
        """Of two plans with one name or one id, the first is sent, and the other tries again."""
        ticks: dict[str, NewTick] = {}
        tasks: dict[TaskId, NewTask] = {}
        for plans in requests:
            for tick, task in plans:
                if tick.name not in ticks and tick.task not in tasks:
                    ticks[tick.name] = tick
                    tasks |= {task.id: task} if task else {}
        settings = self._settings
        bounds = settings.capacity, settings.waiting_capacity, settings.group_capacity
        return Tick([*ticks.values()], Admit([*tasks.values()], *bounds))

    async def _changed(self, name: str) -> ScheduleStatus:
        self.on_change()
        return status_of(await after_commit(self._row(name)))

    async def _row(self, name: str) -> ScheduleRow:
        for row in await self._store.schedules_named([name]):
            return row
        raise _not_found(name)


def status_of(row: ScheduleRow) -> ScheduleStatus:
    schedule = row.schedule
    timing = msgspec.json.decode(schedule.timing, type=StoredTiming)
    next_at, held_by = row.next_at, row.held_by
    if row.origin == "undeclared":
        next_at, held_by = None, "undeclared"
    elif row.is_paused:
        next_at = held_by = None
    elif next_at is None:
        with suppress(InvalidRequest):  # A declared zone may be unknown here.
            # Of the ticks from before it was defined, a `catch_up` makes up only the last.
            span = read_timing(schedule.timing).span(schedule.settled_at, schedule.begins_at)
            next_at = span.following if span.last is None else span.last
    last_run = last_skip = None
    if row.last_at is not None and row.last_task:
        last_run = ScheduleRun(to_datetime(row.last_at), row.last_task, row.last_state)
    if row.skipped_at is not None and row.skipped_for:
        last_skip = SkippedTick(to_datetime(row.skipped_at), row.skipped_for)
    return ScheduleStatus(
        name=schedule.name,
        kind=schedule.kind,
        input=msgspec.Raw(schedule.input.partition("\n")[0]),
        group=schedule.group,
        cron=timing.cron,
        timezone=timing.timezone if timing.cron else "UTC",
        every=timing.every,
        catch_up=None if schedule.catch_up == UNTIL_NEXT_TICK else to_seconds(schedule.catch_up),
        declared=row.origin != "set",
        paused=bool(row.is_paused),
        held_by=held_by,
        next_at=None if next_at is None else to_datetime(next_at),
        last_run=last_run,
        skipped=row.skipped,
        last_skip=last_skip,
    )


def _not_found(name: str) -> ScheduleNotFound:
    return ScheduleNotFound(f"no schedule has the name {name!r}")


def _declared(name: str) -> ScheduleRefused:
    return ScheduleRefused(
        f"a live node declares {name!r} in its code; change it there, or pause it"
    )
