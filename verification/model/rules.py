"""One method for each command, which changes the state and returns the command's result."""

from sluicegate.store import constants
from sluicegate.store.commands import (
    Admitted,
    Blocker,
    Claimed,
    ClaimedTask,
    Polled,
    Renewed,
    Setback,
)
from sluicegate.tasks import TaskState

from .state import ModelNode, ModelTask, State, within_budget


class Rules(State):
    def commit(self, me, commands, seqs):
        """`seqs` has the sequence number that the store chose for each new id."""
        self._seqs = seqs
        return [getattr(self, type(each).__name__.lower())(me, each) for each in commands]

    def renew(self, me, command):
        if all(node.seen_at + node.renew.timeout // 3 < self.now for node in self.nodes.values()):
            for node in self.nodes.values():  # The store was out, so silence proves nothing.
                node.expires_at = self.now + node.renew.timeout
        node = self.nodes.setdefault(me, ModelNode(command, self.now, 0, 0))
        node.seen_at, node.expires_at = self.now, self.now + command.timeout

        dead = [id for id, n in self.nodes.items() if n.expires_at < self.now or n.is_known_dead]
        recovered = sum(self._remove_node(id) for id in dead)
        endings = [task.ended_at for task in self.tasks.values() if task.ended_at]
        return Renewed(recovered, min(endings, default=None))

    def report(self, me, command):
        for seq, claim, progress in command.reports:
            if task := self._claimed(seq, claim):
                task.progress = {task.attempt: progress}

    def succeed(self, me, command):
        for seq, claim, result in command.results:
            if task := self._claimed(seq, claim):
                task.result, task.cleanup = result, "finished"
                self._end(task, TaskState.SUCCEEDED)

    def settle(self, me, command):
        for setback in command.setbacks:
            if task := self._claimed(setback.seq, setback.claim):
                self._set_back(task, setback)

    def requeue(self, me, command):
        states = (TaskState.FAILED, TaskState.CANCELLED)
        tasks = [task for task in self._named(command.ids) if task.state in states]
        for task in tasks:
            task.state, task.ended_at, task.error = TaskState.QUEUED, None, None
            task.run_at, task.is_delayed = self.now, False
            task.failures = task.crashes = 0
        self._pass_keys(tasks)
        return {task.new.id for task in tasks}

    def admit(self, me, command):
        stored, known, contended = [], set(), set()
        for new in command.tasks:
            if new.id in self.tasks:
                known.add(new.id)
            elif self._has_room(command.capacity) and new.id in self.uncommitted:
                contended.add(new.id)
            elif self._has_room(command.capacity):
                self.tasks[new.id] = self._create(new, self._seqs.get(new.id))
                stored.append(self.tasks[new.id])
        self._pass_keys(stored)
        waits = {new.draft.kind: self.kind_waits_for(new.draft.kind) for new in command.tasks}
        return Admitted(
            {t.new.id: Blocker.TIME * t.is_delayed | Blocker.KEY * t.lacks_key for t in stored},
            {kind: wait for kind, wait in waits.items() if wait != "node"},
            known,
            contended,
        )

    def cancel(self, me, command):
        tasks = self._named(command.ids)
        self._count_staged(tasks)
        for task in tasks:
            if task.state == TaskState.RUNNING:
                task.state = TaskState.CANCELLING
            elif task.state == TaskState.QUEUED:
                task.error = None
                self._end(task, TaskState.CANCELLED)

    def release(self, me, command):
        self._count_staged(self.where())
        for task in self.tasks.values():
            task.is_delayed &= task.run_at > self.now
        self.starts = [(kind, frees_at) for kind, frees_at in self.starts if frees_at > self.now]
        return 0

    def claim(self, me, command):
        tasks, was_cut_short = self.choose(me, command.slots, command.process_slots)
        return Claimed([self._start(me, task) for task in tasks], was_cut_short)

    def leave(self, me, command):
        if me in self.nodes:
            self._remove_node(me)

    def prune(self, me, command):
        def bytes_of(task):
            setbacks = min(task.attempt - (task.result is not None), constants.KEPT_ATTEMPTS)
            return task.size + constants.ATTEMPT_BYTES * setbacks

        pruned = within_budget(self.expired(command.retention)[: command.limit], bytes_of)
        for task in pruned:
            del self.tasks[task.new.id]
        return len(pruned)

    def poll(self, me, command):
        return Polled(
            [(task.seq, task.claim) for task in self.where(node=me, state=TaskState.CANCELLING)],
            [(task.seq, task.claim) for task in self.where(node=me) if command.lists_claims],
            self.due_at(),
        )

    # What happens outside a node's commits

    def stage(self, new, capacity, seq):
        """A submit in a caller's transaction. Returns whether the task is new."""
        if is_new := new.id not in self.tasks and self._has_room(capacity):
            self.uncommitted[new.id] = self._create(new, seq, is_staged=True)
        return is_new

    def end_transaction(self, *, commits):
        if commits:
            self.tasks |= self.uncommitted
        self.uncommitted = {}

    # What the rules share

    def choose(self, me, slots, process_slots):
        """The tasks that a claim would take, and whether it would be cut short."""
        node = self.nodes.get(me)
        crashes = [task.crashes for task in self.where(node=me, is_suspect=True)]
        runs_one_alone = any(each >= constants.CRASHES_TO_RUN_ALONE for each in crashes)
        if node is None or node.expires_at <= self.now or runs_one_alone:
            return [], False

        chosen = []

        def has_slot(task):
            options = node.options(task.kind)
            processes = sum(node.options(each.kind).process for each in chosen)
            return (
                options is not None
                and len(chosen) < slots
                and not (options.process and processes >= process_slots)
                and self.wait_of(options, sum(each.kind == task.kind for each in chosen))
                == "worker"
            )

        for task in self.where(can_start=True, is_suspect=True):
            if has_slot(task) and self._are_light_enough([*crashes, task.crashes]):
                return [task], True
        for task in sorted(self.where(can_start=True, is_suspect=False), key=self._turn):
            if has_slot(task):
                chosen.append(task)
        return within_budget(chosen), sum(task.size for task in chosen) > constants.BYTE_BUDGET

    def expired(self, retention):
        ended = [task for task in self.where() if task.ended_at]
        ended.sort(key=lambda task: task.ended_at)
        return [task for task in ended if task.ended_at <= self.now - retention]

    def _turn(self, task):
        return -task.new.priority, task.seq

    def _are_light_enough(self, crashes):
        weights = [2 ** min(each, constants.CRASHES_TO_RUN_ALONE) for each in crashes]
        return sum(weights) <= constants.SUSPECT_WEIGHT

    def _has_room(self, capacity):
        return len(self.where(state=TaskState.QUEUED)) < capacity

    def _named(self, ids):
        return [task for task in self.where() if task.new.id in ids]

    def _claimed(self, seq, claim):
        return next((task for task in self.where(seq=seq, claim=claim) if task.node), None)

    def _create(self, new, seq, is_staged=False):
        seq = seq or self.last_seq + 1
        assert seq > self.last_seq, f"{new.id} has the sequence number {seq}, which is not new"
        self.last_seq = seq
        run_at = max(self.now + new.delay, new.run_at or 0)
        return ModelTask(seq, new, self.now, run_at, run_at > self.now, is_staged)

    def _count_staged(self, tasks):
        staged = [task for task in tasks if task.is_staged]
        for task in staged:
            task.is_staged = False
        self._pass_keys(staged)

    def _pass_keys(self, tasks):
        for key in {task.new.key for task in tasks} - {None}:
            line = [task for task in self.where(ended_at=None) if task.new.key == key]
            if line and not any(task.has_key for task in line):
                line[0].has_key = True

    def _start(self, me, task):
        task.state, task.node, task.started_at = TaskState.RUNNING, me, self.now
        task.claim += 1
        task.attempt += 1
        task.error = None
        if period := self.nodes[me].options(task.kind).period:
            self.starts.append((task.kind, self.now + period))
        new = task.new
        work = (new.id, task.kind, new.draft.input, int(new.draft.is_named), new.meta)
        return ClaimedTask(task.seq, task.claim, *work, task.attempt, task.failures)

    def _set_back(self, task, setback):
        if setback.outcome is None:
            task.attempt -= 1
        else:
            task.setbacks.append((task.attempt, task.started_at, self.now, setback))
            task.setbacks = task.setbacks[-constants.KEPT_ATTEMPTS :]
        task.failures += setback.uses_retry
        task.crashes += setback.outcome == "crashed"
        task.error, task.cleanup = setback.error, setback.cleanup or task.cleanup
        if setback.delay:
            task.run_at, task.is_delayed = self.now + setback.delay, True
        if task.state == TaskState.CANCELLING:
            self._end(task, TaskState.CANCELLED)
        elif setback.state == TaskState.QUEUED:
            task.state, task.node = TaskState.QUEUED, None
        else:
            self._end(task, setback.state)

    def _end(self, task, state):
        task.state, task.ended_at, task.node, task.has_key = state, self.now, None, False
        self._pass_keys([task])

    def _remove_node(self, id):
        node, tasks = self.nodes.pop(id), self.where(node=id)
        last = constants.CRASHES_TO_FAIL_ALONE if len(tasks) == 1 else constants.CRASHES_TO_FAIL
        for task in tasks:
            runs_again = node.options(task.kind).rerun and task.crashes + 1 < last
            state = TaskState.QUEUED if runs_again else TaskState.FAILED
            crash = ("crashed", "unknown", constants.CRASH_ERROR)
            self._set_back(task, Setback(task.seq, task.claim, state, *crash))
        return len(tasks)
