"""The rules for a retry by hand."""

import json

from msgspec.structs import replace

from sluicegate.models.records import HIDDEN_TYPES, RESULT
from sluicegate.models.tasks import ManualRetry, TaskState
from sluicegate.models.time import to_datetime

from .sharing import Sharing
from .trees import cancelled


class Repairs(Sharing):
    def repair(self, me, command):
        return [self._repair(new) for new in command.repairs]

    def is_retryable(self, task):
        return (
            task.state in (TaskState.FAILED, TaskState.CANCELLED)
            and (task.parent is None or (task.is_undo and self.exists(task.ancestors[-1])))
            and not self.failed_undos(task)
        )

    def note_retry(self, task, from_step=None, has_new_input=False):
        earlier = task.retries.get(task.attempt + 1, ManualRetry(None))
        task.retried_at = self.now
        task.retries[task.attempt + 1] = ManualRetry(
            to_datetime(self.now),
            from_step or earlier.from_step,
            has_new_input or earlier.has_new_input,
        )

    def _repair(self, new):
        if (task := self.tasks.get(new.id)) is None:
            return "refused"
        is_running = task.node and task.state == TaskState.RUNNING
        if is_running and task.hold and task.hold.claim == task.claim - 1:
            return "being_tried"
        is_held = task.was_just_held and not (task.node or task.verdict or task.ended_at)
        if not (is_held or self.is_retryable(task)) or self.failed_undos(task):
            return "refused"
        if new.draft and (new.draft.kind != task.kind or task.record_key):
            return "refused"
        if new.from_step:
            records = task.records.items()
            named = [each for (name, _), each in records if name == new.from_step]
            places = [each.place for each in named if each.type not in HIDDEN_TYPES]
            if not places:
                return "no_such_step"
            if task.has_undone:
                return "undone"
            if any(each.unfinished for _, each in records if each.place >= max(places)):
                return "has_children"
            self._forget_from(task, max(places), is_held)
        if is_held:
            self._release(task)
        else:
            self._requeue_ended(task)
            self._pass_keys([task])
        if new.draft:
            task.set_input(new.draft)
            task.new_input_at = task.changes
        self.note_retry(task, new.from_step, new.draft is not None)
        return "queued"

    def _forget_from(self, task, cut, is_held):
        self._return_unseen_signals(task, cut, is_held)
        for key, record in list(task.records.items()):
            if record.type == "undo":
                record.is_void |= record.place >= cut
            elif record.place >= cut or key == RESULT:
                del task.records[key]
                if record.total is not None:
                    self._count_descendants(task, -record.total)
                    self.cancels.pop((task, key[0]), None)
            elif record.is_given_up and record.change > cut:
                record.is_void = True
        if all(record.total is None for record in task.records.values()):
            self._count_descendants(task, -task.descendants)

        log = [each for each in task.records.values() if each.type == "turn" and not each.is_void]
        fired = {json.loads(each.value)[0] for each in log if each.value}
        for (name, number), record in list(task.records.items()):
            if record.type == "timeout" and f"{name} {number}" not in fired:
                del task.records[name, number]

    def _release(self, task):
        if task.parking:
            error = json.dumps({"type": "Held", "message": task.hold.detail})
            self._end_attempt(task, replace(cancelled(task, task.cleanup), error=error))
        task.state, task.run_at, task.is_delayed = TaskState.QUEUED, self.now, False
        task.failures = task.crashes = 0
        task.error = task.expires_at = task.first_sent = task.hold = None
