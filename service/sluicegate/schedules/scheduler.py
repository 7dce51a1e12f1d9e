"""Turns stored schedules into tasks.

There is no leader. Any node reads the schedules that are due, works out their ticks, and sends each
tick with the state that it read. The store takes the first tick that matches its state, and submits
the task in the same transaction. Between ticks, each heartbeat says when the next schedule is due.
"""

import asyncio
import logging
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Protocol

from sluicegate.errors import InvalidRequest, Unavailable
from sluicegate.models.submits import NewTask
from sluicegate.models.text import size_of
from sluicegate.models.time import to_micros, to_seconds
from sluicegate.schedules.schedule import Schedule
from sluicegate.schedules.tick_history import TickHistory
from sluicegate.schedules.timing import Timing, read_timing
from sluicegate.store.commands import NewSchedule, NewTick, Renewed, Ticked
from sluicegate.store.constants import BYTE_BUDGET, CLOCK_SLACK
from sluicegate.store.interface import Store
from sluicegate.store.rows import StoredSchedule

log = logging.getLogger("sluicegate")

RETRY_INTERVAL = 0.5
LONGEST_SLEEP = 15.0  # With a long `node_timeout`, heartbeats are too rare to rely on.
SCHEDULES_PER_ROUND = 100
PLANNING_TIME = 0.05  # A round blocks the loop for about this long at most.
LOGGED_SKIPS = 10

_span = lru_cache(maxsize=1024)(Timing.span)  # Many schedules ask for the same span at once.


class PlannedTick(NamedTuple):
    """One schedule's part of a `Tick` command, and the task that it submits, if any."""

    tick: NewTick
    task: NewTask | None = None


class Writer(Protocol):
    """Commits the scheduler's writes."""

    async def define(self, schedule: NewSchedule) -> str: ...
    async def tick(self, plans: Sequence[PlannedTick]) -> Ticked: ...


class Scheduler:
    def __init__(self, store: Store, writer: Writer) -> None:
        self._store = store
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._last_reading = (0, 0.0)
        self._woken = asyncio.Event()
        self._stopped = False
        self._due_at: int | None = None
        self._retry_at = self._declare_at = 0.0  # By the loop's clock.
        self.declared: dict[str, Schedule] = {}
        self._to_declare: list[NewSchedule] = []
        self._must_declare_all = False

    async def declare(self, schedules: Sequence[Schedule]) -> None:
        self.declared = {each.name: each for each in schedules}
        self._must_declare_all = True
        with suppress(Unavailable):  # The first round tries again.
            await self._declare()

    async def run(self) -> None:
        while not self._stopped:
            self._woken.clear()
            try:
                await self._declare()
                seconds = await self._tick()
            except Unavailable:  # The committer has logged the cause.
                await asyncio.sleep(RETRY_INTERVAL)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._woken.wait()

    def stop(self) -> None:
        self._stopped = True

    def wake(self) -> None:
        self._woken.set()

    def note_heartbeat(self, renewed: Renewed) -> None:
        if self.declared and not renewed.declares and len(self._to_declare) < len(self.declared):
            self._must_declare_all = True  # The lease lapsed, and the declarations with it.
        due_at = renewed.schedules_due_at
        is_sooner = due_at is not None and (self._due_at is None or due_at < self._due_at)
        if is_sooner or self._to_declare or self._must_declare_all:
            self._woken.set()

    def now(self) -> int:
        """The store's time, reckoned from its last commit."""
        then, read_at = self._last_reading
        return then + to_micros(self._loop.time() - read_at)

    def note_time(self, now: int) -> None:
        """Takes a commit's timestamp. If the store's clock has jumped ahead, ticks may be due."""
        if self._due_at is not None and now - self.now() > to_micros(0.25):
            self._woken.set()
        self._last_reading = (now, self._loop.time())

    async def _declare(self) -> None:
        """Stores the declared schedules. One that a live node declares otherwise is retried."""
        is_first_try = self._must_declare_all
        if is_first_try:
            self._to_declare = [each.to_declare() for each in self.declared.values()]
            self._must_declare_all = False
        elif not self._to_declare or self._loop.time() < self._declare_at:
            return
        sent = self._to_declare
        verdicts = await asyncio.gather(*(self._writer.define(each) for each in sent))
        self._declare_at = self._loop.time() + RETRY_INTERVAL
        self._to_declare = [
            each for each, verdict in zip(sent, verdicts, strict=True) if verdict != "stored"
        ]
        if is_first_try and self._to_declare:
            log.warning(
                "another live node declares these schedules differently, and its version holds"
                " until it stops: %.500s",
                ", ".join(each.name for each in self._to_declare),
            )

    async def _tick(self) -> float:
        """Commits the ticks of some due schedules. Returns the seconds until the next round."""
        retries = self._loop.time() >= self._retry_at
        found = await self._store.due_schedules(SCHEDULES_PER_ROUND, with_held=retries)
        self._due_at, read_at = found.due_at, self._loop.time()
        schedules = found.due + found.held
        if schedules and not self._stopped:
            plans = self._plan(schedules, found.now)
            outcomes = (await self._writer.tick(plans)).outcomes
            _log_skips(schedules, plans, outcomes)
        else:
            outcomes = {}
        # If a tick that had waited was submitted, there may be room for more at once.
        has_room = any(outcomes.get(each.name) == "submitted" for each in found.held)
        if retries and not has_room:
            self._retry_at = self._loop.time() + RETRY_INTERVAL
        if found.due or has_room:
            return 0
        seconds = self._retry_at - self._loop.time() if found.are_held else LONGEST_SLEEP
        if found.due_at is None:
            return seconds
        return min(seconds, to_seconds(found.due_at - found.now) - (self._loop.time() - read_at))

    def _plan(self, schedules: list[StoredSchedule], now: int) -> list[PlannedTick]:
        """A plan for each of the first schedules, as many as fit the budgets of bytes and time."""
        plans: list[PlannedTick] = []
        size, deadline = 0, self._loop.time() + PLANNING_TIME
        for schedule in schedules:
            try:
                timing = self._timing_of(schedule)
            except InvalidRequest as error:
                log.error("this node cannot read the schedule %r: %s", schedule.name, error)
                plans.append(_put_off(schedule, now))
                continue
            plans.append(plan_tick(schedule, timing, now))
            size += size_of(schedule.input)
            if size > BYTE_BUDGET or self._loop.time() > deadline:
                break
        return plans

    def _timing_of(self, schedule: StoredSchedule) -> Timing:
        own = self.declared.get(schedule.name)  # A declared zone may have no name to store.
        if own and own.timing.stored == schedule.timing:
            return own.timing
        return read_timing(schedule.timing)


def plan_tick(schedule: StoredSchedule, timing: Timing, now: int) -> PlannedTick:
    """Of the ticks that are due, only the last can be submitted, and only within `catch_up`."""
    name, version, seen = schedule.name, schedule.version, schedule.settled_at
    history = TickHistory.read(schedule.ran)
    is_ahead = seen > now + CLOCK_SLACK
    span = _span(timing, now if is_ahead else seen, now)
    tick, following = span.last, span.following
    while following is not None and (end := history.covered_until(following)) is not None:
        following = _span(timing, end, end).following

    def unrun(after: int, until: int) -> int:
        """How many ticks between two times have not run."""
        overlaps = [(max(first - 1, after), min(last, until)) for first, last in history.ranges]
        ran = sum(_span(timing, start, end).ticks for start, end in overlaps if start < end)
        return max(_span(timing, after, until).ticks - ran, 0)

    if is_ahead:  # The clock went back, so what it skipped is still to come.
        skipped = -unrun(now, seen)
        return PlannedTick(
            NewTick(name, version, None, seen, now, following, following, skipped=skipped)
        )
    if tick is None:
        return PlannedTick(NewTick(name, version, None, seen, seen, following, following))

    missed = unrun(max(seen, schedule.begins_at), now)
    if now - tick >= schedule.catch_up or history.covered_until(tick) is not None:
        return PlannedTick(
            NewTick(
                *(name, version, None, seen),
                settled_at=tick,
                next_at=following,
                due_at=following,
                skipped=missed,
                skipped_at=tick if missed else None,
            )
        )
    task = schedule.task(schedule.id_of(tick))
    too_late_at = tick + schedule.catch_up
    skipped = max(missed - 1, 0)
    return PlannedTick(
        NewTick(
            *(name, version, task.id, seen),
            settled_at=tick - 1,
            next_at=tick,
            due_at=min(too_late_at, following or too_late_at),
            following=following,
            skipped=skipped,
            skipped_at=span.before_last if skipped else None,
            ran=history.stored_with(tick, seen if span.ticks == 1 else None),
        ),
        task,
    )


def _put_off(schedule: StoredSchedule, now: int) -> PlannedTick:
    """Leaves a schedule as it is for a while, so that it is not in the way of the others."""
    seen, due_at = schedule.settled_at, now + to_micros(LONGEST_SLEEP)
    return PlannedTick(NewTick(schedule.name, schedule.version, None, seen, seen, due_at=due_at))


def _log_skips(
    schedules: list[StoredSchedule], plans: list[PlannedTick], outcomes: Container[str]
) -> None:
    skips = [
        (schedule.id_of(tick.skipped_at), tick.skipped)
        for schedule, (tick, _) in zip(schedules, plans, strict=False)
        if tick.skipped_at is not None and tick.name in outcomes
    ]
    for task_id, ticks in skips[:LOGGED_SKIPS]:
        earlier = f" and {ticks - 1:,} before it" if ticks > 1 else ""
        log.warning("skipped %r%s: it could not start in time", task_id, earlier)
    if len(skips) > LOGGED_SKIPS:
        log.warning("skipped ticks of %d more schedules", len(skips) - LOGGED_SKIPS)
