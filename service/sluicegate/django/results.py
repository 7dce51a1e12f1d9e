"""Tells Django about a stored task, as a `TaskResult`."""

import builtins
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TASK_MAX_PRIORITY, TASK_MIN_PRIORITY, TaskError
from django.utils import timezone
from django.utils.json import normalize_json

import sluicegate
from sluicegate import Attempt, TaskState
from sluicegate.django.declarations import AnyTask, Task

if TYPE_CHECKING:
    Result = TaskResult[Any, Any]
else:
    Result = TaskResult

RUN_AFTER = "django.run_after"  # A key of `meta`, because a retry moves the task's `run_at`.

_STATUSES = {
    TaskState.QUEUED: TaskResultStatus.READY,
    TaskState.RUNNING: TaskResultStatus.RUNNING,
    TaskState.CANCELLING: TaskResultStatus.RUNNING,
    TaskState.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    TaskState.FAILED: TaskResultStatus.FAILED,
    TaskState.CANCELLED: TaskResultStatus.FAILED,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredResult(Result):  # type: ignore[misc]  # Only in the stubs is it not frozen.
    """Django's class keeps the value in a private field, so this one has its own."""

    value: Any = None

    @property
    def return_value(self) -> Any:
        if self.status == TaskResultStatus.SUCCESSFUL:
            return self.value
        return super(StoredResult, self).return_value

    def refresh(self) -> None:
        self._copy(self.task.get_backend().get_result(self.id))

    async def arefresh(self) -> None:
        self._copy(await self.task.get_backend().aget_result(self.id))

    def _copy(self, newer: Result) -> None:
        for each in fields(newer):
            if each.name not in ("task", "id", "args", "kwargs"):
                object.__setattr__(self, each.name, getattr(newer, each.name))


def as_json(value: Any) -> Any:
    """The round trip that Django promises, in which a member of `TextChoices` becomes its text."""
    return json.loads(json.dumps(normalize_json(value)))


def has_history(stored: sluicegate.Task) -> bool:
    """Whether its attempts say more than the task does, and so are worth a second read."""
    return stored.attempt > 0


def of(
    task: AnyTask,
    stored: sluicegate.Task,
    attempts: Sequence[Attempt] = (),
    worker: str | None = None,
) -> Result:
    """A stored task's result. Any attempts that are newer than the snapshot are left out.

    `worker` names the node of the latest attempt.
    """
    status = _STATUSES[stored.state]
    last_ended = stored.attempt - (status == TaskResultStatus.RUNNING and not stored.waiting)
    past = [each for each in attempts if each.number <= last_ended]
    errors = [_error(each.error, each.traceback, each.outcome) for each in past if each.error]
    if stored.state is TaskState.CANCELLED:
        cause = stored.error.message if stored.error else "the task was cancelled"
        errors.append(_named("sluicegate.TaskCancelled", f"TaskCancelled: {cause}\n"))
    elif stored.error and stored.done and not (past and past[-1].error == stored.error):
        errors.append(_error(stored.error))
    input = stored.input if isinstance(stored.input, dict) else {}
    workers = {stored.attempt: worker} | {each.number: each.node for each in attempts if each.node}
    return StoredResult(
        task=_as_enqueued(task, stored),
        id=stored.id,
        status=status,
        enqueued_at=local(stored.accepted_at),
        started_at=local(past[0].started_at if past else stored.started_at),
        finished_at=local(stored.ended_at),
        last_attempted_at=local(stored.started_at or (past[-1].started_at if past else None)),
        args=input.get("args", []),
        kwargs=input.get("kwargs", {}),
        backend=task.backend,
        errors=errors,
        worker_ids=[workers.get(number + 1) or "" for number in range(stored.attempt)],
        value=stored.result,
    )


def local(moment: datetime | None) -> datetime | None:
    if moment is None or settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def _as_enqueued(task: AnyTask, stored: sluicegate.Task) -> AnyTask:
    # A task that came over HTTP may have a priority or a `meta` that Django would refuse.
    changes: dict[str, Any] = {
        "priority": min(max(stored.priority, TASK_MIN_PRIORITY), TASK_MAX_PRIORITY)
    }
    if stored.parent is None:  # A child inherits its parent's `meta`.
        with suppress(KeyError, ValueError, OverflowError):
            moment = datetime.fromisoformat(stored.meta[RUN_AFTER])
            changes["run_after"] = local(moment.astimezone())
    if isinstance(task, Task):
        changes |= {"key": stored.key, "group": stored.group, "note": stored.note}
    return replace(task, **changes)


def _error(
    error: sluicegate.TaskError, traceback: str | None = None, outcome: str | None = None
) -> TaskError:
    summary = f"{error.type}: {error.message}\n"
    if outcome == "timeout":
        return _named("builtins.TimeoutError", (traceback or "") + summary)
    return _named(_class_path(error), traceback or summary)


def _named(path: str, traceback: str) -> TaskError:
    return TaskError(exception_class_path=path, traceback=traceback)


def _class_path(error: sluicegate.TaskError) -> str:
    """The path that Django imports. A crash has no class, and format 2 stored only its name."""
    if error.qualified_name:
        return error.qualified_name
    return f"builtins.{error.type}" if hasattr(builtins, error.type) else "sluicegate.TaskFailed"
