"""Errors as RFC 9457 problem documents, and back. The clients import this module too."""

from typing import NamedTuple

from sluicegate import errors
from sluicegate.models.access import OutOfScope
from sluicegate.models.protocol import Problem

MEDIA_TYPE = "application/problem+json"


class ProblemType(NamedTuple):
    name: str
    status: int
    title: str

    @property
    def uri(self) -> str:
        return f"urn:sluicegate:problem:{self.name}"


PROBLEM_TYPES: dict[type[errors.SluicegateError], ProblemType] = {
    errors.InvalidRequest: ProblemType("invalid-request", 400, "The request is not valid"),
    errors.AccessDenied: ProblemType("access-denied", 401, "Access is denied"),
    errors.TaskNotFound: ProblemType("task-not-found", 404, "There is no such task"),
    errors.TaskConflict: ProblemType("task-conflict", 409, "The id belongs to other work"),
    errors.NotRetryable: ProblemType("not-retryable", 409, "The task cannot be retried"),
    errors.TaskEnded: ProblemType("task-ended", 409, "The task has ended"),
    errors.Rejected: ProblemType("rejected", 422, "The task has rejected the request"),
    errors.MailboxFull: ProblemType("mailbox-full", 429, "The task has too many unread signals"),
    errors.ScheduleNotFound: ProblemType("schedule-not-found", 404, "There is no such schedule"),
    errors.ScheduleRefused: ProblemType("schedule-refused", 409, "The schedule cannot be changed"),
    errors.TooLarge: ProblemType("too-large", 413, "The request is too large"),
    errors.QueueFull: ProblemType("queue-full", 429, "The queue is full"),
    errors.Unavailable: ProblemType("unavailable", 503, "The service is unavailable"),
    errors.OutcomeUnknown: ProblemType("outcome-unknown", 503, "The outcome is unknown"),
}
ERRORS_BY_URI = {problem.uri: error for error, problem in PROBLEM_TYPES.items()}


def problem_type_of(error: errors.SluicegateError) -> ProblemType:
    """A private error, such as a full disk's, has the type of its nearest public base."""
    return next(PROBLEM_TYPES[each] for each in type(error).__mro__ if each in PROBLEM_TYPES)


def describe(error: errors.SluicegateError, status: int | None = None) -> Problem:
    kind = problem_type_of(error)
    status = 403 if isinstance(error, OutOfScope) else status
    field, group = getattr(error, "field", None), getattr(error, "group", None)
    return Problem(kind.uri, kind.title, status or kind.status, str(error), field, group)


def error_in(problem: Problem) -> errors.SluicegateError:
    kind = ERRORS_BY_URI.get(problem.type, errors.SluicegateError)
    if issubclass(kind, errors.InvalidRequest):
        return kind(problem.detail, problem.field)
    error = kind(problem.detail)
    if isinstance(error, errors.QueueFull):
        error.group = problem.group
    return error
