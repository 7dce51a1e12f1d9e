"""How a handler's call ended."""

import asyncio
import traceback
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sluicegate.context import Context
from sluicegate.errors import DoNotRetry, Restarting, Retry, Suspended
from sluicegate.models.records import RecordKey, blamed
from sluicegate.models.tasks import Cleanup, TaskError
from sluicegate.models.text import MAX_ERROR_TEXT, storable_text

MAX_MESSAGE = MAX_ERROR_TEXT
MAX_TRACEBACK = 8000
DEFAULT_QUOTA_HOLD = 1.0

_RECORDED, _CLASSES = "_sluicegate_recorded", "_sluicegate_classes"


class Ending(Struct, frozen=True):
    """With neither a result nor an error, the handler stopped because it was asked to."""

    cleanup: Cleanup = "finished"
    result: str | None = None
    error: TaskError | None = None
    traceback: str | None = None
    is_permanent: bool = False
    error_classes: Sequence[list[str]] = ()  # The `classes_of` each error but a `Retry`.
    retry_after: float | None = None  # With none, the handler's backoff applies.
    quota_holds: dict[str, float] | None = None
    uses_retry: bool = True
    asks_for_retry: bool = False  # The handler raised only `Retry`, so its children go on.
    failed_records: Sequence[RecordKey] = ()  # Those whose errors ended the attempt.
    handled_records: Sequence[RecordKey] = ()  # Those whose errors were being handled then.
    held: str | None = None  # Why the code and the stored task disagree.
    exception: BaseException | None = None  # For the log. A worker process does not send it.


NOT_STARTED = Ending("not_started")


def refused(name: str, message: str, cleanup: Cleanup) -> Ending:
    """A failure that another attempt would only repeat."""
    return Ending(cleanup, error=_error(name, message), is_permanent=True)


def held(detail: str, cleanup: Cleanup) -> Ending:
    """The code does not fit the task. That is no failure, since other code may."""
    return Ending(cleanup, held=storable_text(detail, MAX_MESSAGE).replace("\0", "?"))


def raised(error: BaseException, context: Context | None) -> Ending:
    """A group of exceptions counts as its members, however deeply they are nested.

    `DoNotRetry` beats any other error, and any other error beats `Retry`.
    """
    stops = (asyncio.CancelledError, Suspended) if context and context.cancelled else ()
    members = [each for each in _members(error) if not isinstance(each, stops)]
    if members and all(isinstance(each, Restarting) for each in members):
        return Ending(result="null")  # The run's `Replay` has the new input.
    members = [each for each in members if not isinstance(each, Restarting)]
    if not members and context and context.stop_reason == "wait":
        return Ending()  # Nobody reads a suspension's traceback, and it takes milliseconds to make.

    # The first frame is our own call to the handler.
    frames = error.__traceback__ and error.__traceback__.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
    except BaseException:  # The exception's own code, such as a __getattr__, has raised.
        lines = traceback.format_tb(frames)
    trace = storable_text("".join(lines), MAX_TRACEBACK)

    if not members:
        return Ending(traceback=trace, exception=error)
    final = [each for each in members if isinstance(each, DoNotRetry)]
    retries = [each for each in members if isinstance(each, Retry)]
    others = [each for each in members if not isinstance(each, Retry)]
    shown = final[0] if final else error if len(others) > 1 else (others or members)[0]
    described, step_trace, original = vars(shown).get(_RECORDED) or (None, None, None)
    if original and shown is error:
        error.__cause__ = original  # The handler has ended, so only an error tracker sees this.
    return Ending(
        error=described or _describe(shown),
        traceback=step_trace or trace,
        failed_records=[*filter(None, map(blamed, causes(error)))],
        handled_records=handled_records(error),
        is_permanent=bool(final),
        error_classes=[
            [*classes_of(type(each)), *behind]
            for each in others
            for behind in vars(each).get(_CLASSES) or [[]]
        ],
        retry_after=max((each.after for each in retries if each.after is not None), default=None),
        quota_holds=quota_holds(error),
        uses_retry=bool(final or others) or any(each.counts for each in retries),
        asks_for_retry=not others,
        exception=error,
    )


def quota_holds(error: BaseException) -> dict[str, float]:
    """The seconds that each quota is to be held. A step's `Retry` held its own when it ended."""
    holds: dict[str, float] = {}
    for each in _members(error):
        if isinstance(each, Retry) and each.quota is not None and _RECORDED not in vars(each):
            seconds = DEFAULT_QUOTA_HOLD if each.after is None else each.after
            holds[each.quota] = max(seconds, holds.get(each.quota, 0))
    return holds


def standing_for(error: BaseException, step: Ending) -> BaseException:
    """If `error` ends the attempt, the attempt is shown and retried by what the step raised."""
    vars(error)[_RECORDED] = step.error, step.traceback, step.exception
    vars(error)[_CLASSES] = step.error_classes
    return error


def name_of(kind: type) -> str:
    """A class's full name, the same in a worker process, which renames the main module."""
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def classes_of(kind: type) -> list[str]:
    """The full names of a class and then of its bases."""
    return [name_of(each) for each in kind.__mro__ if each is not object]


def deciding_control(error: BaseException) -> BaseException | None:
    """The member of an error that tells the service what to do with the task, if one does."""
    members = list(_members(error))
    if all(isinstance(each, Retry) for each in members):
        return members[0]
    return next((each for each in members if isinstance(each, DoNotRetry)), None)


def handled_records(error: BaseException | None) -> list[RecordKey]:
    """The durable calls that raised an error, or any that was being handled at the time."""
    return [*filter(None, map(blamed, causes(error, with_contexts=True)))] if error else []


def causes(error: BaseException, *, with_contexts: bool = False) -> Iterator[BaseException]:
    """An error and those behind it, down to any that a durable call raised.

    The error that a `Retry` was handling is its cause. Any other error may have nothing to do with
    the one that was being handled, so that is included only `with_contexts`.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            if not blamed(each):
                has_context = with_contexts or isinstance(each, Retry)
                pending += [each.__cause__, each.__context__ if has_context else None]
                pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _members(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            if isinstance(error, BaseExceptionGroup):
                pending += reversed(error.exceptions)
            else:
                yield error


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<exception str() failed>"


def _describe(error: BaseException) -> TaskError:
    cls = type(error)
    return _error(cls.__name__, _message(error), f"{cls.__module__}.{cls.__qualname__}")


def _error(*texts: str) -> TaskError:
    return TaskError(*(storable_text(text, MAX_MESSAGE) for text in texts))
