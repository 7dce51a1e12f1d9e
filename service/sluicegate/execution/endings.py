"""How a handler's call ended."""

import asyncio
import traceback
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from sluicegate.common.text import storable_text
from sluicegate.context import Context, current_context
from sluicegate.errors import DoNotRetry, InvalidRequest
from sluicegate.handlers import payloads
from sluicegate.handlers.signature import Signature
from sluicegate.tasks import Cleanup, TaskError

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


async def call_async(signature: Signature, text: str, is_named: bool, context: Context) -> Ending:
    current_context.set(context)
    try:
        value = signature.read_input(text, is_named)
    except InvalidRequest as error:
        return _unreadable(error)
    try:
        return _returned(signature, await signature.call(value, context))
    except BaseException as error:  # SystemExit too: it fails this task and no other
        return raised(error, context)


def call_blocking(
    signature: Signature,
    text: str,
    is_named: bool,
    context: Context,
    call: Callable[[Signature, Any, Context], Any] = Signature.call,
) -> Ending:
    current_context.set(context)
    try:
        value = signature.read_input(text, is_named)
    except InvalidRequest as error:
        return _unreadable(error)
    if context.cancelled:
        return NOT_STARTED
    try:
        return _returned(signature, call(signature, value, context))
    except BaseException as error:
        return raised(error, context)


def _unreadable(error: InvalidRequest) -> Ending:
    message = f"the stored input no longer fits the handler: {error}"
    return Ending("not_started", error=_error("InvalidInput", message), is_permanent=True)


def _returned(signature: Signature, value: Any) -> Ending:
    try:
        return Ending(result=signature.write_result(value))
    except payloads.Unencodable as error:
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
    trace = storable_text("".join(lines), MAX_TRACEBACK)
    if context.cancelled and isinstance(error, asyncio.CancelledError):
        return Ending(traceback=trace)
    return Ending(
        error=_error(type(error).__name__, message),
        traceback=trace,
        is_permanent=isinstance(error, DoNotRetry),
    )


def _error(name: str, message: str) -> TaskError:
    return TaskError(storable_text(name, MAX_MESSAGE), storable_text(message, MAX_MESSAGE))
