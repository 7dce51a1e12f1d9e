"""What the service and the client raise, and what handlers raise or meet."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from sluicegate.models.numbers import check_seconds
from sluicegate.models.tasks import Submission, Task, TaskError, TaskState

T = TypeVar("T")
E = TypeVar("E", bound=Exception)


class SluicegateError(Exception):
    """The base of every error that the service or the client raises."""


class InvalidRequest(SluicegateError, ValueError):
    """The request is not valid, and nothing was stored. `field` says where."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class TooLarge(InvalidRequest):
    """The request is over the size limit."""


class TaskConflict(SluicegateError):
    """The id belongs to a task with another kind or input, or to another request."""


class TaskNotFound(SluicegateError, LookupError):
    """No task has this id: it was never accepted, or it has been pruned."""


class NotRetryable(SluicegateError):
    """Only a failed or cancelled task can be run again."""


class _NoResult(SluicegateError):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task

    def __str__(self) -> str:
        error = self.task.error
        cause = f": {error.type}: {error.message}" if error else ""
        return f"{self.task.id!r} is {self.task.state}{cause}"


class TaskFailed(_NoResult):
    """The task whose result was asked for has failed. `task.error` says why."""


class TaskCancelled(_NoResult):
    """The task whose result was asked for was cancelled. `task` is that task."""


class StepFailed(SluicegateError):
    """A step's function raised. `error` has the type and the message, as they were recorded."""

    def __init__(self, name: str, error: TaskError, traceback: str | None = None) -> None:
        super().__init__(name, error, traceback)
        self.name, self.error, self.traceback = name, error, traceback

    def __str__(self) -> str:
        return f"the step {self.name!r} failed: {self.error.type}: {self.error.message}"


class TaskEnded(SluicegateError):
    """The task has ended, so the signal was not stored, or the request got no reply."""


class Rejected(SluicegateError):
    """The task took the request and gave no reply. The message says why."""


class MailboxFull(SluicegateError):
    """The task has too many unread signals, and this one was not stored."""


class ScheduleNotFound(SluicegateError, LookupError):
    """No schedule has this name."""


class ScheduleRefused(SluicegateError):
    """A live node declares the schedule, or there are too many schedules. Nothing was changed."""


class QueueFull(SluicegateError):
    """The queue is at its capacity, and nothing was stored. So is `group`, if that is not None."""

    group: str | None = None


class Unavailable(SluicegateError):
    """The service is not running, or cannot use its store. Try again with the same id."""


class OutcomeUnknown(Unavailable):
    """The answer to a write was lost, so it may have happened. Try again with the same id."""

    ids: tuple[str, ...] = ()
    """From a client's submit, signal or ask: the ids sent, in order, including any that it made."""


class AccessDenied(SluicegateError):
    """The caller is not known, lacks a permission, or is on another machine or site."""


class StoreError(SluicegateError):
    """The store cannot be opened."""


class Suspended(BaseException):
    """Unwinds a handler that leaves memory to wait. It runs again from the top when it wakes."""


class Restarting(BaseException):
    """Unwinds a handler that has called `ctx.restart`, as a `return` would."""


class DoNotRetry(Exception):
    """Raise this from a handler or a step to fail it at once, whatever retries are left."""


class InvalidCall(DoNotRetry):
    """A durable call was misused, or passed a limit. Another attempt would do the same."""


class Retry(Exception):
    """Raise this from a handler to free its worker, and run again as a new attempt.

    From a `@step` function, it sets the step's next try, and leaves the attempt alone.

    Args:
        after: Seconds, or a `timedelta`, to wait first. The default is the handler's backoff.
        counts: Whether it uses one of `retries`. If it does and none is left, the task fails.
        quota: No step that uses this quota starts, on any node, for `after` or else for a second.

    The attempt that raises it is recorded as `failed`.
    """

    _after: float | None = None
    _counts = True
    _quota: str | None = None

    def __init__(
        self,
        after: float | timedelta | None = None,
        *,
        counts: bool = True,
        quota: str | None = None,
    ) -> None:
        super().__init__(after)
        self._after = None if after is None else check_seconds("after", after)
        self._counts = bool(counts)
        if not isinstance(quota, str | None):
            raise ValueError(f"quota must be a quota's name, not {quota!r:.100}")
        self._quota = quota

    @property
    def after(self) -> float | None:
        """The wait in seconds."""
        return self._after

    @property
    def counts(self) -> bool:
        return self._counts

    @property
    def quota(self) -> str | None:
        return self._quota

    def __str__(self) -> str:
        wait = "" if self._after is None else f" after {self._after:g} s"
        return f"the handler asked to run again{wait}"


def not_found(given: object) -> TaskNotFound:
    # `result` takes a submission, so callers try one elsewhere. Its repr would show the input.
    if isinstance(given, Submission | Task):
        field = "submission.task.id" if isinstance(given, Submission) else "task.id"
        return TaskNotFound(f"a {type(given).__name__} is not an id: pass {field}")
    return TaskNotFound(f"no task has the id {given!r:.220}")


def no_reply(task_id: str, signal_id: str) -> TimeoutError:
    return TimeoutError(
        f"{task_id!r} has the request, and has not replied: ask again with signal_id={signal_id!r}"
    )


def no_result(ended: Task) -> TaskFailed | TaskCancelled:
    return TaskFailed(ended) if ended.state is TaskState.FAILED else TaskCancelled(ended)


def caught(kind: type[E], call: Callable[..., T], *arguments: Any) -> T | E:
    """The result of a call, or its error as a value: in a batch, each task has its own answer."""
    try:
        return call(*arguments)
    except kind as error:
        # Either would lead back to the frame that keeps the error, and so make a reference cycle.
        error.__traceback__ = error.__context__ = None
        return error
