"""The handler's side of the durable calls, which runs in its own task, thread or process.

It runs steps, reads values as their types, and refuses calls that could not be replayed. All else
is asked of the run's `Replay`, which lives on the node's loop.
"""

import asyncio
import concurrent.futures
import inspect
import sys
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from functools import lru_cache, partial
from typing import Any, Protocol
from uuid import UUID
from weakref import WeakKeyDictionary

import msgspec

from sluicegate.common.records import blame
from sluicegate.context import Context
from sluicegate.errors import InvalidCall, InvalidRequest, StepFailed
from sluicegate.execution import endings
from sluicegate.handlers import annotations, callables, payloads
from sluicegate.handlers.codec import Codec
from sluicegate.handlers.names import clean_name
from sluicegate.tasks import Call, TaskError

_WAITS = ("map", "result", "cancel", "receive", "delay")

_step: ContextVar[str | None] = ContextVar("sluicegate_step", default=None)

# It names the last durable call of this branch; see `emits.py`.
_anchor: ContextVar[str] = ContextVar("sluicegate_anchor", default="")

# Reading a signature would be a third of a step's work. A closure must not be kept alive for that.
_result_codecs: WeakKeyDictionary[Callable[..., Any], Codec] = WeakKeyDictionary()


class Port(Protocol):
    """The way to the methods of a `Replay`."""

    async def ask(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any: ...

    def ask_blocking(self, method: str, arguments: tuple[Any, ...], is_shielded: bool) -> Any: ...

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]: ...


class Calls:
    """The `Durable` of a context."""

    def __init__(self, port: Port, context: Context, *, blocks: bool = False) -> None:
        self._port = port
        self._context = context
        self._blocks = blocks

    def call_blocking(self, name: str, *arguments: Any) -> Any:
        # A blocking call never suspends, so one `send` runs it to its end.
        try:
            Calls(self._port, self._context, blocks=True).call(name, *arguments).send(None)
        except StopIteration as returned:
            return returned.value

    async def call(self, name: str, *arguments: Any) -> Any:
        self._check_allowed(name)
        if name == "emit":
            return await self._ask(
                name, _encoded(*arguments), None if _step.get() else _anchor.get()
            )
        _check_name(arguments[0], name)  # The name is stored with the next emit, as its anchor.
        anchor = f"{name} {arguments[0]}"
        try:
            if name == "step":
                return await self._step(*arguments)
            if name != "receive":
                return await self._ask(name, *arguments)
            signal, annotation, timeout = arguments
            codec = _signal_codec(signal, annotation)
            number, text = await self._ask(name, signal, timeout)
            anchor += f" {number}"
            return _received((signal, number), text, codec)
        finally:
            _anchor.set(anchor)

    def _check_allowed(self, name: str) -> None:
        context = self._context
        if self._blocks and asyncio._get_running_loop():
            raise InvalidCall(f"ctx.blocking would block the event loop: use `await ctx.{name}`")
        if (step := _step.get()) and name != "emit":
            raise InvalidCall(
                f"{name} was called inside the step {step!r}, which a replay skips:"
                " make the call in the handler, before or after the step"
            )
        if context.cancelled and _is_unwinding():
            raise InvalidCall(
                f"{name} was called while the handler was being stopped ({context.stop_reason})."
                " `finally` also runs each time that a task starts to wait, so keep it for local"
                " resources, and use ctx.add_undo for the outside world"
            )
        if name in _WAITS and context._is_caller_shielded():
            raise InvalidCall(
                f"{name} may wait, and a task cannot leave memory under ctx.shield():"
                " move the call out of the block"
            )
        context.raise_if_cancelled()

    async def _ask(self, method: str, *arguments: Any) -> Any:
        is_shielded = bool(self._context._shields) and method not in _WAITS
        try:
            if self._blocks:
                return self._port.ask_blocking(method, arguments, is_shielded)
            return await self._port.ask(method, arguments, is_shielded)
        except concurrent.futures.CancelledError:
            pass
        self._context.raise_if_cancelled()
        raise asyncio.CancelledError

    async def _step(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(function, Call):
            function, args, kwargs = function.handler, function.args, function.kwargs
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise InvalidCall(
                f"the step {name!r} needs a function, and its arguments after it:"
                f" ctx.step({name!r}, function, ...), not ctx.step({name!r}, function(...))"
            )
        codec = _result_codec(function)
        try:
            recorded = await self._ask("begin_step", name)
        except asyncio.CancelledError:  # Its answer may be on the way, and the step begun.
            await self._ask("end_step", name, None, 0, False)
            raise
        if recorded is not None:
            has_failed, text = recorded
            if has_failed:
                raise _failure(name, text)
            return _read(name, codec, text, "give the step a new name, or restore its type")

        began, outcome, was_cancelled = time.monotonic(), None, False
        try:
            try:
                value, was_cancelled = await self._run(name, partial(function, *args, **kwargs))
            except Exception as error:
                # A failure that an interruption caused must not be replayed as the step's own.
                if self._context.cancelled or endings.is_control(error):
                    raise
                ending = endings.raised(error, self._context)
                outcome = True, payloads.encode([ending.error, ending.traceback])
                raise _failure(name, outcome[1]) from error
            try:
                text = codec.write_result(value)
            except payloads.Unencodable as error:
                raise InvalidCall(
                    f"the result of the step {name!r} cannot be stored: {error}"
                ) from None
            value = _read(name, codec, text, "correct the function, or its return type")
            outcome = False, text
        finally:
            await self._ask("end_step", name, outcome, time.monotonic() - began, was_cancelled)
        if was_cancelled:
            raise asyncio.CancelledError
        return value

    async def _run(self, name: str, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Also returns whether a cancel was held back while a thread finished."""
        entered, was_cancelled = _step.set(name), False
        try:
            if self._blocks or callables.is_async(function):
                value = function()
            else:
                running = self._port.in_thread(partial(copy_context().run, function))
                while not running.done():
                    try:
                        await asyncio.wait([running])
                    except asyncio.CancelledError:
                        was_cancelled = True
                if was_cancelled and running.exception():
                    raise asyncio.CancelledError from running.exception()
                value = running.result()
            if inspect.isawaitable(value):
                value = asyncio.run(_awaited(value)) if self._blocks else await value
            return value, was_cancelled
        finally:
            _step.reset(entered)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _check_name(name: str, call: str) -> None:
    if call == "step" and not isinstance(name, str):
        raise InvalidCall("a step takes its name first: ctx.step(name, function, ...)")
    try:
        if clean_name("name", name) != name:
            raise InvalidRequest("name: must be a string with no space around it")
    except InvalidRequest as error:
        raise InvalidCall(f"{name!r:.220} cannot name a durable call; {error}") from None


def _is_unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None


def _encoded(value: Any) -> str:
    try:
        return payloads.encode(value)
    except payloads.Unencodable as error:
        raise InvalidCall(f"this value cannot be emitted: {error}") from None


def _signal_codec(signal: str, annotation: Any) -> Codec:
    try:
        return _codec(annotation)
    except TypeError as error:
        raise InvalidCall(
            f"the signal {signal!r} cannot be read as {annotation!r} ({error}):"
            " write ctx.receive(name, type, timeout=...)"
        ) from None


def _received(key: tuple[str, int], text: str | None, codec: Codec) -> Any:
    if text is None:
        raise blame(TimeoutError(f"no signal {key[0]!r} came in time"), key)
    try:
        return codec.read_result(text.encode())
    except payloads.Unencodable as error:
        message = f"the signal {key[0]!r} does not fit its type: value{error.path}: {error}"
        raise blame(InvalidRequest(message, "value"), key) from None


def _failure(name: str, text: str) -> BaseException:
    error, trace = msgspec.json.decode(text, type=tuple[TaskError, str | None])
    return blame(StepFailed(name, error, trace), (name, 0))


def _read(name: str, codec: Codec, text: str, advice: str) -> Any:
    try:
        return codec.read_result(text.encode())
    except payloads.Unencodable as error:
        raise InvalidCall(
            f"the result of the step {name!r} does not fit the function's return type"
            f" (result{error.path}: {error}): {advice}"
        ) from None


def _result_codec(function: Callable[..., Any]) -> Codec:
    plain = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(plain):
        return _find_result_codec(function)
    if plain not in _result_codecs:
        _result_codecs[plain] = _find_result_codec(function)
    return _result_codecs[plain]


def _find_result_codec(function: Callable[..., Any]) -> Codec:
    """A result whose type is unknown at run time, or cannot be read, is any JSON."""
    try:
        if isinstance(function, type):
            return _codec(function)
        # These have no annotations, and are what steps are most often needed for.
        if inspect.isbuiltin(function) and isinstance(function.__self__, type):
            return _codec(function.__self__)  # It is a constructor, such as `datetime.now`.
        if getattr(function, "__module__", None) == "uuid" and function.__name__[:4] == "uuid":
            return _codec(UUID)
        returns = annotations.signature_of(function).return_annotation
        return _codec(annotations.resolve(returns, function))
    except Exception:  # An annotation is any expression, and a built-in may have no signature.
        return _codec(Any)


@lru_cache(maxsize=1024)
def _codec(annotation: Any) -> Codec:
    codec = Codec(annotation)
    codec.check_can_be_given()
    return codec
