"""The rules for groups, stored limits, `debounce`, `unique` and `expires`."""

import json
from collections import Counter, defaultdict

from msgspec import UNSET, structs

from sluicegate.models.tasks import TaskState
from sluicegate.store import constants
from sluicegate.store.commands import StoredLimits

from .trees import Trees


class Sharing(Trees):
    def steer(self, me, command):
        return [self._change_limits(change) for change in command.changes]

    def _change_limits(self, change):
        subject = change.is_group, change.name
        given = {name: each for name, each in structs.asdict(change).items() if each is not UNSET}
        new = self.limits[subject] = structs.replace(self.limits_of(*subject), **given)
        if new == StoredLimits(*subject):
            del self.limits[subject]
        if "period" in given:
            name = " " * change.is_group + change.name
            in_code = [node.options(name) for node in self.nodes.values()]
            period = new.period or max((each.period or 0 for each in in_code if each), default=0)
            self.starts = [
                (whose, min(frees_at, self.now + period) if whose == name else frees_at, at)
                for whose, frees_at, at in self.starts
            ]
        return new

    # Turns

    def in_turns(self, node, slots, process_slots):
        """The most that a claim may take while groups have tasks to give, in order, or None."""
        lanes, rooms = {}, {}
        for task in sorted(self.where(can_start=True, is_suspect=False), key=self._turn):
            if options := node.options(task.kind):
                rooms[task.kind] = self.room(options, slots, process_slots)
                if rooms[task.kind] > 0 and self.group_room(task.bound_by) > 0:
                    lanes.setdefault((task.bound_by, task.kind), []).append(task)
        if not any(group for group, _ in lanes):
            return None

        named, candidates, left = Counter(), [], {}
        for tasks in sorted(lanes.values(), key=lambda tasks: self._place(tasks[0])):
            group, kind = tasks[0].bound_by, tasks[0].kind
            room = self.group_room(group) - self.reserved(node, tasks[0], slots, process_slots)
            named[kind] += bool(group) and room > 0
            if room > 0 and (not group or named[kind] <= rooms[kind]):
                candidates += tasks[: min(rooms[kind], left.setdefault(group, room))]

        rounds, given = {}, Counter()
        for task in sorted(candidates, key=lambda task: (self._place(task), self._turn(task))):
            given[task.bound_by, task.new.priority] += 1
            rounds[task] = -task.new.priority, given[task.bound_by, task.new.priority]
        chosen = []
        for task in sorted(rounds, key=lambda task: (rounds[task], self._place(task))):
            left[task.bound_by] -= 1
            if left[task.bound_by] < 0 or not self.has_slot(
                node, task, chosen, slots, process_slots
            ):
                break
            chosen.append(task)
        return chosen

    def reserved(self, node, task, slots, process_slots):
        """How many slots the task's group keeps for kinds that come first, on other nodes."""
        if not self.has_limit(task.bound_by):
            return 0
        ready = self.where(can_start=True, is_suspect=False, bound_by=task.bound_by)
        heads = {each.kind: each for each in sorted(ready, key=self._turn, reverse=True)}

        def can_take(node, kind, *slots):
            return node.options(kind) and self.room(node.options(kind), *slots) > 0

        def comes_first(head, id, other):
            if head.new.priority != task.new.priority:
                return head.new.priority > task.new.priority
            has_free_worker = other.renew.concurrency > len(self.where(node=id))
            return has_free_worker and self._place(head) < self._place(task)

        return sum(
            any(
                other is not node
                and other.expires_at > self.now
                and can_take(other, kind, 1, 1)
                and comes_first(head, id, other)
                for id, other in self.nodes.items()
            )
            for kind, head in heads.items()
            if not can_take(node, kind, slots, process_slots)
        )

    def _place(self, task):
        turns = self.turns.get((task.bound_by, task.kind), {None: 0})
        return -task.new.priority, turns.get(task.new.priority, turns[None])

    def _return_turns(self, runs):
        self.last_turn += len(runs)
        for place, run in reversed([*enumerate(runs)]):
            task = self.claimed(run.seq, run.claim)
            is_unused = task and task.is_ahead and not run.outcome and not run.delay
            if is_unused and task.bound_by and task.state == TaskState.RUNNING:
                self.turns[task.bound_by, task.kind][task.new.priority] = place - self.last_turn

    def room(self, options, slots, process_slots):
        options = self.in_force(options)
        running = sum(task.node is not None for task in self.where(kind=options.kind))
        started = sum(kind == options.kind for kind, *_ in self.starts)
        return min(
            0 if self.limits_of(False, options.kind).is_paused else slots,
            process_slots if options.process else slots,
            (options.max_running or constants.NO_BOUND) - running,
            (options.max_starts or constants.NO_BOUND) - started,
        )

    def has_slot(self, node, task, chosen, slots, process_slots):
        options = node.options(task.kind)
        processes = sum(node.options(each.kind).process for each in chosen)
        return (
            options is not None
            and len(chosen) < slots
            and not (options.process and processes >= process_slots)
            and not self.limits_of(False, task.kind).is_paused
            and self.wait_of(options, sum(each.kind == task.kind for each in chosen)) == "worker"
            and self.group_room(task.bound_by)
            > sum(each.bound_by == task.bound_by for each in chosen)
        )

    def _end_turns(self, node, tasks, slots, process_slots):
        """Call it before the tasks start. A lane that had no chance keeps its turn."""
        ready = {
            (each.bound_by, each.kind) for each in self.where(can_start=True, is_suspect=False)
        }

        def had_room(kind):
            options = node.options(kind)
            if options is None or not slots:
                return False
            room = self.room(options, slots, process_slots)
            processes = sum(node.options(each.kind).process for each in tasks)
            return room == slots or (
                room > sum(each.kind == kind for each in tasks)
                and not (options.process and processes >= process_slots)
            )

        served = {(task.bound_by, task.kind) for task in tasks}
        spent = defaultdict(dict)
        for task in tasks:
            self.last_turn += 1
            spent[task.bound_by][task.new.priority] = self.last_turn
        for lane, turns in self.turns.items():
            if lane[0] in spent and (lane in served or lane not in ready or had_room(lane[1])):
                kept = turns if len(turns) <= constants.KEPT_TURNS else {None: turns[None]}
                self.turns[lane] = kept | spent[lane[0]]

    # Admission

    def group_capacity(self, group, usual, halves=False):
        """Its capacity, if that is used up."""
        capacity = group and (self.limits_of(True, group).capacity or usual)
        if capacity and halves:
            capacity -= capacity // 2
        is_full = capacity and len(self.where(bound="capacity", bound_by=group)) >= capacity
        return capacity if is_full else None

    def leads_to(self, id):
        task, _ = self.aliases.get(id, (None, None))
        return task if task and self.exists(task) else None

    def _alike(self, new):
        unfinished = self.where(ended_at=None, kind=new.draft.kind)
        return [task for task in unfinished if task.new.key == new.key]

    def _alias_if_unique(self, new):
        others = [task for task in self._alike(new) if task.state != TaskState.CANCELLING]
        if new.unique and others:
            self.aliases[new.id] = others[0], self.now
        return bool(new.unique and others)

    def _unstarted(self, new):
        alike = self._alike(new) if new.key else []
        return [task for task in alike if task.state == TaskState.QUEUED and not task.attempt]

    def _superseded_by(self, new):
        unstarted = self._unstarted(new)[: constants.SUPERSEDED_BY_A_SUBMIT] if new.debounce else []
        if unstarted and (oldest := unstarted[0]).first_sent:
            latest = oldest.first_sent + constants.LONGEST_DEBOUNCE * new.debounce
            if max(latest, oldest.run_at) <= self.now:
                return unstarted[1:]
        return unstarted

    def _debounce(self, task, superseded):
        wait = task.new.debounce
        since = min([self.now, *(each.first_sent or self.now for each in superseded)])
        latest = since + constants.LONGEST_DEBOUNCE * wait
        task.first_sent, task.run_at = since, max(self.now, min(self.now + wait, latest))
        task.is_delayed = task.run_at > self.now
        task.expires_at = task.new.expires and task.run_at + task.new.expires

    def _supersede(self, task, superseded):
        error = {"type": "Superseded", "message": constants.SUPERSEDED_BY + task.new.id}
        self._end_unstarted(superseded, TaskState.CANCELLED, json.dumps(error))

    def supersede(self, me, command):
        answers = []
        for id, after in command.backlogs:
            task = self.tasks.get(id)
            unstarted = self._unstarted(task.new) if task else []
            earlier = [each for each in unstarted if after < each.seq < task.seq][: command.limit]
            if earlier:
                self._supersede(task, earlier)
            answers.append(earlier[-1].seq if len(earlier) == command.limit else None)
        return answers

    def _expire(self, now):
        expired = [task for task in self.expiring() if task.expires_at <= now]
        self._end_unstarted(expired, TaskState.FAILED, constants.EXPIRED_ERROR)
        return {task.new.id for task in expired}

    def _end_unstarted(self, tasks, state, error):
        self._count_staged(tasks)
        for task in tasks:
            task.state, task.error, task.is_delayed = state, error, False
        self._end(tasks)
