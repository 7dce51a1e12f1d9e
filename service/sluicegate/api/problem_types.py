"""The stable names of errors on the wire, shared by the server and the client."""

from typing import NamedTuple

from sluicegate import errors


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
    errors.MailboxFull: ProblemType("mailbox-full", 429, "The task has too many unread signals"),
    errors.ScheduleNotFound: ProblemType("schedule-not-found", 404, "There is no such schedule"),
    errors.ScheduleRefused: ProblemType("schedule-refused", 409, "The schedule cannot be changed"),
    errors.TooLarge: ProblemType("too-large", 413, "The request is too large"),
    errors.QueueFull: ProblemType("queue-full", 429, "The queue is full"),
    errors.Unavailable: ProblemType("unavailable", 503, "The service is unavailable"),
    errors.OutcomeUnknown: ProblemType("outcome-unknown", 503, "The outcome is unknown"),
}


def problem_type_of(error: errors.SluicegateError) -> ProblemType:
    """A private error, such as a full disk's, has the type of its nearest public base."""
    return next(PROBLEM_TYPES[each] for each in type(error).__mro__ if each in PROBLEM_TYPES)
