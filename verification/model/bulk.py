"""What a filter matches, what a bulk command does, and filters for the workload."""

from sluicegate.models.filters import Filter
from sluicegate.models.tasks import TaskState
from sluicegate.store import constants
from sluicegate.store.commands import Acted, Cancel, Requeue

from .state import within_budget

SECOND = 1_000_000


class BulkRules:
    def matching(self, filter):
        """Oldest first."""
        return [task for task in self.where() if self._matches(task, filter)]

    def bulk(self, me, command):
        action = command.filter.action
        by_seq = {task.seq: task for task in self.matching(command.filter)}
        matched = [by_seq[seq] for seq in command.seqs if seq in by_seq]

        def bytes_of(task):
            unsuccessful_runs = min(
                task.attempt - (task.result is not None), constants.KEPT_ATTEMPTS
            )
            own = (
                task.size + constants.ATTEMPT_BYTES * unsuccessful_runs if action == "delete" else 0
            )
            return own + task.journal_size + constants.DESCENDANT_BYTES * task.descendants

        taken = within_budget(matched, bytes_of)
        ids = [task.new.id for task in taken]
        if action == "retry":
            assert self.requeue(me, Requeue(ids)) == set(ids), "a match could not be retried"
        elif action == "cancel":
            self.cancel(me, Cancel(ids))
        else:
            for id in ids:
                del self.tasks[id]
        return Acted(len(taken), next((task.seq for task in matched[len(taken) :]), None))

    def _matches(self, task, asked):
        shown, date = self.snapshot(task, "none"), task.ended_at or task.accepted_at
        return (
            all(getattr(asked, name) in (None, value) for name, value in values_of(shown).items())
            and shown.id.startswith(asked.id_prefix or "")
            and (asked.since is None or asked.since <= date)
            and (asked.until is None or date < asked.until)
            and not (asked.roots and task.parent)
            # A deleted parent's id is free again, so it no longer finds the old children.
            and (asked.parent is None or self.exists(task.parent))
            and (asked.ids is None or shown.id in asked.ids)
            and (asked.action is None or (date <= asked.began and self._takes(task, shown, asked)))
        )

    def _takes(self, task, shown, asked):
        if task.parent:
            return False
        if asked.action == "retry":
            is_superseded = (task.state, values_of(shown)["error"]) == ("Cancelled", "Superseded")
            has_ended_badly = task.state in (TaskState.FAILED, TaskState.CANCELLED)
            return has_ended_badly and not is_superseded and not self.failed_undos(task)
        if asked.action == "delete":
            has_id = asked.ids is not None
            return shown.done and all(has_id and undo.ended_at for undo in self.failed_undos(task))
        changes = [task.retried_at]
        if asked.state or asked.waiting or asked.error:
            changes += [
                task.started_at,
                *(ended_at for _, _, ended_at, _ in task.unsuccessful_runs),
            ]
        is_unchanged = all((each or 0) <= asked.began for each in changes)
        return task.state in (TaskState.QUEUED, TaskState.RUNNING) and is_unchanged


def values_of(shown):
    """What the filters that compare for equality see in a task."""
    return {
        "state": shown.state,
        "waiting": shown.waiting and shown.waiting.reason,
        "kind": shown.kind,
        "group": shown.group,
        "key": shown.key,
        "parent": shown.parent,
        "error": shown.error and shown.error.type,
    }


def some_filter(workload, model, is_bulk, fields):
    """Most of its values are those of one task, so that it matches something."""
    pick, chance, given = workload.random, workload.chance, {}
    for task in workload.some(model.where(), 1) + workload.some(model.where(), 1) * chance(0.2):
        date = task.ended_at or task.accepted_at
        values = values_of(model.snapshot(task, "none")) | {
            "id_prefix": task.new.id[: pick.randint(4, 6)],
            "since": date - pick.choice([0, 0, SECOND]),
            "until": date + pick.choice([0, 1, SECOND]),
            "roots": True,
            "ids": workload.ids(5),
        }
        values = [each for each in values.items() if each[1] is not None]
        given |= workload.some(values, 1 if is_bulk else 3)
    if is_bulk:
        given["action"] = pick.choice(["retry", "cancel", "delete"])
        given["began"] = model.now - pick.choice([0, 0, 1, 3]) * SECOND
    return Filter(**given | fields)
