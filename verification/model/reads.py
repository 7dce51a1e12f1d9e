"""One method for each read, which says what a store must answer."""

import functools
import json
from collections import Counter
from contextlib import contextmanager

import msgspec

from sluicegate.models.limits import Group
from sluicegate.models.tasks import (
    Attempt,
    LogEntry,
    Progress,
    Task,
    TaskError,
    TaskPage,
    TaskState,
    Waiting,
)
from sluicegate.models.time import to_datetime
from sluicegate.store.statistics import NodeStatus, Summary

from .bulk import BulkRules
from .quotas import Quotas
from .schedules import Schedules
from .state import within_budget
from .tree_reads import TreeReads


class Model(BulkRules, Quotas, Schedules, TreeReads):
    @contextmanager
    def unchanging(self):
        """While no command runs, the answers that cost the most are worked out only once.

        Readers then share each answer, so none may change one.
        """
        names = ("where", "once_ready", "group_room", "snapshot")
        vars(self).update({name: functools.cache(getattr(self, name)) for name in names})
        try:
            yield
        finally:
            for name in names:
                delattr(self, name)

    def snapshot(self, task, payloads="all"):
        new, is_queued = task.new, task.state == TaskState.QUEUED
        progress = task.progress.get(task.attempt)
        progress = Progress(**_value(progress)) if progress else self._map_progress(task)
        return Task(
            id=new.id,
            kind=task.kind,
            state=task.state,
            done=task.ended_at is not None,
            input=_value(new.draft.input.partition("\n")[0]) if payloads == "all" else None,
            note=_value(new.note) if payloads == "all" else None,
            result=_value(task.result) if payloads != "none" else None,
            error=_error(task.error),
            progress=None if is_queued else progress,
            attempt=task.shown_attempt,
            cleanup=task.cleanup if task.ended_at else None,
            waiting=self._waiting(task),
            parent=task.parent.new.id if task.parent else None,
            is_undo=task.is_undo,
            undo=self._undo(task),
            priority=new.priority,
            key=new.key and new.key.lstrip(),
            accepted_at=_time(task.accepted_at),
            run_at=_time(task.run_at),
            started_at=_time(task.started_at) if task.shown_attempt else None,
            ended_at=_time(task.ended_at),
            meta=_value(new.meta) or {},
            group=new.group,
            restarts=task.restarts,
        )

    def attempts(self, task_id):
        if (task := self.tasks.get(task_id)) is None:
            return None
        attempts = [
            Attempt(
                number=number,
                started_at=_time(started_at),
                ended_at=_time(ended_at),
                outcome=unsuccessful.outcome,
                cleanup=unsuccessful.cleanup,
                error=_error(unsuccessful.error),
                traceback=_value(unsuccessful.traceback),
                logs=msgspec.json.decode(unsuccessful.logs or "[]", type=list[LogEntry]),
                retry=task.retries.get(number),
                node=task.ended_on[number],
            )
            for number, started_at, ended_at, unsuccessful in task.unsuccessful_runs
        ]
        last = {"number": task.attempt, "started_at": _time(task.started_at)}
        last |= {"retry": task.retries.get(task.attempt), "node": task.ran_on}
        if task.state == TaskState.SUCCEEDED:
            last |= {"ended_at": _time(task.ended_at), "outcome": "succeeded"}
            return [*attempts, Attempt(**last, cleanup="finished")]
        is_under_way = not task.is_ahead if task.node else task.parking
        return [*attempts, Attempt(**last)] if is_under_way else attempts

    def page(self, filter, before, limit, payloads):
        found = [task for task in reversed(self.matching(filter)) if task.seq < before]
        shown = found[:limit] if payloads == "none" else within_budget(found[:limit])
        cursor = str(shown[-1].seq) if len(shown) < len(found) else None
        return TaskPage([self.snapshot(task, payloads) for task in shown], cursor)

    def groups(self):
        live = self.where(ended_at=None, is_staged=False)
        found = []
        for name in sorted({task.bound_by for task in live} - {None}):
            own = [task for task in live if task.bound_by == name]
            queued = sum(task.state == TaskState.QUEUED for task in own)
            running = sum(task.node is not None for task in own)
            found.append(Group(name, queued, running, len(own) - queued - running))
        return found

    def summary(self):
        counts = Counter((task.kind, task.state) for task in self.where())
        ready = self.where(can_start=True, is_suspect=False) + [
            each for each in self.where(is_staged=True, is_delayed=False) if not each.lacks_key
        ]
        return Summary(
            self.now,
            sorted((kind, state, tasks) for (kind, state), tasks in counts.items()),
            {task.kind: task.run_at for task in sorted(ready, key=lambda task: -task.run_at)},
            [self._status(id, node) for id, node in sorted(self.nodes.items())],
            Counter(task.kind for task in self.where(is_waiting=True)),
            len(self.where(bound="capacity")),
            len(self.where(bound="waiting_capacity")),
            lost_nodes=list(self.lost_nodes.values()),
        )

    def has_work(self, me, slots, process_slots):
        """A store's `peek` may say yes when this says no, but never the other way round."""
        tasks, *_ = self.choose(me, slots, process_slots)
        return bool(tasks or self.where(node=me, state=TaskState.CANCELLING))

    def _waiting(self, task):
        if task.is_held and not task.ended_at:
            return Waiting("code", task.hold.detail)
        if task.is_waiting and task.verdict:
            return Waiting("undo" if task.has_undone else "children")
        if task.is_waiting and not task.can_start:
            return Waiting(task.parking.reason, task.parking.detail)
        if task.node and task.state == TaskState.RUNNING:
            return self._waiting_in_memory(task)
        is_queued = task.is_waiting or task.state == TaskState.QUEUED
        return Waiting(self._reason_to_wait(task), self.ahead_of(task)) if is_queued else None

    def _reason_to_wait(self, task):
        if task.lacks_key and not task.is_staged:
            return "key"
        return "time" if task.is_delayed else self.once_ready(task.kind, task.bound_by)

    def _status(self, id, node):
        renew, running = node.renew, len(self.where(node=id, is_ahead=False))
        kinds = sorted(each.kind for each in renew.kinds)
        times = (node.started_at, node.seen_at, renew.timeout)
        return NodeStatus(id, renew.name, renew.concurrency, running, kinds, *times)


def _value(text):
    return text and json.loads(text)


def _error(text):
    return text and TaskError(**json.loads(text))


def _time(micros):
    return micros and to_datetime(micros)
