"""The rules for children, waits and undos, and for how any task comes to its end.

A task that will not succeed first gets a verdict, and is reviewed until nothing is left to wait
for. Each method here takes all the tasks of one command, so their order in it means nothing.
"""

from itertools import islice

from msgspec.structs import replace

from sluicegate.models.records import RESULT
from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskState
from sluicegate.store import constants
from sluicegate.store.commands import UnsuccessfulRun

from .journals import Journals
from .state import ModelCancel, ModelRecord, within_budget

CLEANUPS = ["not_started", "finished", "killed", "unknown"]


def worst(*cleanups):
    return max(cleanups, key=CLEANUPS.index)


def cancelled(task, cleanup):
    return UnsuccessfulRun(task.seq, task.claim, TaskState.CANCELLED, "cancelled", cleanup)


class Trees(Journals):
    def spawn(self, me, command):
        return [self._add_children(group) for group in command.groups]

    def park(self, me, command):
        beaten = []
        for parking in command.parkings:
            task = self.claimed(parking.seq, parking.claim)
            if task and task.state == TaskState.CANCELLING:
                beaten.append(cancelled(task, parking.cleanup))
            elif task:
                if parking.restart and not self.children(task):
                    self._restart_task(task, parking.restart)
                task.parked_by = self.nodes[task.node].options(task.kind).version
                task.node, task.parking, task.cleanup = None, parking, parking.cleanup
                task.is_asleep, task.is_delayed = not parking.until, bool(parking.until)
                task.run_at = self.now if task.timed_at == 0 else parking.until or task.run_at
                task.timed_at = None
                awaited = [task.records[key] for key in parking.awaited]
                if not (awaited or parking.until) or any(record.ended_at for record in awaited):
                    self._wake(task)
        self._end_runs(beaten)

    def _restart_task(self, task, restart):
        task.set_input(replace(task.new.draft, input=restart.input, is_named=restart.is_named))
        task.restarts += 1
        self._count_descendants(task, -task.descendants)
        task.failures = task.crashes = 0
        task.undos, task.worst_below, task.tree_has_undone = {}, "not_started", False
        for child in self.where(parent=task):
            child.is_detached = True
        self._restart_journal(task, restart.unseen)

    def _count_descendants(self, task, growth):
        for each in task, *task.ancestors:
            each.descendants = max(each.descendants + growth, 0)

    def _add_children(self, group):
        task, key = self.claimed(group.seq, group.claim), (group.name, 0)
        if task is None or task.state == TaskState.CANCELLING:
            return "refused"
        record = task.records.get(key)
        starts_over = record is None or (record.is_void and record.requeued is None)
        if not starts_over and record.is_stopped:
            record.is_void = False
            return "stopped"
        *_, root = line = [task, *task.ancestors]
        growth = group.total - (record.total if record else 0)
        if growth > 0 and len(line) >= constants.LEVELS_IN_A_TREE:
            return "too_deep"
        if growth > 0 and root.descendants + growth >= constants.TASKS_IN_A_TREE:
            return "too_many"
        self._count_descendants(task, growth)
        new_record = ModelRecord(group.type, self.now, fails_fast=group.fails_fast)
        new_record.place = task.changes + 1
        record = task.records.setdefault(key, new_record)
        record.total, record.digest, record.version = group.total, group.digest, group.version
        record.ended_at = None if growth > 0 else record.ended_at
        if starts_over:
            record.has_failed, record.first_failure, record.requeued = False, None, 0
            task.crashes = 0
        task.note_change()
        for child in map(self.tasks.get, group.dropped):
            child.is_dropped = True
            if not child.ended_at:
                self._cancel(child)
        if record.is_void:
            self.cancels.pop((task, group.name), None)
            self._reopen(record, group)
        if len(record.children) == group.first:
            for new in group.tasks:
                priority = new.priority or (task.new.priority if group.inherits_priority else 0)
                record.children.append(self._add_child(task, replace(new, priority=priority), key))
                record.value = new.id if group.type == "spawn" else None
                task.crashes = 0
        self._complete_if_over(task, key)
        return "ok"

    def _reopen(self, record, group):
        failed = [
            child
            for child in record.children
            if child.ended_at and child.state != TaskState.SUCCEEDED and not child.is_dropped
        ]
        stuck = [child for child in failed if self.failed_undos(child)]
        if stuck:
            record.has_failed, record.first_failure = True, record.first_failure or stuck[0]
        for child in map(self.tasks.get, group.again):
            may_run = child in failed and child not in stuck and not record.is_stopped
            if may_run and child.seq > record.requeued:
                if group.draft:
                    child.new = replace(child.new, draft=group.draft)
                    child.has_undone, child.first_input = True, None
                self._requeue_ended(child)
                child.run_at = max(self.now + group.delay, group.run_at or 0)
                child.is_delayed = child.run_at > self.now
                child.timed_at = self.now if child.is_delayed and not group.run_at else None
            record.requeued = max(record.requeued, child.seq)
        record.is_void, record.ended_at = group.is_void, None

    def _add_child(self, parent, new, key):
        child = self.tasks[new.id] = self._create(
            replace(new, group=parent.new.group, expires=None), self._seqs.get(new.id)
        )
        child.parent, child.record_key = parent, key
        self.enter_lane(child)
        return child

    def _complete_if_over(self, task, key):
        record = task.records[key]
        is_whole = len(record.children) == record.total or record.is_stopped
        if is_whole and not record.unfinished and record.ended_at is None:
            self._complete(task, key)

    def _requeue_ended(self, task):
        task.state, task.ended_at, task.error = TaskState.QUEUED, None, None
        task.run_at, task.is_delayed = self.now, False
        task.failures = task.crashes = 0
        task.expires_at = task.first_sent = task.timed_at = task.hold = None
        self.enter_lane(task)
        if task.has_undone:
            self._return_unseen_signals(task, 0, is_held=False)
            self._count_descendants(task, -task.descendants)
            task.records = {}
        task.has_undone = task.tree_has_undone = False
        task.worst_below = "not_started"

    def _return_unseen_signals(self, task, cut, is_held):
        last_place = max((record.place for record in task.records.values()), default=0)
        runs = task.unsuccessful_runs
        ends = [at for _, _, at, run in runs if run.outcome in ("failed", "timeout")]
        for record in task.records.values():
            is_last = record.place > cut and record.change > last_place
            is_unanswered = record.signal and record.signal.reply is None
            if is_last and is_unanswered and (is_held or record.ended_at > max(ends, default=0)):
                task.mailbox = sorted([record.signal, *task.mailbox], key=lambda each: each.number)

    def _end_runs(self, unsuccessful_runs):
        unwinding = []
        for unsuccessful in unsuccessful_runs:
            if task := self.claimed(unsuccessful.seq, unsuccessful.claim):
                self._take_from_node(task, unsuccessful)
                unwinding += [task] * bool(task.verdict)
        for task in unwinding:
            self._cancel_children(task)
        self._review(unwinding)

    def _take_from_node(self, task, unsuccessful):
        wanted = TaskState.CANCELLED if task.state == TaskState.CANCELLING else unsuccessful.state
        if unsuccessful.outcome:
            self._end_attempt(task, unsuccessful)
        elif not task.parking:
            starts = {number: started_at for number, started_at, *_ in task.unsuccessful_runs}
            task.started_at = (
                task.started_at if unsuccessful.delay else starts.get(task.attempt - 1)
            )
            task.attempt -= not unsuccessful.cleanup
        elif wanted == TaskState.CANCELLED:
            self._end_attempt(task, cancelled(task, task.cleanup))
        for key in task.records.keys() & set(unsuccessful.failed_records):
            task.records[key].make_void()
        task.node = None
        task.failures += unsuccessful.uses_retry
        task.crashes += unsuccessful.outcome == "crashed"
        task.error, task.cleanup = unsuccessful.error, unsuccessful.cleanup or task.cleanup
        if unsuccessful.delay:
            task.run_at, task.timed_at = self.now + unsuccessful.delay, self.now
        if wanted != TaskState.QUEUED or (unsuccessful.stops_children and task.has_journal):
            task.verdict = wanted
        elif not task.parking:
            task.state, task.is_delayed = TaskState.QUEUED, bool(unsuccessful.delay)
        else:
            task.is_delayed = bool(unsuccessful.delay)

    def _end_attempt(self, task, unsuccessful):
        task.unsuccessful_runs.append((task.attempt, task.started_at, self.now, unsuccessful))
        task.unsuccessful_runs = task.unsuccessful_runs[-constants.KEPT_ATTEMPTS :]
        task.ended_on[task.attempt] = task.ran_on
        task.parking, task.is_asleep = None, False

    def _cancel(self, task):
        if task.state == TaskState.CANCELLING:
            return
        if task.node is None:
            if task.parking:
                self._end_attempt(task, cancelled(task, task.cleanup))
            task.error = task.error if task.verdict else None
            task.verdict, task.needs_review, task.is_delayed = TaskState.CANCELLED, True, False
        elif any(record.unfinished for record in task.records.values()):
            task.verdict = TaskState.CANCELLED
        task.state = TaskState.CANCELLING
        self._cancel_children(task)

    def _cancel_children(self, task):
        for key, record in task.records.items():
            if key == RESULT or (
                record.type == "backoff" and not (record.is_in_line and task.node)
            ):
                record.make_void()
        if self.children(task):
            self.cancels.setdefault((task, ""), ModelCancel(0, constants.LAST_SEQ, self.now))

    def _spread_cancels(self, most):
        """Returns how many children it has looked at. A cancel that finds none counts as one."""
        room = most
        while room and self.cancels:
            seen = list(islice(self._unreached(), room))
            room -= len(seen)
            last_key, last_child = seen[-1]
            if last_child and not room:
                self.cancels[last_key].reached = last_child.seq
            for key in {key for key, _ in seen if room or not last_child or key != last_key}:
                del self.cancels[key]
            for (_, name), child in seen:
                if child and not child.is_undo and name in ("", child.record_key[0]):
                    self._cancel(child)
        if not room:
            running = [task for task in self.where() if task.node]
            line = {each for task in running for each in (task, *task.ancestors)}
            awaiting = [task for task in self.where(ended_at=None) if self.awaits_cancel(task)]
            for task in [task for task in awaiting if task in line][:most]:
                self._cancel(task)
        return most - room

    def _unreached(self):
        def place(item):
            (parent, _), cancel = item
            return -cancel.asked_at, parent.seq, cancel.last_child

        for key, cancel in sorted(self.cancels.items(), key=place):
            children = self.children(key[0])
            left = [child for child in children if cancel.reached < child.seq <= cancel.last_child]
            yield from ((key, child) for child in left or [None])

    def _next_reviews(self, most):
        def bytes_of(task):
            undo = task.undos and task.undos[max(task.undos)]
            return task.size + (constants.UNDO_BYTES + len(undo.input.encode()) if undo else 0)

        return within_budget(self.where(needs_review=True)[::-1][:most], bytes_of)

    def _review(self, tasks):
        ending = []
        for task in tasks:
            task.needs_review = False
        childless = [task for task in tasks if not self.children(task)]
        for task in sorted(childless, key=lambda task: task.seq):
            if task.verdict == TaskState.QUEUED:
                task.state, task.verdict, task.worst_below = TaskState.QUEUED, None, "not_started"
                task.is_delayed = task.run_at > self.now
            elif task.undos:
                draft = task.undos.pop(number := max(task.undos))
                id = next(self._undo_ids, f"undo{self.last_seq}")
                new = NewTask(id, draft, priority=task.new.priority, meta=task.new.meta)
                self.undo_records[number].undo = self._add_child(task, new, None)
                task.has_undone = task.tree_has_undone = True
            else:
                task.state, task.cleanup = task.verdict, worst(task.cleanup, task.worst_below)
                ending.append(task)
        self._end(ending)

    def _end(self, tasks):
        """Each task has its last state already."""
        for task in tasks:
            task.ended_at, task.has_key = self.now, False
            task.node = task.verdict = task.parking = None
        self.forget_lanes()
        self._pass_keys(tasks)
        for task in sorted(tasks, key=lambda task: task.seq):
            if self.kinds.get(task.kind, (0, False))[1]:
                self.announcements.append([task.kind, self.snapshot(task), task.size, None])

        for child in sorted((task for task in tasks if task.parent), key=lambda task: task.seq):
            self._tell_parent(child)

    def _tell_parent(self, child):
        parent, has_failed = child.parent, child.state != TaskState.SUCCEEDED
        parent.worst_below = worst(parent.worst_below, child.cleanup, child.worst_below)
        parent.tree_has_undone |= child.tree_has_undone
        if child.is_undo:
            child.is_failed_undo = has_failed
        else:
            record = parent.records[child.record_key]
            if not has_failed:
                parent.undos, child.undos = parent.undos | child.undos, {}
            elif not record.has_failed and not child.is_dropped:
                record.has_failed, record.first_failure = True, child
                if record.fails_fast and record.unfinished and not parent.verdict:
                    cancel = ModelCancel(
                        record.children[0].seq - 1, record.children[-1].seq, self.now
                    )
                    self.cancels.setdefault((parent, child.record_key[0]), cancel)
            if parent.verdict:
                record.make_void()
            self._complete_if_over(parent, child.record_key)
        if not self.children(parent):
            self.cancels = {key: each for key, each in self.cancels.items() if key[0] is not parent}
            if RESULT in parent.records and parent.records[RESULT].ended_at is None:
                self._complete(parent, RESULT)
            parent.needs_review = bool(parent.verdict) and parent.node is None
