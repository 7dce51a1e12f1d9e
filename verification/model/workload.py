"""Makes up commits from a seed. It looks at the model, so that most of them do something."""

import json
from dataclasses import dataclass, replace
from random import Random

from msgspec import structs

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft, TaskState
from sluicegate.store import commands
from sluicegate.store.commands import NodeKind, Renew, UnsuccessfulRun
from sluicegate.store.constants import BYTE_BUDGET, FEW_LANES, SEATS, TASKS_PER_SEAT
from sluicegate.store.statistics import Total

from .bulk import some_filter

SECOND = 1_000_000
ERROR_SUFFIXES = ("", "", "", '"\\é\n.')


@dataclass(frozen=True)
class Mix:
    """What a run has most of. A fraction is a chance."""

    steps: int = 100
    nodes: int = 3
    kinds: int = 3
    capacity: int = 20
    batch: int = 5  # This is the most tasks in a submit, and the most slots in a claim.
    bounded: float = 0.4  # A kind has a limit, a rate, a process or no rerun: each by this chance.
    keyed: float = 0.3
    delayed: float = 0.2
    prioritised: float = 0.3
    priorities: tuple[int, ...] = (-(2**31) + 1, -1, 1, 5)
    runs: float = 0.9  # A node runs a kind.
    large: float = 0
    claims: float = 0.7
    ends: float = 0.4  # A commit ends an attempt that its node is running.
    gives_up: float = 0.6  # An attempt that ends is the task's last.
    cancels: float = 0.15
    bulk: float = 0.07
    crashes: float = 0.1  # An attempt that gave no result ended with a crash.
    leaves: float = 0.03
    pauses: float = 0.2
    repairs: float = 0
    holds: float = 0.15  # Of the runs in a tree that end without a failure.
    stages: float = 0.1
    lone_submits: float = 0  # A commit is only a submit that may be staged.
    groups: int = 0
    steers: float = 0  # A commit changes a pause or a limit.
    repeats: float = 0  # A task has `expires`, and a keyed one `debounce` or `unique`.
    calls: tuple[str, ...] = ()  # Handlers make these durable calls, in a mix for trees.
    restarts: float = 0
    failures: float = 0.35  # A run that ends, in a mix for trees, neither returns nor waits.


_PLAIN = Mix(nodes=2, bounded=0, keyed=0, delayed=0)

MIXES = {
    "everything": Mix(steps=150),
    "many_kinds": Mix(kinds=2 * FEW_LANES + 1, capacity=50, batch=10, keyed=0.05, bounded=0.2),
    # Nearly every claim is filled from the heads of many lanes.
    "backlog": replace(
        _PLAIN, kinds=FEW_LANES + 2, capacity=40, batch=5, claims=0.6, prioritised=0.02, cancels=0
    ),
    "keys": Mix(capacity=10, keyed=0.9, cancels=0.3, bounded=0.1, stages=0.3),
    "web": Mix(steps=150, capacity=30, groups=2, lone_submits=0.4, bulk=0.15, claims=0.5),
    "limits": Mix(kinds=2, bounded=0.8, keyed=0, delayed=0.05),
    "groups": replace(_PLAIN, groups=7, capacity=60, batch=8, claims=0.5, prioritised=0.1),
    "priorities": replace(
        _PLAIN, kinds=2, groups=2, capacity=60, batch=8, prioritised=0.6, priorities=(*range(25),)
    ),
    "queues": replace(_PLAIN, nodes=4, groups=2, steers=0.1, runs=0.5, pauses=0.05, leaves=0.01),
    "steering": Mix(steps=200, groups=3, steers=0.25, keyed=0.1, capacity=30, bounded=0.3),
    "repeats": Mix(kinds=2, groups=2, repeats=0.5, keyed=0.8, capacity=8, claims=0.3, stages=0.2),
    "bulk": Mix(steps=150, nodes=2, groups=2, repeats=0.3, keyed=0.5, bulk=0.45, pauses=0.4),
    "leases": Mix(steps=80, nodes=4, pauses=0.6, ends=0.1),
    "deaths": Mix(nodes=2, capacity=4, bounded=0.1, keyed=0.1, ends=0.02, cancels=0.01, leaves=0.3),
    "grouped_deaths": Mix(nodes=2, capacity=4, groups=2, steers=0.1, ends=0.02, leaves=0.3),
    "suspects": replace(
        _PLAIN, steps=200, capacity=2, ends=0.3, gives_up=0, crashes=1, cancels=0.01, leaves=0
    ),
    "retries": replace(_PLAIN, nodes=1, capacity=2, ends=0.9, gives_up=0, cancels=0),
    "large": replace(_PLAIN, steps=20, nodes=1, capacity=5, claims=0.5, ends=0.8, large=0.7),
}


class Workload:
    def __init__(self, mix, seed, model):
        self.mix, self.random, self._model = mix, Random(seed), model
        self.viewer = Random(seed)  # It draws for what only operators see, which moves no task.
        self._counter = Random(seed)
        self._bounds = Random(f"bounds {seed}")
        self._hurrier = Random(seed)  # It draws for claiming ahead.
        self._tallies = 0
        self.kinds = [f"kind{number}" for number in range(mix.kinds)]
        self.groups = [f"grüppe {number}" for number in range(mix.groups)]
        self.keys = ["x", "y", "ключ"]
        self._options = {kind: self._node_kind(kind) for kind in self.kinds}
        self._claims = {}  # By node: every claim that it has had, so that some are stale.
        self.announced = {}  # By node: the numbers that its last Announce gave.
        self._ids = 0
        self._opening = self._pass_every_budget() if mix.large else iter(())

    def chance(self, fraction):
        return self.random.random() < fraction

    def some(self, items, most):
        return self.random.sample(items, min(len(items), self.random.randint(1, most)))

    def pause(self):
        """Whole seconds make times meet exactly."""
        return self.random.choice([1, 1, 1, 1, 2, 2, 3, 13])

    def commit(self, me):
        mix, pick, model = self.mix, self.random, self._model
        if opening := next(self._opening, None):
            return opening
        if mix.lone_submits and self.chance(mix.lone_submits):
            return [self._lone_submit()]
        if self.chance(0.07):
            return [self._prune()]
        if self.chance(mix.bulk):
            seqs = self.some([task.seq for task in model.where()], 12)
            return [commands.Bulk(self.filter(True, ids=None), seqs)]
        ending = self._some_claims(me, mix.ends)
        results = [each for each in ending if self.chance(mix.gives_up * 0.6)]
        unsuccessful_runs = [
            self._unsuccessful_run(*each) for each in ending if each not in results
        ]
        wanted = [
            self.viewer.random() < 0.4 and commands.RollUp(self.viewer.choice([0, 2, 1000])),
            self._counter.random() < 0.2 and self._tally(),
            self.chance(0.5 if me in model.nodes else 0.9) and self._renew(me),
            self.confirm(
                me, [(each.seq, each.claim) for each in unsuccessful_runs if each.outcome]
            ),
            commands.Report([(*each, self._progress()) for each in self._some_claims(me, 0.2)]),
            commands.Succeed([(*each, self._payload()) for each in results]),
            commands.Settle(unsuccessful_runs),
            commands.Hold(holds_for(unsuccessful_runs)),
            self.chance(0.15) and commands.Requeue(self.ids(4)),
            self.chance(0.5) and self._admit(),
            mix.repeats and self._bounds.random() < 0.05 and self._supersede(),
            self.chance(mix.cancels) and commands.Cancel(self._ids_to_cancel()),
            mix.steers and self.chance(mix.steers) and commands.Steer(self._limits_changes()),
            self.chance(0.8)
            and commands.Advance(self._bounds.choice([1, 1, 2, 3, 500]), self._expected()),
            self.chance(mix.claims) and self.claim(),
            self.viewer.random() < 0.4 and self.announce(me),
            self.chance(mix.leaves) and commands.Leave(),
            commands.Poll(pick.choice([False, True])),
        ]
        return [each for each in wanted if each and not _is_empty(each)]

    def announce(self, me):
        seen = self.announced.get(me, []) if self.viewer.random() < 0.7 else []
        return commands.Announce(seen, self.viewer.choice([0, 1, 100]))

    def lasting_renew(self):
        kinds = [NodeKind(kind) for kind in self.kinds]
        return Renew("host", 10, 3600 * SECOND, kinds, declared=self.kinds)

    def claim(self):
        return commands.Claim(*self.slots(), self._hurrier.choice([0, 0, 1, self.mix.batch]))

    def confirm(self, me, needed):
        """A node confirms a start before it writes anything but a result under that claim."""
        ahead = [(task.seq, task.claim) for task in self._model.where(node=me, is_ahead=True)]
        ahead += self._claims.get(me, [])[-2:]
        claims = {each for each in ahead if each in needed or self._hurrier.random() < 0.3}
        return claims and commands.Confirm(sorted(claims))

    def slots(self):
        return self.random.randint(0, self.mix.batch), self.random.randint(0, 3)

    def capacity(self):
        return self.mix.capacity if self.chance(0.9) else self.random.randint(0, self.mix.capacity)

    def ids(self, most, **fields):
        """Mostly ids of tasks that have these values, and sometimes any id at all."""
        likely = self.some([task.new.id for task in self._model.where(**fields)], most)
        return likely + [self._old_id()] * self.chance(0.3)

    def new_task(self):
        mix, pick = self.mix, self.random
        self._ids += 1
        new = NewTask(
            self._old_id() if self.chance(0.1) else f"task{self._ids}",
            TaskDraft(pick.choice(self.kinds), self._payload(), self.chance(0.2)),
            note='"a \\u0000 note"' if self.chance(0.2) else None,
            priority=pick.choice(mix.priorities) if self.chance(mix.prioritised) else 0,
            key=pick.choice(self.keys) if self.chance(mix.keyed) else None,
            delay=self._delay(),
            run_at=self._model.now + pick.randint(-3, 3) * SECOND if self.chance(0.05) else None,
            meta='{"request":"r"}' if self.chance(0.2) else None,
        )
        if self.groups:
            new = structs.replace(new, group=pick.choice([None, *self.groups, self.groups[0]]))
        if mix.repeats and self.chance(mix.repeats):
            new = structs.replace(new, expires=pick.randint(1, 4) * SECOND)
        if mix.repeats and new.key and self.chance(mix.repeats):
            debounced = {"debounce": pick.choice([SECOND // 4, SECOND]), "delay": 0, "run_at": None}
            new = structs.replace(new, **debounced if self.chance(0.7) else {"unique": True})
        return new

    def group_capacity(self):
        return self.random.choice([None, 2, self.mix.capacity // 2]) if self.groups else None

    def _limits_changes(self):
        pick, changes = self.random, []
        for name in self.some(self.kinds + self.groups, 2):
            rate = (pick.randint(1, 4), self._period(name)) if self.chance(0.5) else (None, None)
            fields = [
                {"is_paused": self.chance(0.3)},
                {"max_running": pick.choice([None, None, 1, 3])},
                dict(zip(("max_starts", "period"), rate, strict=True)),
                {"capacity": pick.choice([None, 3]) if name in self.groups else None},
            ]
            given = {field: each for part in self.some(fields, 3) for field, each in part.items()}
            changes.append(commands.LimitsChange(name in self.groups, name, **given))
        return changes

    def _period(self, name):
        """A kind has one period on every node. With several, the stores count on the safe side."""
        return (
            2 + self.kinds.index(name) if name in self.kinds else self.random.randint(1, 4)
        ) * SECOND

    def page(self, **fields):
        pick = self.random
        before = pick.randint(1, self._model.last_seq + 1) if self.chance(0.3) else 2**62
        return self.filter(**fields), before, pick.choice([1, 3, 50]), self.payloads()

    def filter(self, is_bulk=False, **fields):
        return some_filter(self, self._model, is_bulk, fields)

    def payloads(self):
        return self.random.choice(["all", "result", "none"])

    def _pass_every_budget(self):
        """Large payloads are slow, so a run is too short to leave this to chance."""
        draft = TaskDraft(self.kinds[0], json.dumps("x" * (BYTE_BUDGET // 2)))
        renew = self.lasting_renew()
        yield [renew, commands.Admit([NewTask(id, draft) for id in "abcd"], 4), commands.Claim(4)]
        yield [commands.Claim(4)]
        running = self._model.where(state=TaskState.RUNNING)
        yield [commands.Succeed([(task.seq, task.claim, "0") for task in running])]
        yield [commands.Prune(1000)]

    def _admit(self):
        return commands.Admit(
            self._new_tasks(),
            self.capacity(),
            group_capacity=self.group_capacity(),
            halves_groups=self.mix.lone_submits > 0 and self.chance(0.5),
        )

    def _lone_submit(self):
        """Its capacity is either near, or just far enough for it to be staged."""
        plain = {"key": None, "group": None, "debounce": None, "unique": False}
        tasks = [structs.replace(new, **plain) for new in self._new_tasks()[:TASKS_PER_SEAT]]
        margin = self.random.choice([0, 1, 1]) * SEATS * TASKS_PER_SEAT
        return commands.Admit(tasks, self.capacity() + margin, may_stage=True)

    def _old_id(self):
        return f"task{self.random.randint(0, self._ids)}"

    def _supersede(self):
        """No key here has a long backlog, so any task with a key stands in for a debounced one."""
        keyed = [task for task in self._model.where() if task.new.key][-2:]
        backlogs = [(task.new.id, self._bounds.choice([0, task.seq - 5])) for task in keyed]
        return commands.Supersede(backlogs, self._bounds.choice([1, 2, 500]))

    def _ids_to_cancel(self):
        """A task is staged only until the next Advance, so chance alone would seldom name one."""
        ids = self.ids(3, ended_at=None) + self.ids(1, is_staged=True)
        return [self._as_its_parent(id) for id in ids]

    def _as_its_parent(self, id):
        """Two in three of the children are cancelled under a claim, which may be an old one."""
        task = self._model.tasks.get(id)
        if not (task and task.parent and task.seq % 3):
            return id
        return id, task.parent.seq, task.parent.claim - (task.seq % 3 == 2)

    def _new_tasks(self):
        tasks = [self.new_task() for _ in range(self.random.randint(1, self.mix.batch))]
        return list({task.id: task for task in tasks}.values())

    def _node_kind(self, kind):
        pick, bounded = self.random, self.mix.bounded
        limit = pick.randint(1, 4) if self.chance(bounded) else None
        rate = (pick.randint(1, 6), self._period(kind)) if self.chance(bounded) else ()
        return NodeKind(kind, self.chance(bounded), not self.chance(bounded / 2), limit, *rate)

    def _renew(self, me):
        if node := self._model.nodes.get(me):
            return structs.replace(node.renew, limit=self._bounds.choice([1, 2, 500]))
        kinds = [
            self._node_kind(kind) if self.chance(0.3) else self._options[kind]
            for kind in self.kinds
            if self.chance(self.mix.runs)
        ]
        timeout = self.random.choice([3, 6, 12]) * SECOND
        group_limit = self.random.choice([None, None, 2, 4]) if self.mix.steers else None
        pick = self.viewer.choice
        declared = [
            kind for kind in self.kinds if kind in [each.kind for each in kinds] or pick([0, 1])
        ]
        options = pick([0, 15]) * SECOND, declared, pick([0, 1, 5]) * SECOND, pick([False, True])
        version = str(self._model.now // (30 * SECOND) % 3)
        kinds = [structs.replace(each, version=version) for each in kinds]
        return Renew(f"host of {me}", 10, timeout, kinds, group_limit, *options)

    def _some_claims(self, me, fraction):
        current = [(task.seq, task.claim) for task in self._model.where(node=me)]
        known = self._claims.setdefault(me, [])
        known += [each for each in current if each not in known]
        stale = [each for each in known if each not in current][-8:]
        chosen = [each for each in current if self.chance(fraction)]
        return chosen + (self.some(stale, 2) if self.chance(0.3) else [])

    def _unsuccessful_run(self, seq, claim):
        pick = self.random
        if self.chance(0.4 if self._model.where(seq=seq, is_ahead=True) else 0.1):  # Not started.
            return UnsuccessfulRun(seq, claim, delay=self.viewer.choice([0, SECOND]))
        outcome = pick.choice(["failed", "failed", "timeout", "shutdown", "lost"])
        outcome = "crashed" if self.chance(self.mix.crashes) else outcome
        name = outcome + ERROR_SUFFIXES[seq % len(ERROR_SUFFIXES)]
        error = json.dumps({"type": name, "message": f"claim {claim}"})
        ending = (outcome, pick.choice(["finished", "killed"]), error, '"a\\ntrace"')
        if self.chance(self.mix.gives_up):
            return UnsuccessfulRun(seq, claim, TaskState.FAILED, *ending, uses_retry=True)
        return UnsuccessfulRun(
            seq, claim, TaskState.QUEUED, *ending, self._delay(), self.chance(0.7)
        )

    def _tally(self):
        """Some numbers are sent twice, and some come late."""
        pick = self._counter
        self._tallies += pick.randint(0, 1)
        series = [("attempts", kind, "failed", "+Inf") for kind in self.kinds]
        chosen = pick.sample([*series, ("refusals", "", "queue-full", "")], 2)
        additions = [Total(*each, pick.randint(1, 9), pick.randint(0, 2**40)) for each in chosen]
        return commands.Tally(self._tallies - pick.randint(0, 1), additions)

    def _expected(self):
        """For one second in eleven, the store's clock seems to have jumped."""
        now = self._model.now
        lead = 3 * SECOND * (now // SECOND % 11 == 0)
        return commands.Expected(now - lead, now - lead + SECOND, has_jumped=now % 3 > 0)

    def _prune(self):
        times = [(task.kind, task.ended_at) for task in self._model.expired()]
        # A store may take either of two tasks that ended together, so the limit never parts them.
        limits = [count for count in range(1, len(times)) if times[count - 1] < times[count]]
        limits = [count for count in limits if count >= len(self._model.aliases)]
        return commands.Prune(self.random.choice([*limits[-2:], 1000]))

    def _delay(self):
        return self.random.randint(1, 4) * SECOND if self.chance(self.mix.delayed) else 0

    def _progress(self):
        return json.dumps({"fraction": self.random.random(), "message": "half"})

    def _payload(self):
        if self.chance(self.mix.large):  # Two bytes a letter tell bytes from characters.
            return f'"{"é" * (BYTE_BUDGET // self.random.choice([4, 6]) - 1)}"'
        return self.random.choice(["null", "0", '"é"', '{"a":[1,2.5]}', '""'])


def holds_for(unsuccessful_runs):
    held = [each for each in unsuccessful_runs if each.delay and not each.outcome]
    return [commands.NewHold(each.seq, each.claim, f"claim {each.claim}") for each in held]


def _is_empty(command):
    return any(
        getattr(command, name, None) == []
        for name in ("reports", "results", "unsuccessful_runs", "holds")
    )
