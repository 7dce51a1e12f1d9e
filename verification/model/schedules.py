"""The commands and reads of schedules."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec import structs

from sluicegate.store.commands import NewSchedule, Ticked
from sluicegate.store.constants import CLOCK_SLACK, SCHEDULE_KEY, UNTIL_NEXT_TICK
from sluicegate.store.rows import DueSchedules, ScheduleRow, StoredSchedule

from .statistics import Statistics


@dataclass
class ModelSchedule:
    new: NewSchedule
    settled_at: int
    due_at: int | None
    begins_at: int
    ran: str = "[]"
    next_at: int | None = None
    is_paused: bool = False
    held_by: str | None = None
    tried_at: int = 0
    last_run: tuple = (None, None)
    skipped: int = 0
    last_skip: tuple = (None, None)

    @property
    def stored(self):
        new, draft = self.new, self.new.draft
        definition = (new.name, new.version, new.timing, new.catch_up, self.settled_at)
        work = (draft.kind, new.group, draft.is_named, draft.input)
        return StoredSchedule(*definition, *work, self.begins_at, self.ran, new.priority)


class Schedules(Statistics):
    def __init__(self, now):
        super().__init__(now)
        self.schedules = {}
        self.declarers = defaultdict(set)  # By a schedule's name: the nodes that declare it.

    def renew(self, me, command):
        self._rewind()
        renewed = super().renew(me, command)
        times = [0 if each.held_by else each.due_at for each in self._ticking()]
        return structs.replace(
            renewed,
            schedules_due_at=min((time for time in times if time is not None), default=None),
            declares=any(me in nodes for nodes in self.declarers.values()),
        )

    def define(self, me, command):
        self._end_lapsed_declarations()
        return [self._define(me, new, command.most) for new in command.schedules]

    def amend(self, me, command):
        self._end_lapsed_declarations()
        return [self._amend(each.name, each.action) for each in command.amendments]

    def withdraw(self, me, command):
        for nodes in self.declarers.values():
            nodes.discard(me)

    def tick(self, me, command):
        ticks = [tick for tick in command.ticks if self._is_current(me, tick)]
        outcomes = {tick.name: self._obstacle(tick) for tick in ticks}
        may_run = {tick.task for tick in ticks if outcomes[tick.name] is None}
        tasks = [new for new in command.admit.tasks if new.id in may_run]
        admitted = self.admit(me, structs.replace(command.admit, tasks=tasks))
        for tick in ticks:
            fate = "submitted" if tick.task in admitted.stored else "capacity"
            outcome = outcomes[tick.name] = outcomes[tick.name] or fate
            if tick.seen is not None:
                self._advance(self.schedules[tick.name], tick, outcome)
            elif outcome == "submitted":
                self.schedules[tick.name].last_run = (self.now, tick.task)
        return Ticked(outcomes, admitted)

    def due_schedules(self, me, most, with_held):
        mine = [each for each in self._ticking() if self._may_tick(me, each)]
        timed = [each for each in mine if each.due_at is not None]
        due = [each for each in timed if each.due_at <= self.now]
        held = [
            each
            for each in timed
            if with_held and each.held_by and each not in due and not self._runs(each.new.name)
        ]
        due.sort(key=lambda each: (each.due_at, each.new.name))
        held.sort(key=lambda each: (each.tried_at, each.new.name))
        later = [each.due_at for each in self._ticking() if (each.due_at or 0) > self.now]
        return DueSchedules(
            self.now,
            [each.stored for each in due[:most]],
            [each.stored for each in held[:most]],
            any(each.held_by for each in mine),
            min(later, default=None),
        )

    def schedule_rows(self, group, after, most):
        found = [each for name, each in sorted(self.schedules.items()) if name > after]
        return [self._row(each) for each in found if group in (None, each.new.group)][:most]

    def _rewind(self):
        now = self.now
        for each in self._ticking():
            if each.settled_at > now + CLOCK_SLACK and (each.due_at or 0) > now:
                each.due_at, each.begins_at = now, min(each.begins_at, now)
        self.starts = [
            (whose, frees_at - max(counted_at - now, 0), min(counted_at, now))
            for whose, frees_at, counted_at in self.starts
        ]
        ahead = [node for node in self.nodes.values() if node.expires_at > now + node.renew.timeout]
        for node in ahead:
            node.seen_at, node.expires_at = min(node.seen_at, now), now + node.renew.timeout
        for task in self.where():
            has_timer = not task.ended_at and (task.is_delayed or task in self.expiring())
            if has_timer and (lead := (task.timed_at or 0) - now) > CLOCK_SLACK:
                task.run_at, task.timed_at = task.run_at - lead, now
                task.expires_at = task.expires_at and task.expires_at - lead
                task.first_sent = task.first_sent and min(task.first_sent, now)
            self._rewind_records(task)

    def _rewind_records(self, task):
        timed = [r for r in task.records.values() if not r.ended_at or r.type == "timeout"]
        ahead = [r for r in timed if r.deadline and r.started_at > self.now + CLOCK_SLACK]
        for record in ahead:
            record.deadline -= record.started_at - self.now
            record.started_at = self.now
        if ahead:
            task.note_change()
            task.timed_at = 0 if task.node else task.timed_at
            task.run_at = self.now if task.is_delayed and task.parking else task.run_at

    def _define(self, me, new, most):
        old = self.schedules.get(new.name)
        if new.is_declared and me not in self.nodes:
            return "not_a_node"
        if self.declarers[new.name] and not (new.is_declared and new.version == old.new.version):
            return "declared"
        if not old and not new.is_declared and len(self.schedules) >= most:
            return "too_many"
        has_catch_up = new.catch_up != UNTIL_NEXT_TICK
        start = self.now - new.catch_up * (new.is_declared and has_catch_up)
        schedule = self.schedules.setdefault(new.name, ModelSchedule(new, start, start, self.now))
        if new.timing != schedule.new.timing:
            if new.is_declared and not has_catch_up and schedule.next_at is not None:
                start = min(start, schedule.next_at - 1)
            schedule.settled_at, schedule.begins_at = max(schedule.settled_at, start), self.now
            schedule.next_at = schedule.held_by = None
        if new.version != schedule.new.version:
            schedule.due_at = schedule.settled_at
        schedule.new = new
        if new.is_declared:
            self.declarers[new.name].add(me)
        return "stored"

    def _amend(self, name, action):
        if not (schedule := self.schedules.get(name)):
            return "unknown"
        if action == "remove" and self.declarers[name]:
            return "declared"
        if action == "remove":
            del self.schedules[name]
        if action == "resume" and schedule.is_paused:
            schedule.settled_at, schedule.due_at = max(schedule.settled_at, self.now), self.now
            schedule.next_at = schedule.held_by = None
        schedule.is_paused = action == "pause"
        return "done"

    def _is_current(self, me, tick):
        schedule = self.schedules.get(tick.name)
        if not schedule or schedule.new.version != tick.version:
            return False
        if tick.seen is None:
            return True
        is_late = tick.task and self.now >= tick.next_at + schedule.new.catch_up
        return schedule.settled_at == tick.seen and self._may_tick(me, schedule) and not is_late

    def _obstacle(self, tick):
        if tick.task is None:
            return "planned"
        return "known" if tick.task in self.tasks else "last_run" if self._runs(tick.name) else None

    def _advance(self, schedule, tick, outcome):
        if tick.skipped_at is not None:
            reason = schedule.held_by if tick.skipped_at == schedule.next_at else None
            schedule.last_skip = (tick.skipped_at, reason or "late")
        elif (schedule.last_skip[0] or 0) > self.now:
            schedule.last_skip = (None, schedule.last_skip[1])
        schedule.skipped = max(schedule.skipped + tick.skipped, 0)
        schedule.tried_at = self.now
        schedule.held_by = outcome if outcome in ("last_run", "capacity") else None
        times = (tick.settled_at, tick.next_at, tick.due_at)
        if outcome in ("submitted", "known"):
            schedule.last_run, schedule.ran = (tick.next_at, tick.task), tick.ran
            times = (tick.next_at, tick.following, tick.following)
        schedule.settled_at, schedule.next_at, schedule.due_at = times

    def _row(self, schedule):
        name, last = schedule.new.name, self.tasks.get(schedule.last_run[1])
        is_live = any(self.nodes[id].expires_at >= self.now for id in self.declarers[name])
        origin = "set" if not schedule.new.is_declared else "declared" if is_live else "undeclared"
        runs = sorted(self._runs(name), key=lambda task: task.lacks_key)
        return ScheduleRow(
            *(schedule.stored, origin, schedule.is_paused, schedule.next_at, schedule.held_by),
            *(*schedule.last_run, last and last.state, runs[0].new.id if runs else None),
            *(schedule.skipped, *schedule.last_skip),
        )

    def _runs(self, name):
        return [task for task in self.where(ended_at=None) if task.new.key == SCHEDULE_KEY + name]

    def _ticking(self):
        return [
            each
            for name, each in self.schedules.items()
            if not each.is_paused and (self.declarers[name] or not each.new.is_declared)
        ]

    def _may_tick(self, me, schedule):
        is_mine = me in self.declarers[schedule.new.name] or not schedule.new.is_declared
        return is_mine and not schedule.is_paused

    def _end_lapsed_declarations(self):
        for id, node in self.nodes.items():
            if node.expires_at < self.now:
                self.withdraw(id, None)

    def _remove_node(self, id, *most):
        super()._remove_node(id, *most)
        if id not in self.nodes:
            self.withdraw(id, None)
