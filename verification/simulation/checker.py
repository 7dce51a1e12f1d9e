"""Holds each commit to the model, and what callers and handlers see to the model's state.

The model takes every commit at the moment that the store does, and the two must answer alike. So
the model knows what is true at each moment, which no node does.
"""

import json
from collections import Counter, defaultdict
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from types import SimpleNamespace

from msgspec.structs import replace

from sluicegate.models.text import NOTES
from sluicegate.store import commands as c
from sluicegate.store.constants import QUOTA_PREFIX
from sluicegate.store.rows import decoded
from verification.model.check import compare, in_order
from verification.model.invariants import TABLES, Invariants
from verification.model.reads import Model

from . import features
from .history import Commit
from .store import Inspector

PLANNED_ERRORS = {
    *("ValueError", "DoNotRetry", "Retry", "Timeout", "Interrupted"),
    *("TaskFailed", "TaskCancelled"),
}
_COLUMNS = {name: columns.split(", ") for name, columns in TABLES.items()}


class QuickModel(Model):
    def where(self, **fields):
        """No task is staged in a world, so they are in order already."""
        if not fields:
            return [*self.tasks.values()]
        values, wanted = attrgetter(*fields), itemgetter(*fields)(fields)
        return [task for task in self.tasks.values() if values(task) == wanted]


class Checker:
    def __init__(self, world):
        self.model = QuickModel(world.wall_clock())
        self.model.sees_presence = True
        self.commits = 0
        self.runs = []
        self.claims = {}  # By node and id: the last task that it was given, and that claim.
        self.results = defaultdict(list)  # By task: what its handlers have returned.
        self._world = world
        self._connection = world.database.connection
        self._inspector = Inspector(world)
        self._invariants = Invariants()
        self._states = {}  # By task: its state and attempt.
        self._changes = defaultdict(list)  # By id: a commit's number, a task, a state, an attempt.
        self._admitted = Counter()
        self._accepted = Counter()
        self._sendings = Counter()  # By id: those that were not refused.
        self._signals = Counter()
        self._new_signals = Counter()  # By id: the answers that called it new.
        self._replies = {}  # By request: the first answer that an asker got.
        self.takers = {}  # By signal: how often its task had restarted when it was taken.
        self._pauses = {}  # By subject and setting: the number of the last commit that asked.
        self._begun = set()  # The tasks whose handlers have been called.
        self._acted = []  # Each is a commit's number, its node and the tasks that a bulk call took.

    def require(self, holds, promise, *evidence):
        if not holds:
            self._world.fail(f"{promise}: {', '.join(map(str, evidence))}")

    # The store

    def commit(self, node, commands, receipt):
        model, results = self.model, receipt.results
        self.commits += 1
        new = self._connection.execute(
            "SELECT seq, id, parent IS NOT NULL AND record IS NULL FROM tasks WHERE seq > ?",
            [model.last_seq],
        ).fetchall()
        dead = [id for id, each in model.nodes.items() if each.is_known_dead]
        self._world.history.add(node, Commit(node, receipt.now, commands, results, dead, new))

        model.now = receipt.now
        seqs, undos = {id: seq for seq, id, _ in new}, [id for _, id, is_undo in new if is_undo]
        claims = [each for each in results if type(each) is c.Claimed]
        expected = model.commit(node, commands, seqs, undos, claims)
        for command, got, wanted in zip(commands, results, expected, strict=True):
            if got != wanted:
                got = without_changes(got)
                compare(f"the answer to {type(command).__name__}", in_order(got), in_order(wanted))
            self._note(node, command, wanted)
            features.count_command(self._world.reached, model, command, wanted)
        self._note_changes()
        for run in self.runs:
            run.check_claim()
        if self._world.setup.checks_tables:
            self._invariants.check(commands, results, self._tables())

    def compare_tasks(self):
        model, inspector = self.model, self._inspector
        model.now = self._world.wall_clock()
        found = inspector.read_now(inspector.get([*self._changes]))
        compare(
            "the tasks",
            {id: decoded(stored.task) for id, stored in found.items()},
            {id: model.snapshot(task) for id, task in model.tasks.items()},
        )
        if model.quotas:
            compare("the quotas", inspector.read_now(inspector.quotas()), model.quota_states())

    def check_at_the_end(self):
        self.require(not self.model.slots, "every slot is given back", *self.model.slots)
        for id, times in self._admitted.items():
            is_known = id not in self._sendings or times <= self._sendings[id]
            self.require(is_known, "a refused submission is not stored", id)
        self._invariants = Invariants()
        self._invariants.check([], [], self._tables())
        self._invariants.check_all_pruned()

    def has_claims(self, process):
        return any(task.node == process.name for task in self.model.tasks.values())

    def forget(self, process):
        self.runs = [run for run in self.runs if run.process is not process]
        if self._world.setup.deaths_are_seen and process.name in self.model.nodes:
            self.model.nodes[process.name].is_known_dead = True

    def _note(self, node, command, result):
        kind = type(command)
        if kind is c.Claim:
            for each in result.tasks:
                self.claims[node, each.id] = self.model.tasks[each.id], each.claim
        elif kind is c.Admit:
            self._admitted.update([*result.stored])
        elif kind is c.Signal:
            for signal, verdict in zip(command.signals, result, strict=True):
                self._signals[signal.signal_id] += verdict == "stored"
        elif kind is c.Steer:
            for each in command.changes:
                self._pauses[each.is_group, each.name, each.is_paused] = self.commits
        elif kind is c.Bulk:
            self._acted.append((self.commits, node, result.tasks))
        elif kind is c.Settle:
            for error in (
                json.loads(each.error) for each in command.unsuccessful_runs if each.error
            ):
                self.require(error["type"] in PLANNED_ERRORS, "only handlers fail tasks", error)

    def _note_changes(self):
        for id, task in self.model.tasks.items():
            if self._states.get(task) != (state := (task.state, task.shown_attempt)):
                self._states[task] = state
                self._changes[id].append((self.commits, task, *state))
                if task.ended_at:
                    self._check_ending(task)
                    features.count_ending(self._world.reached, task)

    def _check_ending(self, task):
        id = task.new.id
        if task.cleanup == "not_started":
            self.require(task not in self._begun, "a task that began is not called unstarted", id)
        if task.result is not None:
            self.require(int(task.result) in self.results[task], "a result is its handler's", id)
        said = [(attempt, chunk.value) for attempt, chunk in task.chunks.values()]
        self.require(len(set(said)) == len(said), "no attempt repeats its output", id, said)

    def _tables(self):
        tables = SimpleNamespace()
        for name, columns in _COLUMNS.items():
            rows = self._connection.execute(f"SELECT {TABLES[name]} FROM {name}")
            named = [SimpleNamespace(**dict(zip(columns, row, strict=True))) for row in rows]
            setattr(tables, name, named)
        return tables

    # Callers. `since` is how many commits there were when the call began.

    def sending(self, id):
        self._sendings[id] += 1

    def refused(self, id):
        self._sendings[id] -= 1

    def submitted(self, request, answer, since):
        id = request.id
        if answer.accepted:
            self._accepted[id] += 1
            is_stored = self._accepted[id] <= self._admitted[id]
            self.require(is_stored, "a task is stored before it is accepted, and only once", id)
        else:
            is_same = answer.task.id == id or (request.unique and answer.task.key == request.key)
            self.require(is_same, "a repeat is answered with the same work", id, answer.task.id)
            self.saw(answer.task, since)

    def saw(self, shown, since):
        """What a call shows was true at some moment of that call."""
        was_true = any(
            (state, attempt) == (shown.state, shown.attempt)
            and (shown.result is None or str(shown.result) == task.result)
            for _, task, state, attempt in self._changes_since(shown.id, since)
        )
        self.require(was_true, "an answer is true", shown.id, shown.state, shown.attempt)

    def signalled(self, signal_id, is_new):
        self.require(self._signals[signal_id], "a signal is stored before its answer", signal_id)
        self._new_signals[signal_id] += is_new
        is_true = self._new_signals[signal_id] <= self._signals[signal_id]
        self.require(is_true, "a repeated signal is not called new", signal_id)

    def answered(self, number, answer):
        """A plain receive answers with nothing, and a rejection is text."""
        is_own = answer in (-number, None) or isinstance(answer, str)
        self.require(is_own, "an asker gets its own reply", number, answer)
        is_same = self._replies.setdefault(number, answer) == answer
        self.require(is_same, "the same request gets the same reply", number, answer)
        self._world.reached["a request that was answered"] += 1

    def steered(self, subject, is_paused, since):
        [(field, name)] = subject.items()
        name = QUOTA_PREFIX + name if field == "quota" else name
        last = self._pauses.get((field == "group", name, is_paused), 0)
        self.require(last > since, "a pause or a resume is stored before its answer", subject)

    def read_output(self, task, chunks, had, since):
        stored = [(n, at, json.loads(new.value)) for n, (at, new) in sorted(task.chunks.items())]
        read = [(each.number, each.attempt, each.value) for each in chunks]
        # Only a retry by hand can add more after the ending that the reader saw.
        least = had if task.retried_at else len(stored)
        is_whole = read == stored[: len(read)] and len(read) >= least
        self.require(is_whole, "a reader gets all the output, in order", task.new.id, read, stored)
        self._world.reached["output that was read"] += bool(read)

    def acted(self, process, count, since):
        own = [tasks for at, node, tasks in self._acted if at > since and node == process.name]
        self.require(count <= sum(own), "a bulk call counts what it has stored", count, own)

    def _changes_since(self, id, since):
        changes = self._changes.get(id, [])
        earlier = [each for each in changes if each[0] <= since]
        return earlier[-1:] + changes[len(earlier) :]

    # Handlers

    @contextmanager
    def running(self, ctx, holds_a_worker=True):
        process, history = ctx.state, self._world.history
        run = Run(self, ctx, holds_a_worker)
        history.add(process.name, f"begins {ctx.id}, attempt {ctx.attempt}")
        self.runs.append(run)
        run.check_claim()
        if run.has_claim:
            self._begun.add(run.task)
            self._world.reached["a start of a task claimed ahead"] += run.task.is_ahead
        busy = sum(each.holds_a_worker and each.process is process for each in self.runs)
        self.require(busy <= process.role.concurrency, "a node keeps to its concurrency", ctx.id)
        try:
            yield run
        finally:
            if not process.loop.is_dead:
                self.runs.remove(run)
                why = f" ({ctx.stop_reason})" if ctx.stop_reason else ""
                history.add(process.name, f"leaves {ctx.id}{why}")


class Run:
    """One call of a handler. Once its claim is gone, its task's records are another node's."""

    def __init__(self, checker, ctx, holds_a_worker):
        self.process, self.holds_a_worker = ctx.state, holds_a_worker
        self._checker, self._id, self._attempt = checker, ctx.id, ctx.attempt
        self.task, self._claim = checker.claims[self.process.name, ctx.id]
        self._signals = 0
        self.restarts = self.task.restarts

    @property
    def has_claim(self):
        return self.task.node == self.process.name and self.task.claim == self._claim

    def check_claim(self):
        """So attempts never overlap, keys and limits hold, and no cleanup is reported early."""
        if not self.has_claim:
            process, world = self.process, self.process.world
            is_excused = world.timeline.now <= process.excused_until
            promise = "a handler runs only under its claim"
            self._checker.require(is_excused, promise, self._id, process.name)
            world.reached["a handler that outlasted its claim"] += 1

    def result(self):
        self._checker.results[self.task].append(number := self.process.world.new_number())
        return number

    def began_step(self, name):
        if self.process.world.setup.has_quota:
            slots = self._checker.model.slots.get((self.task.seq, name))
            self._require(
                slots and slots.claim == self._claim, "a step runs only in its slot", name
            )
        record = self.task.records.get((name, 0))
        if record and not record.is_void:
            self._require(record.type == "backoff", "a stored step does not run again", name)
            self._require(record.ended_at, "no step is tried before its backoff has ended", name)

    def got_step(self, name, value):
        record = self.task.records.get((name, 0))
        is_stored = record and record.value == str(value)
        self._require(is_stored, "a step's result is stored before it is seen", name)

    def added_undo(self, name):
        self._require((name, 0) in self.task.records, "an undo is stored before its work", name)

    def emitted(self, value):
        said = [(attempt, chunk.value) for attempt, chunk in self.task.chunks.values()]
        self._require((self._attempt, f'"{value}"') in said, "no output is swallowed", value)

    def waited(self, name):
        record = self.task.records.get((name, 0))
        is_over = record and record.ended_at and record.ended_at >= record.deadline
        self._require(is_over, "a delay lasts until its time", name)

    def got_signal(self, value):
        received = [
            number
            for (name, number), record in self.task.records.items()
            if name == "go" and (record.value or "").partition(NOTES)[0] == str(value)
        ]
        is_next = len(received) == 1 and received[0] > self._signals
        self._require(is_next, "signals are received once each, in order", value)
        self._signals = max(received, default=0)
        if self.has_claim:
            is_first = self._checker.takers.setdefault(value, self.restarts) == self.restarts
            self._require(is_first, "a restart has no signal taken twice", value)
        self.process.world.reached["a signal that was received"] += 1

    def got_results(self, name, results):
        record = self.task.records.get((name, 0))
        stored = record and [each.result and int(each.result) for each in record.children]
        is_right = stored == results and not record.unfinished
        self._require(is_right, "a parent gets its children's results, in order", name, results)

    def cancelled_child(self, name, child):
        self._require(child.done, "a child's cancel returns once it has ended", name)

    def _require(self, holds, promise, *evidence):
        self._checker.require(holds or not self.has_claim, promise, self._id, *evidence)


def without_changes(result):
    """The model does not number a journal's changes."""
    return replace(result, changed=[]) if type(result) is c.Polled else result
