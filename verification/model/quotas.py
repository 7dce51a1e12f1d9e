"""The rules of quotas. Counts, lines and heads are worked out each time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sluicegate.models.quotas import Quota
from sluicegate.models.time import to_datetime, to_seconds
from sluicegate.store.commands import DeclaredQuota
from sluicegate.store.constants import OFFER_LASTS, OFFERED_AT_ONCE, QUOTA_PREFIX

from .rules import Rules
from .state import ModelRecord, ModelTask

UNBOUNDED = float("inf")


@dataclass
class ModelQuota:
    declared: DeclaredQuota
    spends: dict = field(default_factory=dict)  # Units, by the time when they were spent.
    turn: int = 0
    hold: tuple[int, int] | None = None  # Its start and its end.


class Slots(NamedTuple):
    task: ModelTask
    claim: int | None  # An offer has none.
    since: int
    uses: dict


class Waiter(NamedTuple):
    """Waiters sort in the order in which they are served."""

    rank: int
    turn: int
    seq: int
    name: str
    task: ModelTask
    record: ModelRecord


class Quotas(Rules):
    def __init__(self, now):
        super().__init__(now)
        self.quotas = {}
        self.slots = {}  # By a task's sequence number and a step's name.

    def acquire(self, me, command):
        self._age_quotas()
        return [self._acquire(step) for step in command.steps]

    def free(self, me, command):
        for step in command.steps:
            for name, micros in step.holds.items():
                quota = self.quotas[name]
                if self.now + micros > (quota.hold[1] if quota.hold else self.now):
                    quota.hold = self.now, self.now + micros
            slots = self.slots.get((step.seq, step.name))
            if slots and slots.claim in (None, step.claim):
                del self.slots[step.seq, step.name]
                for name in step.used.keys() & slots.uses.keys() if slots.claim else ():
                    excess = step.used[name] - slots.uses[name]
                    counted = self.quotas[name].spends.get(slots.since, 0)
                    self._spend(
                        name, self.now if excess > 0 else slots.since, max(excess, -counted)
                    )

    def offer(self, me, command):
        for each in command.declared:
            self.quotas.setdefault(each.name, ModelQuota(each)).declared = each
        if command.sweeps:
            self._sweep_quotas()
        self._age_quotas()
        for _ in range(OFFERED_AT_ONCE):
            if (head := self._next_in_line()) is None:
                break
            self._serve(head)
        times = [self.now] if self._next_in_line() else []
        for name in {name for head in self._heads() for name in head.record.uses}:
            quota = self.quotas[name]
            frees_at = [at + (self.bounds(name).period or 0) for at in quota.spends]
            times += [quota.hold[1]] if quota.hold else frees_at
        if command.sweeps and self._heads():
            times += [each.since + OFFER_LASTS for each in self.slots.values() if not each.claim]
        return min(times, default=None)

    def quota_states(self):
        return [
            Quota(
                name=name,
                limit=(bounds := self.bounds(name)).max_running,
                rate=bounds.period and (bounds.max_units, to_seconds(bounds.period)),
                paused=bool(self.limits_of(False, QUOTA_PREFIX + name).is_paused),
                held_until=quota.hold and to_datetime(quota.hold[1]),
                running=sum(name in each.uses for each in self.slots.values() if each.claim),
                waiting=sum(name in each.record.uses for each in self._waiters()),
                used=sum(quota.spends.values()),
            )
            for name, quota in sorted(self.quotas.items())
        ]

    def bounds(self, name):
        declared, stored = self.quotas[name].declared, self.limits_of(False, QUOTA_PREFIX + name)
        return DeclaredQuota(
            name,
            stored.max_running or declared.max_running,
            stored.max_starts or declared.max_units,
            stored.period or declared.period,
        )

    def _acquire(self, step):
        if (task := self.claimed(step.seq, step.claim)) is None:
            return "refused"
        key, record = (step.seq, step.name), task.records.get((step.name, 0))
        slots = self.slots.get(key)
        if slots and slots.claim == step.claim:
            return "started"
        if record and record.is_in_line:
            return "waiting"
        self.slots.pop(key, None)
        if too_large := self._too_large(step.uses):
            return too_large[0], self.bounds(too_large[0]).max_units
        ahead = [] if slots and not slots.claim else self._heads()
        lacked = self._lacked(step.uses, ahead)
        if lacked or any(each.record.uses.keys() == step.uses.keys() for each in ahead):
            self._join_line(task, step, min(lacked or step.uses))
            return "waiting"
        self.slots[key] = Slots(task, step.claim, self.now, step.uses)
        for name, units in step.uses.items():
            self._spend(name, self.now, units)
        return "started"

    def _join_line(self, task, step, lacked):
        key = step.name, 0
        task.note_change()
        if key not in task.records or task.records[key].is_void:
            task.records.pop(key, None)
            task.records[key] = ModelRecord(
                "backoff", self.now, version=step.version, tries=0, place=task.changes
            )
        if (record := task.records[key]).type != "backoff":
            return
        peers = [
            each
            for each in self._waiters()
            if each.record.uses.keys() == step.uses.keys() and each.rank == -task.new.priority
        ]
        front = peers[0].turn if peers else max(self.quotas[name].turn for name in step.uses)
        own = [each.turn for each in peers if each.task.bound_by == task.bound_by]
        is_back = record.digest and not record.was_woken
        record.turn = front if is_back else 1 + max([front, *own])
        record.uses, record.digest, record.change = step.uses, lacked, task.changes
        record.deadline, record.ended_at, record.is_given_up = None, None, False

    def _waiters(self):
        return sorted(
            Waiter(-task.new.priority, record.turn, task.seq, name, task, record)
            for task in self.tasks.values()
            for (name, _), record in task.records.items()
            if record.is_in_line
        )

    def _heads(self):
        heads = {}
        for each in self._waiters():
            heads.setdefault(frozenset(each.record.uses), each)
        return [*heads.values()]

    def _next_in_line(self):
        for place, head in enumerate(heads := self._heads()):
            uses = head.record.uses
            if self._too_large(uses) or not self._lacked(uses, heads[:place]):
                return head
        return None

    def _serve(self, head):
        task, record = head.task, head.record
        self._complete(task, (head.name, 0))
        starts_soon = (
            task.can_start
            and not task.is_suspect
            and self.once_ready(task.kind, task.bound_by) in ("worker", "limit", "rate")
        )
        may_start = task.ended_at is None and (task.node or record.was_woken or starts_soon)
        record.was_woken = bool(self._too_large(record.uses) or not may_start)
        if not record.was_woken:
            self.slots[head.seq, head.name] = Slots(task, None, self.now, record.uses)
        for name in record.uses:
            self.quotas[name].turn = max(self.quotas[name].turn, head.turn)

    def _too_large(self, uses):
        return sorted(n for n, units in uses.items() if units > (self.bounds(n).max_units or units))

    def _is_closed(self, name):
        return self.quotas[name].hold or self.limits_of(False, QUOTA_PREFIX + name).is_paused

    def _lacked(self, uses, ahead):
        """The quotas that have no room for a step beside what the heads `ahead` of it keep."""
        kept = [self._kept_by(each.record) for each in ahead]
        return [
            name
            for name, units in uses.items()
            if self._is_closed(name)
            or not self._quota_has_room(
                name, [units, *(each[name] for each in kept if name in each)]
            )
        ]

    def _kept_by(self, record):
        first = {record.digest: record.uses[record.digest]}
        if any(map(self._is_closed, record.uses)):
            return {}
        return first if self._lacked(first, []) else record.uses

    def _quota_has_room(self, name, wanted):
        bounds, taken = self.bounds(name), [s for s in self.slots.values() if name in s.uses]
        offered = [each.uses[name] for each in taken if not each.claim]
        units = sum([*self.quotas[name].spends.values(), *offered, *wanted])
        has_slots = len(taken) + len(wanted) <= (bounds.max_running or UNBOUNDED)
        return has_slots and units <= (bounds.max_units or UNBOUNDED)

    def _spend(self, name, at, units):
        if units and self.bounds(name).period:
            spends = self.quotas[name].spends
            spends[at] = spends.get(at, 0) + units

    def _age_quotas(self):
        for name, quota in self.quotas.items():
            oldest = self.now - (self.bounds(name).period or 0)
            quota.spends = {at: units for at, units in quota.spends.items() if at > oldest}
            if quota.hold and quota.hold[1] <= self.now:
                quota.hold = None

    def _sweep_quotas(self):
        self.slots = {key: each for key, each in self.slots.items() if self._stands(each, key[1])}
        for name, quota in self.quotas.items():
            if quota.hold and quota.hold[0] > self.now:
                quota.hold = self.now, self.now + quota.hold[1] - quota.hold[0]
            for at in [at for at in quota.spends if at > self.now]:
                self._spend(name, self.now, quota.spends.pop(at))

    def _stands(self, slots, name):
        if slots.claim:
            return self.claimed(slots.task.seq, slots.claim) is not None
        record = self.exists(slots.task) and slots.task.records.get((name, 0))
        is_wanted = record and not (record.is_void or record.is_given_up)
        return is_wanted and self.now - OFFER_LASTS < slots.since <= self.now
