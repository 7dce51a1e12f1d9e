"""How a handler's call ended, and what that means for its task."""

import asyncio
import traceback
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from sluicegate import _payloads
from sluicegate._context import Context, current_context
from sluicegate._handlers import Handler, Signature
from sluicegate._time import to_micros
from sluicegate.errors import DoNotRetry, InvalidRequest
from sluicegate.store.interface import Claim, Outcome
from sluicegate.tasks import Cleanup, TaskError, TaskState

MAX_MESSAGE = 2000
MAX_TRACEBACK = 8000

Interruption: TypeAlias = Literal["cancelled", "timeout", "shutdown", "lost"]


class Ending(Struct, frozen=True):
    """With neither a result nor an error, the handler stopped because it was asked to."""

    cleanup: Cleanup = "finished"
    result: str | None = None
    error: TaskError | None = None
    traceback: str | None = None
    is_permanent: bool = False


NOT_STARTED = Ending("not_started")


async def call_async(signature: Signature, text: str, context: Context) -> Ending:
    current_context.set(context)
    try:
        value = signature.read_input(text)
    except InvalidRequest as error:
        return _unreadable(error)
    try:
        return _returned(await signature.call(value, context))
    except BaseException as error:  # SystemExit too: it fails this task and no other
        return raised(error, context)


def call_blocking(
    signature: Signature,
    text: str,
    context: Context,
    call: Callable[[Signature, Any, Context], Any] = Signature.call,
) -> Ending:
    current_context.set(context)
    try:
        value = signature.read_input(text)
    except InvalidRequest as error:
        return _unreadable(error)
    if context.cancelled:
        return NOT_STARTED
    try:
        return _returned(call(signature, value, context))
    except BaseException as error:
        return raised(error, context)


def _unreadable(error: InvalidRequest) -> Ending:
    message = f"the stored input no longer fits the handler: {error}"
    return Ending("not_started", error=_error("InvalidInput", message), is_permanent=True)


def _returned(value: Any) -> Ending:
    try:
        return Ending(result=_payloads.encode(value))
    except _payloads.Unencodable as error:
        message = f"the handler's result cannot be stored: {error}"
        return Ending(error=_error("InvalidResult", message), is_permanent=True)


def raised(error: BaseException, context: Context) -> Ending:
    # The first frame is this module's call to the handler.
    frames = error.__traceback__ and error.__traceback__.tb_next
    try:
        described = traceback.TracebackException(type(error), error, frames)
        message, lines = str(described), list(described.format())
    except Exception:  # its own __getattr__, say, gets in the way
        message, lines = "<the exception cannot be formatted>", traceback.format_tb(frames)
    trace = _payloads.storable_text("".join(lines), MAX_TRACEBACK)
    if context.cancelled and isinstance(error, asyncio.CancelledError):
        return Ending(traceback=trace)
    return Ending(
        error=_error(type(error).__name__, message),
        traceback=trace,
        is_permanent=isinstance(error, DoNotRetry),
    )


def _error(name: str, message: str) -> TaskError:
    return TaskError(
        _payloads.storable_text(name, MAX_MESSAGE), _payloads.storable_text(message, MAX_MESSAGE)
    )


def given_back(seq: int, token: int) -> Outcome:
    """Returns a claim whose handler never started. It costs the task nothing."""
    return Outcome(seq, token, TaskState.QUEUED)


def outcome_of(
    claim: Claim, handler: Handler, ending: Ending, interruption: Interruption | None
) -> Outcome:
    seq, token = claim.seq, claim.token
    if ending.result is not None:  # the work was done, even if it had been asked to stop
        return Outcome(seq, token, TaskState.SUCCEEDED, "succeeded", "finished", ending.result)
    if ending == NOT_STARTED:
        return given_back(seq, token)

    error, delay = ending.error, 0.0
    if interruption == "timeout":
        error = TaskError("Timeout", f"the attempt ran for more than {handler.timeout:g} s")
    may_run_again = handler.rerun or (ending.cleanup == "finished" and interruption != "lost")
    if interruption in (None, "timeout"):
        may_run_again &= claim.failures < handler.retries and not ending.is_permanent
        delay = handler.retry_delay(claim.failures + 1) if may_run_again else 0
    elif not may_run_again and interruption != "cancelled":
        error = error or TaskError("Interrupted", "it was stopped half way, and rerun is off")
    return Outcome(
        seq,
        token,
        TaskState.QUEUED if may_run_again else TaskState.FAILED,  # a stored cancel beats both
        ending=interruption or "failed",
        cleanup=None if ending.cleanup == "not_started" else ending.cleanup,
        error=_payloads.encode(error) if error else None,
        traceback=ending.traceback and _payloads.encode(ending.traceback),
        delay=to_micros(delay),
    )
