"""How the commands that use a client end: a code for scripts, and one line for people."""

from enum import IntEnum

import click

from sluicegate import errors
from sluicegate.cli.display import printable


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    INVALID = 2  # click also uses this, for a command line that it cannot read.
    CANCELLED = 3
    NOT_FOUND = 4
    CONFLICT = 5
    TRY_LATER = 6
    OUTCOME_UNKNOWN = 7
    ACCESS_DENIED = 8
    END_NOT_SEEN = 9
    INTERRUPTED = 130


_CODES = {
    errors.Rejected: Exit.FAILED,
    errors.TaskNotFound: Exit.NOT_FOUND,
    errors.ScheduleNotFound: Exit.NOT_FOUND,
    errors.ScheduleRefused: Exit.CONFLICT,
    errors.TaskConflict: Exit.CONFLICT,
    errors.NotRetryable: Exit.CONFLICT,
    errors.TaskEnded: Exit.CONFLICT,
    errors.MailboxFull: Exit.TRY_LATER,
    errors.QueueFull: Exit.TRY_LATER,
    errors.Unavailable: Exit.TRY_LATER,
    errors.OutcomeUnknown: Exit.OUTCOME_UNKNOWN,
    errors.AccessDenied: Exit.ACCESS_DENIED,
}


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.INVALID) -> None:
        super().__init__(printable(message))
        self.exit_code = code  # type: ignore[misc]  # click types it as one for the whole class


def failure_for(error: errors.SluicegateError) -> Failure:
    message = str(error)
    if isinstance(error, errors.OutcomeUnknown):
        message = f"it may or may not have been done: {message}"
    elif isinstance(error, errors.AccessDenied):
        message = f"access is denied (see --token): {message}"
    return Failure(message, _CODES.get(type(error), Exit.INVALID))
