"""Makes up the commits of nodes whose handlers use trees. Each is one that a real node can send."""

from collections import defaultdict
from dataclasses import replace as replace_mix

from msgspec.structs import replace

from sluicegate.durable.journal import Suspension
from sluicegate.models.records import RESULT, Restart
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft, TaskState
from sluicegate.ownership.journal import parking_for
from sluicegate.store import commands
from sluicegate.store.commands import (
    ORDER,
    DeclaredQuota,
    EndedStep,
    NewChildren,
    NewChunk,
    NewHold,
    NewRecord,
    NewReply,
    NewSignal,
    Parking,
    StartingStep,
    UnsuccessfulRun,
)
from sluicegate.store.constants import QUOTA_PREFIX, TASKS_IN_A_TREE

from .journals import FACTS
from .workload import SECOND, Mix, Workload, holds_for

_TREES = Mix(
    steps=120, nodes=2, kinds=2, capacity=2, batch=8, bounded=0.05, keyed=0.15, delayed=0.1,
    claims=0.9, ends=0.3, gives_up=0.4, cancels=0.08, leaves=0.02, pauses=0.15, stages=0.04,
    calls=("step", "undo", "undo", "spawn", "map", "map", "receive", "delay", "emit", "fact",
           "backoff", "action"),
)  # fmt: skip

TREE_MIXES = {
    "trees": _TREES,
    "undos": replace_mix(_TREES, gives_up=0.9, cancels=0.15, calls=("undo", "undo", "spawn")),
    "maps": replace_mix(_TREES, nodes=1, gives_up=0.3, failures=0.6, calls=("map",)),
    "waits": replace_mix(
        _TREES, failures=0.1, pauses=0.3, calls=("receive", "receive", "delay", "backoff", "action")
    ),
    "retries": replace_mix(
        _TREES,
        nodes=1,
        capacity=1,
        gives_up=0.5,
        failures=0.8,
        cancels=0.02,
        leaves=0,
        calls=("undo", "undo", "spawn", "map"),
    ),
    "conversations": replace_mix(
        _TREES,
        failures=0.2,
        restarts=0.7,
        calls=("receive", "receive", "reply", "reply", "action", "emit", "undo", "spawn", "step"),
    ),
    "repairs": replace_mix(
        _TREES,
        repairs=0.5,
        gives_up=0.7,
        groups=2,
        failures=0.5,
        ends=0.25,
        holds=0.6,
        calls=("step", "receive", "receive", "fact", "fact", "action", "spawn", "map", "undo"),
    ),
    "tenants": replace_mix(_TREES, groups=3, steers=0.15, repeats=0.2, capacity=4, repairs=0.05),
    "quotas": replace_mix(
        _TREES,
        steps=200,
        groups=2,
        capacity=8,
        steers=0.05,
        ends=0.2,
        failures=0.2,
        restarts=0.1,
        repairs=0.05,
        calls=(*["acquire"] * 6, "free", "free", "backoff", "action"),
    ),
    "crashing_trees": replace_mix(_TREES, nodes=3, gives_up=0.1, crashes=0.7, leaves=0.1),
}

MOST_LIVE_TASKS = 14
MOST_ANCESTORS = 2
QUOTAS = ("model", "search")

_COMMAND_OF = {
    StartingStep: commands.Acquire,
    EndedStep: commands.Free,
    NewHold: commands.Hold,
    NewRecord: commands.Record,
    NewChildren: commands.Spawn,
    NewChunk: commands.Emit,
    NewReply: commands.Reply,
    tuple: commands.Succeed,
    UnsuccessfulRun: commands.Settle,
    Parking: commands.Park,
    NewSignal: commands.Signal,
}
_FAILED_STEP = '[{"type":"Oops","message":"no"},"a trace"]'
_LOGS = r'[{"time":"2030-01-01T00:00:00Z","level":"INFO","logger":"app","message":"é\u0000"}]'


class TreeWorkload(Workload):
    def __init__(self, mix, seed, model):
        super().__init__(mix, seed, model)
        self._unanswered = {}  # By node: what it will send again.
        self._unsent = defaultdict(list)  # By claim: the parts of a map that are still to go.
        self._started = set()  # These claims' handlers have run, so they cannot be given back.

    def commit(self, me):
        others = [each for each in super().commit(me) if type(each) not in _COMMAND_OF.values()]
        if isinstance(others[0], commands.Prune | commands.Bulk):
            return others
        if self.chance(0.2):
            others = [each for each in others if not isinstance(each, commands.Requeue)]
            others.append(commands.Requeue(self.ids(2, is_failed_undo=True) + self._ended_roots()))
        if self.mix.repairs and self.chance(self.mix.repairs):
            others.append(commands.Repair(self._repairs()))
        if "acquire" in self.mix.calls:
            others = self._with_quotas(others)
        items = self._unanswered.pop(me, None) or self._items(me)
        if self.chance(0.12):
            self._unanswered[me] = items
        return _as_commit(items, others)

    def calm_commit(self, me):
        """Nothing fails or starts, and whatever a task waits for is given to it."""
        model, items = self._model, []
        for task in model.where(node=me):
            items += self._next_part(task) or self._return(task)
        for task in model.where(is_asleep=True):
            names = [name for name, number in task.parking.awaited if number]
            items += [NewSignal(task.new.id, name, self._new_id(), "0") for name in names]
        renew = self.lasting_renew()
        free = [
            commands.LimitsChange(*each, False, None, None, None, None) for each in model.limits
        ]
        others = [renew, commands.Steer(free), commands.Advance(), commands.Claim(100, 100)]
        return _as_commit(items, others + [commands.Offer(sweeps=True)] * bool(model.quotas))

    def _with_quotas(self, others):
        pick = self.random
        declared = [
            DeclaredQuota(name, pick.choice([None, 1, 2, 3]), *self._rate())
            for name in QUOTAS
            if name not in self._model.quotas or self.chance(0.03)
        ]
        if self.chance(0.1):
            name, is_paused = QUOTA_PREFIX + pick.choice(QUOTAS), self.chance(0.3)
            limits = pick.choice([None, 1, 4]), *self._rate()
            steer = commands.Steer([commands.LimitsChange(False, name, is_paused, *limits)])
            others = [each for each in others if type(each) is not commands.Steer] + [steer]
        return others + [commands.Offer(declared, self.chance(0.4))] * self.chance(0.9)

    def _rate(self):
        return self.random.choice([(None, None), (5, SECOND), (8, 2 * SECOND), (12, 3 * SECOND)])

    def _call_acquire(self, task):
        names = self.some(sorted(self._model.quotas), 2)
        uses = {name: self.random.choice([0, 1, 1, 2, 3, 6]) for name in names}
        step = task.seq, task.claim, self._name("step"), " ".join(sorted(uses)), uses, "version1"
        return [StartingStep(*step)] if uses else []

    def _call_free(self, task):
        quotas, pick = sorted(self._model.quotas), self.random
        used = {name: pick.randint(0, 7) for name in quotas if self.chance(0.5)}
        holds = {name: pick.randint(0, 2) * SECOND for name in quotas if self.chance(0.08)}
        return [EndedStep(task.seq, task.claim, self._name("step"), used, holds)]

    def _admit(self):
        has_room = len(self._model.where(ended_at=None)) < MOST_LIVE_TASKS
        admit = replace(super()._admit(), waiting_capacity=self.random.choice([1, 2, 100]))
        return admit if has_room else replace(admit, capacity=0)

    def _items(self, me):
        items = [self._signal() for _ in range(3) if self.chance(0.2)]
        for seq, claim in self._some_claims(me, 0.8):
            task = self._model.claimed(seq, claim)
            items += self._act(task) if task else [self._stale_item(seq, claim)]
        self.random.shuffle(items)
        return items

    def _act(self, task):
        """A run ends only once its writes are answered, so no commit has both."""
        mix, claim = self.mix, (task.seq, task.claim)
        if claim not in self._started and self.chance(0.08):
            unsuccessful = UnsuccessfulRun(*claim, delay=self.viewer.choice([0, SECOND]))
            return [unsuccessful, *holds_for([unsuccessful])]
        self._started.add(claim)
        is_ending = self.chance(0.6 if task.state == TaskState.CANCELLING else mix.ends)
        if is_ending and self.chance(mix.failures):
            return [self._failure(task)]
        if part := self._next_part(task):
            return part
        if _holds_result(task):
            return self._return(task)
        if is_ending and mix.restarts and self.chance(mix.restarts):
            return self._restart(task)
        if is_ending and self.chance(mix.holds):
            return self._sleep(task)
        if is_ending:
            return (self.chance(0.7) and self._wait(task)) or self._return(task)
        calls = dict.fromkeys(self.random.choices(mix.calls, k=2))
        return [item for call in calls for item in getattr(self, f"_call_{call}")(task)]

    def _failure(self, task):
        unsuccessful = self._unsuccessful_run(task.seq, task.claim)
        if unsuccessful.outcome is None:
            return self._failure(task)
        if (
            unsuccessful.outcome in ("shutdown", "lost", "crashed")
            and unsuccessful.state == TaskState.QUEUED
        ):
            return unsuccessful
        blamed = [key for key, each in task.records.items() if each.has_failed and each.ended_at]
        return replace(
            unsuccessful,
            stops_children=True,
            failed_records=[*self.some(blamed, 3), RESULT],
            logs=_LOGS if task.claim % 2 else None,
        )

    def _wait(self, task):
        records = [each for each in self._model.records(task) if not each.is_void]
        waits = [each for each in records if each.type not in (*FACTS, "undo")]
        # A record may have become done since the node last read it.
        awaited = [each for each in waits if self.chance(0.15 if each.ended_at else 0.8)]
        return [parking_for(task, Suspension(awaited))] if awaited or self.chance(0.05) else []

    def _sleep(self, task):
        """The task parks until a time, for a timeout or because it is held."""
        claim, until = (task.seq, task.claim), self._model.now + SECOND
        holds = [NewHold(*claim, f"claim {task.claim}")] * self.chance(0.6)
        return [Parking(*claim, [], "time", None, until, self.chance(0.3)), *holds]

    def _restart(self, task):
        """With a child left, the store only parks the task."""
        unseen = self.some([key for key, each in task.records.items() if each.signal], 2)
        restart = Restart(self._payload(), self.chance(0.2), unseen)
        return [parking_for(task, Suspension([], restart=restart))]

    def _return(self, task):
        has_children = any(record.unfinished for record in task.records.values())
        if not has_children or (task.state == TaskState.CANCELLING and self.chance(0.7)):
            return [(task.seq, task.claim, self._payload())]
        if not _holds_result(task):
            return [NewRecord(task.seq, task.claim, *RESULT, "result", "[0,[]]")]
        [held] = [each for each in self._model.records(task) if each.type == "result"]
        return [parking_for(task, Suspension([held]))]

    def _call_step(self, task):
        name, fails = self._name("step"), self.chance(0.3)
        value, seconds = _FAILED_STEP if fails else self._payload(), self.random.choice([0, 0.5])
        new = NewRecord(task.seq, task.claim, name, 0, "step", value, fails, seconds)
        return [replace(new, digest=self._new_id(), version=self._name("version"))]

    def _call_backoff(self, task):
        """Backoffs share the names of steps, so that either may come first."""
        name, tries = self._name("step"), self.random.randint(1, 3)
        timeout = self.random.randint(0, 2) * SECOND
        new = NewRecord(task.seq, task.claim, name, 0, "backoff", _FAILED_STEP, True, 0, timeout)
        return [replace(new, tries=tries)]

    def _call_fact(self, task):
        type = self.random.choice(FACTS[1:])
        timeout = self.random.randint(0, 1) * SECOND if type == "timeout" else None
        name = f" {self._name(type)}"
        value = f'[" timeout{name[-1]} 0"]' if type == "turn" else None
        return [NewRecord(task.seq, task.claim, name, 0, type, value, timeout=timeout)]

    def _call_action(self, task):
        with_signals = [key for key, record in task.records.items() if record.signal]
        key = self.random.choice([("a", 1), *task.records, *with_signals * 5])
        action = self.random.choice(["give_up", "give_up", "set_aside"])
        return [NewRecord(task.seq, task.claim, *key, "receive", '"unfit"', action=action)]

    def _call_reply(self, task):
        with_signals = [key for key, record in task.records.items() if record.signal]
        key = self.random.choice([("a", 1), *with_signals * 5])
        return [NewReply(task.seq, task.claim, *key, f'"{self._new_id()}"', self.chance(0.3))]

    def _call_undo(self, task):
        name = self._name("undo")
        if (name, 0) in task.records or len(task.ancestors) > MOST_ANCESTORS:
            return []
        undo = TaskDraft(self.random.choice(self.kinds), f'"{self._new_id()}"', self.chance(0.2))
        return [NewRecord(task.seq, task.claim, name, 0, "undo", undo=undo)]

    def _call_delay(self, task):
        timeout = self.random.randint(0, 3) * SECOND
        return [NewRecord(task.seq, task.claim, self._name("delay"), 0, "delay", timeout=timeout)]

    def _call_receive(self, task):
        name = self.random.choice("ab")
        made = sum(each == name for each, _ in task.records)
        number = self.random.randint(max(made - 1, 1), made + 1)
        timeout = self.random.choice([None, 0, SECOND, 3 * SECOND])
        return [NewRecord(task.seq, task.claim, name, number, "receive", timeout=timeout)]

    def _call_emit(self, task):
        chunks, size, earlier, _ = self._model.emits(task, task.attempt)
        anchor = self.random.choice([None, "", "step0"])
        return [NewChunk(task.seq, task.claim, chunks + 1, anchor, size + 3, '"x"', earlier)]

    def _call_spawn(self, task):
        return self._begin_children(task, self._name("spawn"), "spawn", 1)

    def _call_map(self, task):
        *_, root = task, *task.ancestors
        if root.descendants and self.chance(0.03):
            total, first = TASKS_IN_A_TREE - root.descendants, self._children(1)
            return [NewChildren(task.seq, task.claim, "too many", "map", total, 0, first)]
        return self._begin_children(task, self._name("map"), "map", self.random.randint(0, 4))

    def _begin_children(self, task, name, type, total):
        is_full = len(self._model.where(ended_at=None)) > MOST_LIVE_TASKS
        if is_full or len(task.ancestors) >= MOST_ANCESTORS:
            return []
        if (name, 0) not in task.records:
            self._plan(task, name, type, total, type == "map" and self.chance(0.6))
        elif type == "map":
            self._revise(task, name)
        return self._next_part(task)

    def _next_part(self, task):
        """A replay comes to each record that is void or half spawned, and carries on with it."""
        unsent = self._unsent[task.seq, task.claim]
        for (name, _), record in task.records.items():
            is_partial = len(record.children) < (record.total or 0) and not record.is_stopped
            is_due = record.total is not None and (record.is_void or is_partial)
            if is_due and not unsent and task.state == TaskState.RUNNING:
                self._plan(task, name, record.type, record.total, record.fails_fast)
        return [unsent.pop(0)] if unsent else []

    def _plan(self, task, name, type, total, fails_fast, dropped=()):
        """These are the parts that `StoredChildren.add` sends, but much smaller."""
        record, size = task.records.get((name, 0)), self.random.choice([1, 2, 4])
        first, is_void = (len(record.children), record.is_void) if record else (0, False)
        kept = self._model.child_inputs(record) if is_void else []
        again = [each for each in kept if each.ending not in (None, TaskState.SUCCEEDED)]
        draft = None
        if again and type == "spawn" and self.chance(0.5):
            draft = TaskDraft(again[0].kind, self._payload(), self.chance(0.2))
        again = [each.id for each in again if each.id not in dropped]
        tasks, unsent = self._children(total - first), self._unsent[task.seq, task.claim]
        part = NewChildren(
            *(task.seq, task.claim, name, type, total, first, [], fails_fast, self.chance(0.8)),
            delay=self.random.choice([0, 0, SECOND]),
            run_at=self._model.now + SECOND if self.chance(0.1) else None,
            digest=self._new_id(),
            version=self._name("version"),
        )
        if dropped:
            unsent.append(replace(part, dropped=dropped, is_void=is_void))
        for start in range(0, len(again), size):
            ids, has_more = again[start : start + size], start + size < len(again)
            unsent.append(replace(part, again=ids, is_void=has_more, draft=draft))
        for start in range(0, len(tasks) or 1, size):
            unsent.append(replace(part, first=first + start, tasks=tasks[start : start + size]))

    def _revise(self, task, name):
        """New code gives a map other inputs."""
        record = task.records[name, 0]
        kept = self._model.child_inputs(record)
        dropped = self.some([each.id for each in kept if each.ending != TaskState.SUCCEEDED], 2)
        total = len(record.children) + self.random.randint(0, 2)
        self._plan(task, name, "map", total, record.fails_fast, dropped)

    def _children(self, count):
        shared = replace(self.new_task(), key=None)
        drafts = [TaskDraft(self.random.choice(self.kinds), self._payload()) for _ in range(count)]
        return [replace(shared, id=self._new_id(), draft=draft) for draft in drafts]

    def _signal(self):
        [id, *_] = self.ids(1, is_staged=True) or self.ids(1, ended_at=None) or ["nobody"]
        signal_id = self.random.choice(["same", self._new_id(), self._new_id()])
        request = self.random.choice([None, "one", "other"]) if self.mix.restarts else None
        return NewSignal(id, self.random.choice("ab"), signal_id, f'"{self._new_id()}"', request)

    def _stale_item(self, seq, claim):
        child = NewTask(self._new_id(), TaskDraft(self.kinds[0], "0"))
        items = [
            NewRecord(seq, claim, "late", 0, "step", "0"),
            NewChildren(seq, claim, "late", "spawn", 1, 0, [child]),
            NewChunk(seq, claim, 1, None, 1, "0"),
            Parking(seq, claim, [], "time", None, None, False),
            UnsuccessfulRun(seq, claim, TaskState.FAILED, "lost", failed_records=[("step0", 0)]),
            (seq, claim, "0"),
        ]
        return self.random.choice(items)

    def _repairs(self):
        pick, repairs = self.viewer.choice, []
        tasks = self._model.where(is_staged=False)
        for task in tasks:
            is_stuck = task.was_just_held or (task.ended_at and not task.parent)
            if self.viewer.random() < (0.6 if is_stuck else 0.05):
                name = pick([None, "unknown", *[name for name, _ in task.records if name] * 2])
                # The invariants know an undo by its input.
                draft = TaskDraft(pick([task.kind, *self.kinds]), f'"{name}"', pick([False, True]))
                draft = None if task.is_undo else pick([None, draft])
                repairs.append(commands.NewRepair(task.new.id, name, draft))
        return repairs or [commands.NewRepair("nobody")]

    def _ended_roots(self):
        roots = [task.new.id for task in self._model.where(parent=None) if task.ended_at]
        return self.some(roots, 2)

    def _name(self, type):
        return f"{type}{self.random.randint(0, 2)}"

    def _new_id(self):
        self._ids += 1
        return f"id{self._ids}"


def _holds_result(task):
    return RESULT in task.records and not task.records[RESULT].is_void


def _as_commit(items, others):
    by_command = defaultdict(list)
    for item in items:
        by_command[_COMMAND_OF[type(item)]].append(item)
    sent = [command(its_items) for command, its_items in by_command.items()] + others
    return sorted(sent, key=lambda command: ORDER.index(type(command)))
