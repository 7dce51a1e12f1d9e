"""One method for each command, which changes the state and returns the command's result."""

from functools import partial
from itertools import takewhile

from sluicegate.models.tasks import TaskState
from sluicegate.store import constants
from sluicegate.store.commands import (
    Admit,
    Admitted,
    Advanced,
    Blocker,
    Claimed,
    ClaimedTask,
    Crash,
    Polled,
    Renewed,
    UnsuccessfulRun,
)
from sluicegate.store.constants import SEATS, SUPERSEDED_BY_A_SUBMIT, TASKS_PER_SEAT

from .repairs import Repairs
from .state import Disagreement, ModelNode, ModelTask, within_budget
from .trees import cancelled


class Rules(Repairs):
    stages_submits = False  # Only PostgreSQL does.

    def commit(self, me, commands, seqs, undo_ids=(), claims=()):
        """The store chooses each new id's sequence number, and the ids of the undos it starts.

        While groups take turns, it may also end a claim early, as `claims` show.
        """
        self._claims = iter(claims)
        if self._stages_without_the_lock(commands):
            return [self._stage_all(commands[0].tasks, seqs)]
        self._seqs, self._undo_ids = seqs, iter(undo_ids)
        return [getattr(self, type(each).__name__.lower())(me, each) for each in commands]

    def renew(self, me, command):
        if self._was_out():
            for node in self.nodes.values():
                node.expires_at = self.now + node.renew.timeout
        node = self.nodes.setdefault(me, ModelNode(command, self.now, 0, 0))
        node.seen_at, node.expires_at = self.now, self.now + command.timeout

        dead = [id for id, each in self.nodes.items() if self._is_dead(each)]
        crashed = [task for task in self.where(is_ahead=False) if task.node in dead]
        for id in sorted(dead):
            self._remove_node(id, command.limit)
        crashes = [
            Crash(task.new.id, task.kind, task.attempt, "Failed" in (task.state, task.verdict))
            for task in crashed
            if task.node is None
        ]
        self._agree_on_kinds()
        self._try_holds(node)
        self._wake_outdated(node)
        should_prune = bool(self.orphans() or self.expired() or self._stale_aliases())
        return Renewed(crashes, should_prune, is_recovering=any(id in self.nodes for id in dead))

    def hold(self, me, command):
        return [self._hold(new) for new in command.holds]

    def announce(self, me, command):
        """The store chooses the numbers, so the check passes on the snapshots that were seen."""
        seen = set(map(id, command.seen))
        self.announcements = [each for each in self.announcements if id(each[1]) not in seen]
        if me in self.nodes and not any(node == me for *_, node in self.announcements):
            declared = self.nodes[me].renew.declared
            free = [each for each in self.announcements if each[0] in declared and not each[3]]
            for each in within_budget(free[: command.limit], lambda each: each[2]):
                each[3] = me
        return [snapshot for _, snapshot, _, node in self.announcements if node == me]

    def confirm(self, me, command):
        for seq, claim in command.claims:
            for task in self.where(seq=seq, claim=claim):
                task.is_ahead = False

    def report(self, me, command):
        for seq, claim, progress in command.reports:
            if task := self.claimed(seq, claim):
                task.progress = {task.attempt: progress}

    def succeed(self, me, command):
        succeeded, beaten = [], []
        for seq, claim, result in command.results:
            if (task := self.claimed(seq, claim)) and task.verdict:
                beaten.append(cancelled(task, "finished"))
            elif task:
                task.state, task.result, task.cleanup = TaskState.SUCCEEDED, result, "finished"
                succeeded.append(task)
        self._end(succeeded)
        self._end_runs(beaten)

    def settle(self, me, command):
        self._return_turns(command.unsuccessful_runs)
        self._end_runs(command.unsuccessful_runs)

    def requeue(self, me, command):
        tasks = list(filter(self.is_retryable, self._named(command.ids)))
        for task in tasks:
            self._requeue_ended(task)
            self.note_retry(task)
        self._pass_keys(tasks)
        return {task.new.id for task in tasks}

    def _stages_without_the_lock(self, commands):
        match commands:
            case [Admit(tasks, capacity, waiting_capacity, may_stage=True)] if self.stages_submits:
                taken = self.tasks | self.uncommitted
                used = len(self.where(bound="capacity")) + len(tasks)
                return (
                    used + SEATS * TASKS_PER_SEAT <= capacity
                    and len(self.where(bound="waiting_capacity")) < waiting_capacity
                    and not any(new.id in taken or self.leads_to(new.id) for new in tasks)
                )
        return False

    def _stage_all(self, tasks, seqs):
        stored = {}
        for new in tasks:
            task = self.tasks[new.id] = self._create(new, seqs.get(new.id), is_staged=True)
            stored[new.id] = self._blockers_at_first(task) | Blocker.STAGED
        waits = {new.draft.kind: self.once_ready(new.draft.kind) for new in tasks}
        return Admitted(
            stored, {kind: wait for kind, wait in waits.items() if wait != "node"}, set()
        )

    def admit(self, me, command):
        if command.may_stage:
            self._count_staged(self.where())
        stored, known, contended, backlogs = [], set(), set(), {}
        too_many_wait = len(self.where(bound="waiting_capacity")) >= command.waiting_capacity
        capacity = 0 if too_many_wait else command.capacity
        in_groups = command.group_capacity, command.halves_groups
        for new in command.tasks:
            if new.id in self.tasks or self.leads_to(new.id) or self._alias_if_unique(new):
                known.add(new.id)
                continue
            superseded = self._superseded_by(new)
            is_group_full = self.group_capacity(new.group, *in_groups)
            if (is_group_full and new.group not in [each.new.group for each in superseded]) or not (
                superseded or self._has_room(capacity)
            ):
                continue
            if new.id in self.uncommitted:
                contended.add(new.id)
                continue
            if new.debounce and len(seen := self._unstarted(new)) >= SUPERSEDED_BY_A_SUBMIT:
                backlogs[new.id] = seen[SUPERSEDED_BY_A_SUBMIT - 1].seq
            task = self.tasks[new.id] = self._create(new, self._seqs.get(new.id))
            stored.append(task)
            self.enter_lane(task)
            self._pass_keys([task])
            if new.debounce:
                self._debounce(task, superseded)
                self._supersede(task, superseded)

        waits = {new.draft.kind: self.once_ready(new.draft.kind) for new in command.tasks}
        answered = known | {task.new.id for task in stored}
        refused = [new.group for new in command.tasks if new.id not in answered]
        full = {group: self.group_capacity(group, *in_groups) for group in refused}
        return Admitted(
            {task.new.id: self._blockers_at_first(task) for task in stored},
            {kind: wait for kind, wait in waits.items() if wait != "node"},
            known,
            contended,
            too_many_wait,
            {id: self.leads_to(id).new.id for id in known if self.leads_to(id)},
            {group: capacity for group, capacity in full.items() if capacity},
            {
                task.new.id: self._own_wait(task)
                for task in stored
                if (task.new.key or task.new.group) and not task.ended_at
            },
            backlogs,
        )

    def _blockers_at_first(self, task):
        """One that a later task of the same command has superseded was waiting for its time."""
        blockers = Blocker.TIME * task.is_delayed | Blocker.KEY * task.lacks_key
        return Blocker.TIME if task.ended_at else blockers

    def _own_wait(self, task):
        reason = self.once_ready(task.kind, task.bound_by)
        return None if reason == "node" else reason, self.ahead_of(task), task.run_at

    def cancel(self, me, command):
        ids = [
            each if isinstance(each, str) else each[0]
            for each in command.ids
            if isinstance(each, str) or self.claimed(*each[1:])
        ]
        tasks = [task for task in self._named(ids) if not (task.ended_at or task.is_undo)]
        self._count_staged(tasks)
        for task in tasks:
            self._cancel(task)
        self._review([task for task in tasks if task.node is None])

    def advance(self, me, command):
        self._count_staged(self.where())
        trusted = self._trusted_time(command.expected)
        has_jumped = command.expected and command.expected.has_jumped
        for task in self.expiring() if has_jumped else ():
            is_early = trusted < task.expires_at <= self.now
            if is_early and (task.timed_at or 0) <= command.expected.latest:
                task.expires_at, task.timed_at = task.expires_at + self.now - trusted, self.now
        expired = self._expire(self.now if has_jumped else trusted)
        for task in self.tasks.values():
            task.is_delayed &= task.run_at > self.now
        self.starts = [start for start in self.starts if start[1] > self.now]
        reached = self._spread_cancels(command.limit)
        self._review(reviewed := self._next_reviews(command.limit))
        return Advanced(reached + len(reviewed), {id: self.tasks[id].kind for id in expired})

    def claim(self, me, command):
        slots, process_slots = command.slots + command.ahead, command.process_slots
        given = next(self._claims, None)
        tasks, was_cut_short, is_by_turns = self.choose(me, slots, process_slots)
        is_left_out = any(map(self.awaits_cancel, tasks))
        tasks = [task for task in tasks if not self.awaits_cancel(task)]
        was_cut_short |= is_left_out
        chosen, free = tasks, command.slots
        tasks = tasks[:free] + list(takewhile(partial(self._may_go_ahead, me), tasks[free:]))
        if is_by_turns:
            node, tasks = (
                self.nodes[me],
                tasks[: max(len(given.tasks), not is_left_out) if given else None],
            )
            others = [each for each in self.where(can_start=True) if each not in tasks]
            is_stopped = len(tasks) >= free and not all(
                self._may_go_ahead(me, each) for each in chosen[len(tasks) :][:1]
            )
            has_more = not is_stopped and any(
                not each.is_suspect and self.has_slot(node, each, tasks, slots, process_slots)
                for each in others
                if each in chosen or not self._reserves(node, each.bound_by, slots, process_slots)
            )
            was_cut_short = bool(given and given.was_cut_short) or has_more
            self._end_turns(node, tasks, slots, process_slots)
        elif tasks and tasks[0].bound_by:  # It is a suspect.
            self._end_turns(self.nodes[me], tasks, 0, 0)
        for place, task in enumerate(tasks):
            task.is_ahead = place >= free
        return Claimed([self._start(me, task) for task in tasks], was_cut_short)

    def leave(self, me, command):
        if me in self.nodes:
            self._remove_node(me)
        self._agree_on_kinds()

    def prune(self, me, command):
        def bytes_of(task):
            unsuccessful_runs = min(
                task.attempt - (task.result is not None), constants.KEPT_ATTEMPTS
            )
            return task.size + task.journal_size + constants.ATTEMPT_BYTES * unsuccessful_runs

        now, self.now = self.now, self._trusted_time(command.expected)
        expired = (self.expired() + self.orphans())[: command.limit]
        pruned = within_budget(sorted(expired, key=lambda t: (t.ended_at, t.seq)), bytes_of)
        for task in pruned:
            del self.tasks[task.new.id]
        stale = self._stale_aliases()[: command.limit]
        for id in stale:
            del self.aliases[id]
        self.now = now
        return len(pruned) + len(stale)

    def poll(self, me, command):
        return Polled(
            [(task.seq, task.claim) for task in self.where(node=me, state=TaskState.CANCELLING)],
            [(task.seq, task.claim) for task in self.where(node=me) if command.lists_claims],
            self.due_at(me),
        )

    # What happens outside a node's commits

    def stage(self, new, capacity, group_capacity, seq):
        """A submit in a caller's transaction. Returns whether the task is new."""
        has_room = self._has_room(capacity) and not self.group_capacity(new.group, group_capacity)
        if is_new := new.id not in self.tasks and not self.leads_to(new.id) and has_room:
            self.uncommitted[new.id] = self._create(new, seq, is_staged=True)
        return is_new

    def end_transaction(self, *, commits):
        if commits:
            self.tasks |= self.uncommitted
        self.uncommitted = {}

    # What the rules share

    def choose(self, me, slots, process_slots):
        """The tasks that a claim would take, whether it is cut short, and if groups take turns."""
        node = self.nodes.get(me)
        crashes = [task.crashes for task in self.where(node=me, is_suspect=True)]
        if node is None or self._has_lapsed(node) or self._runs_one_alone(crashes):
            return [], False, False
        if any(task.expires_at <= self.now for task in self.expiring()):
            return [], True, False

        chosen = []
        for task in self.where(can_start=True, is_suspect=True):
            has_slot = self.has_slot(node, task, chosen, slots, process_slots)
            if has_slot and self._are_light_enough([*crashes, task.crashes]):
                return [task], True, False
        if (in_turns := self.in_turns(node, slots, process_slots)) is not None:
            return within_budget(in_turns), False, True
        for task in sorted(self.where(can_start=True, is_suspect=False), key=self._turn):
            if self.has_slot(node, task, chosen, slots, process_slots):
                chosen.append(task)
        is_over_budget = sum(task.size for task in chosen) > constants.BYTE_BUDGET
        return within_budget(chosen), is_over_budget, False

    def expired(self):
        ended = [task for task in self.where(parent=None) if task.ended_at]
        return sorted(
            (
                task
                for task in ended
                if task.kind in self.kinds
                and task.ended_at <= self.now - self.kinds[task.kind][0]
                and not self.failed_undos(task)
            ),
            key=lambda task: (task.kind, task.ended_at),
        )

    def _stale_aliases(self):
        longest = max((retention for retention, _ in self.kinds.values()), default=self.now)
        oldest = sorted(self.aliases, key=lambda id: self.aliases[id][1])
        return [id for id in oldest if self.aliases[id][1] <= self.now - longest]

    def _reserves(self, node, group, *slots):
        ready = self.where(can_start=True, bound_by=group)
        return any(self.reserved(node, task, *slots) for task in ready)

    def _may_go_ahead(self, me, task):
        options = self.in_force(self.nodes[me].options(task.kind))
        is_bounded = options.max_running or options.max_starts or self.has_limit(task.bound_by)
        is_plain = options.rerun and not options.process and not task.expires_at
        return is_plain and not is_bounded and not task.attempt

    def _was_out(self):
        """When every node has been silent, the store was out, and silence proves nothing."""
        nodes = self.nodes.values()
        return all(node.seen_at + node.renew.timeout // 3 < self.now for node in nodes)

    def _has_lapsed(self, node):
        return node.expires_at <= self.now

    def _is_dead(self, node):
        patience = max(node.renew.hang_timeout - node.renew.timeout, 0) * self.sees_presence
        return node.expires_at + patience < self.now or node.is_known_dead

    def _agree_on_kinds(self):
        for kind in {kind for node in self.nodes.values() for kind in node.renew.declared}:
            renews = [node.renew for node in self.nodes.values() if kind in node.renew.declared]
            values = [(each.retention, each.has_done_hook) for each in renews]
            if kind in self.kinds and not any(node.options(kind) for node in self.nodes.values()):
                values.append(self.kinds[kind])
            self.kinds[kind] = tuple(map(max, zip(*values, strict=True)))

    def _hold(self, new):
        found = self.where(seq=new.seq, claim=new.claim, is_delayed=True, ended_at=None)
        if not found or found[0].verdict:
            return False
        task = found[0]
        is_new = task.hold is None or task.hold.claim < task.claim - 1
        task.hold, task.held_at = new, self.now if is_new else task.held_at
        so_far, task.timed_at = self.now - task.held_at, self.now
        task.run_at = self.now + max(constants.SHORTEST_HOLD, min(so_far, constants.LONGEST_HOLD))
        return is_new

    def _try_holds(self, node):
        held = self.where(was_just_held=True, ended_at=None)
        for task in (new := [task for task in held if task.held_at > node.tried_holds_to]):
            if task.is_delayed and node.options(task.kind):
                task.run_at = self.now
        node.tried_holds_to = max((task.held_at for task in new), default=node.tried_holds_to)

    def _wake_outdated(self, node):
        for task in self.where(ended_at=None, verdict=None):
            kinds = [each.options(task.kind) for each in self.nodes.values()]
            versions = {each.version for each in kinds if each}
            is_parked = task.parking and (task.is_asleep or task.is_delayed)
            is_agreed = node.options(task.kind) and len(versions) == 1
            is_outdated = is_agreed and task.parked_by not in (None, *versions)
            if is_parked and task.parking.reason == "signal" and is_outdated:
                task.is_asleep, task.is_delayed = False, True
                task.run_at, task.parked_by = self.now, None

    def _trusted_time(self, expected):
        return expected.now if expected and self.now > expected.latest else self.now

    def _turn(self, task):
        return -task.new.priority, task.parent is None, task.seq

    def _crashes_to_fail(self, tasks):
        return constants.CRASHES_TO_FAIL_ALONE if len(tasks) == 1 else constants.CRASHES_TO_FAIL

    def _runs_one_alone(self, crashes):
        return any(each >= constants.CRASHES_TO_RUN_ALONE for each in crashes)

    def _are_light_enough(self, crashes):
        weights = [2 ** min(each, constants.CRASHES_TO_RUN_ALONE) for each in crashes]
        return sum(weights) <= constants.SUSPECT_WEIGHT

    def _has_room(self, capacity):
        return len(self.where(bound="capacity")) < capacity

    def _named(self, ids):
        return [task for task in self.where() if task.new.id in ids]

    def _create(self, new, seq, is_staged=False):
        seq = seq or self.last_seq + 1
        if seq <= self.last_seq:
            raise Disagreement(f"{new.id} has the sequence number {seq}, which is not new")
        self.last_seq = seq
        run_at = max(self.now + new.delay, new.run_at or 0)
        task = ModelTask(seq, new, self.now, run_at, run_at > self.now, is_staged)
        task.expires_at = new.expires and run_at + new.expires
        if new.debounce or (new.run_at is None and (new.delay or new.expires)):
            task.timed_at = self.now
        return task

    def _count_staged(self, tasks):
        staged = [task for task in tasks if task.is_staged]
        for task in staged:
            task.is_staged = False
            self.enter_lane(task)
        self._pass_keys(staged)

    def _pass_keys(self, tasks):
        for key in {task.new.key for task in tasks} - {None}:
            line = [task for task in self.where(ended_at=None) if task.new.key == key]
            if line and not any(task.has_key for task in line):
                line[0].has_key = True

    def _start(self, me, task):
        task.state, task.node, task.error = TaskState.RUNNING, me, None
        task.claim += 1
        task.ran_on = self.nodes[me].renew.name
        if not task.parking:
            task.attempt, task.started_at = task.attempt + 1, self.now
        if period := self.in_force(self.nodes[me].options(task.kind)).period:
            self.starts.append((task.kind, self.now + period, self.now))
        if period := self.limits_of(True, task.bound_by).period:
            self.starts.append((f" {task.bound_by}", self.now + period, self.now))
        new = task.new
        work = (new.id, task.kind, new.draft.input, int(new.draft.is_named), new.meta)
        in_tree = int(task.parent is not None), int(task.has_journal), new.group
        rank = -2 * new.priority - (task.parent is not None)
        return ClaimedTask(task.seq, task.claim, *work, task.attempt, task.failures, *in_tree, rank)

    def _remove_node(self, id, most=constants.NO_BOUND):
        node, tasks = self.nodes[id], self.where(node=id)
        last = self._crashes_to_fail(tasks)
        if len(tasks) > most + 1:
            tasks = tasks[:most]
        else:
            del self.nodes[id]
            for each in self.announcements:
                each[3] = None if each[3] == id else each[3]
        unsuccessful_runs = []
        for task in tasks:
            runs_again = node.options(task.kind).rerun and task.crashes + 1 < last
            state = TaskState.QUEUED if runs_again else TaskState.FAILED
            crash = ("crashed", "unknown", constants.CRASH_ERROR)
            if task.is_ahead:
                state, crash = TaskState.QUEUED, (None, "unknown")
            unsuccessful_runs.append(UnsuccessfulRun(task.seq, task.claim, state, *crash))
        self._end_runs(unsuccessful_runs)
