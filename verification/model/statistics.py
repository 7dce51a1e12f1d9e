"""The rollups, the totals, the lost nodes and the groups of failures, which only operators read."""

import json
from collections import Counter, defaultdict

from sluicegate.models.tasks import TaskState
from sluicegate.store import constants
from sluicegate.store.constants import MINUTE
from sluicegate.store.histograms import bucket_of
from sluicegate.store.statistics import LostNode, Period, Rollups, StoredFailures, Total

from .rules import Rules


class Statistics(Rules):
    def __init__(self, now):
        super().__init__(now)
        self.lost_nodes = {}
        self._rolled_up_to = 0
        self._balances = Counter()
        self._tallies = {}  # By node: its last number, and when it sent that.
        self._additions = []
        self._facts = defaultdict(list)  # By name: each is a kind, a minute and a number.

    def renew(self, me, command):
        before = {id: (node, len(self.where(node=id))) for id, node in self.nodes.items()}
        renewed = super().renew(me, command)
        self.lost_nodes.pop(me, None)
        for id, (node, tasks) in before.items():
            if not self._is_dead(node):
                continue
            times = (node.started_at, node.seen_at, self.now)
            self.lost_nodes.setdefault(id, LostNode(id, node.renew.name, *times, tasks))
        newest = sorted(self.lost_nodes.values(), key=lambda node: (-node.lost_at, node.id))
        self.lost_nodes = {
            node.id: node
            for node in newest[: constants.LOST_NODES]
            if node.lost_at > self.now - constants.LOST_NODES_KEPT
        }
        return renewed

    def rollup(self, me, command):
        new = [task for task in self.where() if (task.ended_at or 0) > self._rolled_up_to]
        until = self.now - 1
        for is_child in (False, True):
            times = sorted(task.ended_at for task in new if bool(task.parent) == is_child)
            until = min([until, *times[command.limit :]])
        for task in new:
            if task.ended_at <= until:
                self._count_ending(task)
        self._rolled_up_to = until

        minute, unfinished = self.now // MINUTE, self.where(ended_at=None)
        queued = Counter(task.kind for task in unfinished if task.state == TaskState.QUEUED)
        self._facts["backlog"] += [(kind, minute, tasks) for kind, tasks in queued.items()]
        self._facts["whole backlog"].append((None, minute, queued.total()))
        if until == self.now - 1 and not self.where(ended_at=self.now):
            balances = Counter(task.kind for task in unfinished)
            growth = balances - self._balances
            self._facts["accepted"] += [(kind, minute, tasks) for kind, tasks in growth.items()]
            self._balances = balances
        return until < self.now - 1

    def rollups(self, kind, minutes, periods):
        """It has every period, where a store may leave out the empty ones."""
        last = self.now // MINUTE // minutes
        numbers = range(last - periods + 1, last + 1)
        return Rollups(self.now, [self._period(kind, minutes, number) for number in numbers])

    def tally(self, me, command):
        if me not in self._tallies or self._tallies[me][0] < command.number:
            self._tallies[me] = command.number, self.now
            self._additions += command.additions
        oldest = self.now - constants.TALLIES_KEPT
        self._tallies = {node: last for node, last in self._tallies.items() if last[1] >= oldest}

    def totals(self):
        events, micros = Counter(), Counter()
        for each in self._additions:
            series = each.metric, each.kind, each.label, each.bucket
            events[series] += each.events
            micros[series] += each.micros
        return [Total(*series, events[series], micros[series]) for series in sorted(events)]

    def failures(self, kind, since, most):
        groups = defaultdict(list)
        failed = self.where(state=TaskState.FAILED)
        for task in sorted(failed, key=lambda task: (task.ended_at, bool(task.parent))):
            if kind in (None, task.kind) and task.ended_at >= since:
                groups[task.kind, json.loads(task.error)["type"]].append(task)
        largest = sorted(groups.values(), key=lambda of: (-len(of), -of[-1].ended_at, -of[-1].seq))
        return self.now, len(groups), [self._failures(tasks) for tasks in largest[:most]]

    def _failures(self, tasks):
        last, roots = tasks[-1], sum(task.parent is None for task in tasks)
        tracebacks = {
            number: unsuccessful.traceback for number, *_, unsuccessful in last.unsuccessful_runs
        }
        sample = last.new.id, last.error, tracebacks.get(last.attempt)
        times = tasks[0].ended_at, last.ended_at
        return StoredFailures(last.kind, len(tasks), roots, *times, *sample)

    def _count_ending(self, task):
        self._balances[task.kind] -= 1
        facts = {task.state.lower(): 1}
        if task.attempt and task.state != TaskState.CANCELLED:
            facts["wait"] = max(task.started_at - task.run_at, 0)
            facts["run"] = max(task.ended_at - task.started_at, 0)
        for name, number in facts.items():
            self._facts[name].append((task.kind, task.ended_at // MINUTE, number))

    def _period(self, kind, minutes, number):
        def facts(name, of=kind):
            found = self._facts[name]
            return [n for its, at, n in found if of in (None, its) and at // minutes == number]

        whole = facts("whole backlog", None)
        backlog = max(facts("backlog") if kind else whole, default=0) if whole else None
        counts = (sum(facts(name)) for name in ("accepted", "succeeded", "failed", "cancelled"))
        waits, runs = facts("wait"), facts("run")
        times = sum(waits), max(waits, default=0), sum(runs), max(runs, default=0)
        buckets = (dict(Counter(map(bucket_of, each))) for each in (waits, runs))
        return Period(number * minutes * MINUTE, *counts, backlog, len(runs), *times, *buckets)
