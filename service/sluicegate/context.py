"""`Context`: a handler's view of its own attempt, and its durable calls.

A handler runs from the top each time that it wakes, and a durable call whose name is recorded
returns what was recorded. This module gives those calls their types. `durable/` carries them out.
"""

import asyncio
import functools
import inspect
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from contextvars import ContextVar
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    Unpack,
    cast,
    overload,
)

import msgspec
from msgspec import UNSET

from sluicegate.errors import InvalidCall, Suspended, TaskCancelled, TaskFailed
from sluicegate.models.logs import RecentLogs
from sluicegate.models.records import RecordKey
from sluicegate.models.submits import ChildOptions
from sluicegate.models.tasks import Call, Duration, Progress, Task, TaskId
from sluicegate.models.text import storable_text
from sluicegate.runtime import forks, interpreter

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")
F = TypeVar("F", bound=Callable[..., Any])
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)

if TYPE_CHECKING:
    import typing_extensions

    # A handler's result, which is `Any` if the handler is given by its name.
    Result = typing_extensions.TypeVar("Result", default=Any)
else:
    Result = TypeVar("Result")

# What a plain or an async function returns, if its result is an `R`. Only when such a union is
# recursive does mypy try the first member first, and so infer `R` for an async function.
_Returned: TypeAlias = Coroutine[Any, Any, "_Returned[R]"] | R
_Awaited: TypeAlias = Awaitable["_Awaited[R]"] | R
_Begin: TypeAlias = Callable[[], AbstractContextManager[T] | AbstractAsyncContextManager[T]]

CALLS_BETWEEN_SWEEPS = 1000
MAX_PROGRESS_MESSAGE = 500

StopReason: TypeAlias = Literal["cancelled", "timeout", "shutdown", "lost", "wait"]


class Interrupter(Protocol):
    """Raises `CancelledError` in a handler that does not look for it: a coroutine or a process."""

    def on_unshielded(self) -> None:
        """The last open shield has closed. Any thread may call this."""

    def on_raised(self) -> None:
        """The context is about to raise `CancelledError` itself, in the calling task or thread."""


class TimedTry(Protocol):
    """One call of a `@step` function, which may have a timeout."""

    threads: set[Future[None]]

    @property
    def seconds_left(self) -> float: ...

    def raise_if_overdue(self) -> None: ...


class StepMeter(Protocol):
    """Counts what a step has really used of its quotas."""

    @property
    def uses(self) -> Mapping[str, object]: ...

    def add(self, quota: str, units: float) -> None: ...


class Durable(Protocol):
    """Carries the calls out. `block` runs one of the others in a thread that cannot `await`."""

    def block(self, call: Callable[[Any], Coroutine[Any, Any, R]]) -> R: ...
    async def step(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...
    async def transaction(
        self, name: str, begin: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...
    async def spawn(
        self, name: str, handler: Any, input: Any, options: dict[str, Any]
    ) -> TaskId: ...
    async def map(
        self, name: str, work: list[tuple[Any, Any]], return_errors: bool, options: dict[str, Any]
    ) -> list[Any]: ...
    async def result(self, name: str) -> Any: ...
    async def cancel(self, name: str) -> Task: ...
    async def add_undo(self, name: str, handler: Any, input: Any) -> None: ...
    async def receive(self, name: str, annotation: Any, timeout: Duration | None) -> Any: ...
    async def request(
        self, name: str, annotation: Any, timeout: Duration | None
    ) -> tuple[Any, RecordKey]: ...
    async def reply(self, request: RecordKey, value: Any) -> None: ...
    async def reject(self, request: RecordKey, reason: str) -> None: ...
    async def restart(self, input: Any) -> NoReturn: ...
    async def patched(self, name: str) -> bool: ...
    async def delay(self, name: str, duration: Duration) -> None: ...
    async def emit(self, value: Any) -> None: ...
    async def submit(
        self, kinds: str, digest: str, send: Callable[[], Awaitable[tuple[str, bool]]]
    ) -> tuple[str, RecordKey | None]: ...
    async def note(self, submit: RecordKey, text: str) -> None: ...
    async def noted(self, submit: RecordKey) -> str | None: ...


class Child(Generic[R]):
    """A task that `ctx.spawn` started. Its parent does not end before it does."""

    def __init__(self, durable: Durable, name: str, id: TaskId) -> None:
        self._durable, self._name = durable, name
        self.id = id

    async def result(self) -> R:
        """Wait for the child, holding no worker. Raises `TaskFailed` or `TaskCancelled`."""
        result: R = await self._durable.result(self._name)
        return result

    async def cancel(self) -> Task:
        """Cancel the child, and return it once it has ended and been cleaned up."""
        task: Task = await self._durable.cancel(self._name)
        return task


class BlockingChild(Generic[R]):
    """A `Child` for code that cannot `await`."""

    def __init__(self, durable: Durable, name: str, id: TaskId) -> None:
        self._durable, self._name = durable, name
        self.id = id

    def result(self) -> R:
        result: R = self._durable.block(lambda calls: calls.result(self._name))
        return result

    def cancel(self) -> Task:
        task: Task = self._durable.block(lambda calls: calls.cancel(self._name))
        return task


class ReceivedRequest(Generic[T]):
    """What `ctx.request` took. Answer it once, with `reply` or `reject`."""

    def __init__(self, context: "Context", value: T, record: RecordKey) -> None:
        self._context, self._record = context, record
        self.value = value

    def reply(self, value: Any = None) -> Coroutine[Any, Any, None]:
        """Give the asker a value, and return once it is stored. On a replay, the first stands.

        Raises `InvalidCall` if this run has answered already, or the value cannot be stored.
        """
        return self._context._expect_await(self._context._durable().reply(self._record, value))

    def reject(self, reason: str) -> Coroutine[Any, Any, None]:
        """Like `reply`, but the asker gets `Rejected` with this message."""
        return self._context._expect_await(self._context._durable().reject(self._record, reason))


class BlockingRequest(Generic[T]):
    """A `ReceivedRequest` for code that cannot `await`."""

    def __init__(self, durable: Durable, value: T, record: RecordKey) -> None:
        self._durable, self._record = durable, record
        self.value = value

    def reply(self, value: Any = None) -> None:
        self._durable.block(lambda calls: calls.reply(self._record, value))

    def reject(self, reason: str) -> None:
        self._durable.block(lambda calls: calls.reject(self._record, reason))


def _not_started(calls: list[Coroutine[Any, Any, Any]]) -> list[Coroutine[Any, Any, Any]]:
    return [each for each in calls if inspect.getcoroutinestate(each) == inspect.CORO_CREATED]


def _must_be_awaited(method: F) -> F:
    @functools.wraps(method)
    def make_call(self: "Context", /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = method(self, *args, **kwargs)
        except TypeError as error:
            raise InvalidCall(f"{error}; several inputs go in call(handler, ...)") from None
        return self._expect_await(call)

    return cast(F, make_call)


class Running(Protocol):
    """The run that a context belongs to, until its handler has ended."""

    @property
    def has_branches(self) -> bool:
        """Whether a task that the handler started is still running."""

    @property
    def has_replay(self) -> bool: ...

    def durable(self) -> Durable: ...

    def branches_on(self, loop: object) -> Any:
        """The run's `Branches`, if the handler is a coroutine on this loop."""


class Context:
    """Passed to a handler that has a parameter of this type."""

    __slots__ = (
        "__weakref__",
        "_calls_made",
        "_cleanup_ends_at",
        "_generation",
        "_interrupter",
        "_left_open",
        "_logs",
        "_meta",
        "_on_progress",
        "_progress",
        "_run",
        "_shields",
        "_should_restart",
        "_stop_reason",
        "_thread",
        "_was_cut",
        "attempt",
        "group",
        "id",
        "kind",
        "state",
    )

    # `_stop` sets these three, so a task that is never interrupted does not pay for them.
    _interrupter: Interrupter | None
    _cleanup_ends_at: float
    _was_cut: bool  # A cleanup, or what may have been one, was interrupted.

    def __init__(
        self,
        id: TaskId,
        kind: str,
        attempt: int,
        state: Any,
        on_progress: Callable[[], object],
        meta: str | None = None,
        run: Running | None = None,
        group: str | None = None,
    ) -> None:
        self.id = id
        self.kind = kind
        self.attempt = attempt
        self.group = group
        self.state = state
        self._on_progress = on_progress
        self._run = run
        self._generation = forks.generation
        self._thread = 0  # The id of the thread that runs a plain def.
        self._calls_made: list[Coroutine[Any, Any, Any]] | None = None
        self._meta: str | dict[str, str] | None = meta
        self._left_open: tuple[Any, ...] = ()  # See `durable/uncommitted.py`.
        self._logs: RecentLogs | None = None
        self._progress: _Report | None = None
        # The task of each open shield. Threads and signal handlers share a list with no lock.
        self._shields: list[object] = []
        self._stop_reason: StopReason | None = None
        self._should_restart: bool | None = None  # `None` until the handler first reads it.

    @staticmethod
    def current() -> "Context | None":
        """The context of the task that is running this code, or `None` outside a handler."""
        return current_context.get()

    @property
    def meta(self) -> dict[str, str]:
        """The strings that the task was submitted with. Changing them stores nothing."""
        meta = self._meta
        if not isinstance(meta, dict):
            meta = self._meta = msgspec.json.decode(meta or "{}", type=dict[str, str])
        return meta

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the handler has been asked to stop, or `None`. A shield does not hide it."""
        return self._stop_reason

    @property
    def cancelled(self) -> bool:
        """Whether the handler has been asked to stop. `stop_reason` says why."""
        return self._stop_reason is not None

    def raise_if_cancelled(self) -> None:
        """Raise `asyncio.CancelledError` if asked to stop, unless in a shield or a cleanup."""
        if self._stop_reason and not self._shields:
            frames = interpreter.stack_of(sys._getframe(1))
            is_cleaning_up = interpreter.is_cleaning_up(frames)
            if is_cleaning_up and time.monotonic() < self._cleanup_ends_at:
                return
            is_for_good = self._stop_reason != "wait"  # After a wait, the block runs again.
            self._was_cut |= is_cleaning_up or (is_for_good and interpreter.is_recovering(frames))
            del frames  # The error's traceback holds this frame.
            if self._interrupter:
                self._interrupter.on_raised()
            raise Suspended if self._stop_reason == "wait" else asyncio.CancelledError
        if timed := current_try.get():
            timed.raise_if_overdue()

    def shield(self) -> AbstractContextManager[None, None]:
        """Hold a cancel, a timeout or a shutdown back until the `with` block ends.

        The interruption then arrives as it usually does. `kill_after` still applies.
        """
        return _Shield(self)

    def sleep(self, seconds: float | timedelta) -> None:
        """`time.sleep` for a plain `def` handler, which an interruption ends."""
        if asyncio._get_running_loop():
            advise(self.kind, "ctx.sleep blocks the event loop; await ctx.delay or asyncio.sleep")
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        deadline = time.monotonic() + seconds
        wakeups: SimpleQueue[None] = SimpleQueue()
        _sleepers[wakeups] = self  # Before the check, so that no interruption is missed.
        try:
            self.raise_if_cancelled()
            while (left := deadline - time.monotonic()) > 0:
                if self._stop_reason and not self._shields:  # A cleanup has only `kill_after`.
                    left = min(left, max(self._cleanup_ends_at - time.monotonic(), 0))
                if timed := current_try.get():  # In a shield, an overdue step sleeps on.
                    left = min(left, max(timed.seconds_left, 0.01))
                with suppress(Empty):
                    wakeups.get(timeout=min(left, threading.TIMEOUT_MAX / 2))
                self.raise_if_cancelled()
        finally:
            del _sleepers[wakeups]

    def progress(self, fraction: float, message: str | None = None) -> None:
        """Report how far the work is, from 0 to 1. The latest report wins; none waits."""
        fraction = float(fraction)
        if not -1e-6 <= fraction <= 1 + 1e-6:  # Sums of floats overshoot a little.
            raise ValueError(f"progress is a fraction from 0 to 1, not {fraction}")
        report = self._progress = self._progress or _Report()
        report.latest = (fraction, None if message is None else str(message))
        if not report.is_new:
            report.is_new = True
            self._on_progress()

    def used(self, quota: str, units: float) -> None:
        """Say what the running step really used of a quota, in place of its estimate.

        Several calls in one try add up. Raises `InvalidCall` unless the step `uses` that quota.
        """
        _note_used(quota, units)

    # Durable calls

    @property
    def blocking(self) -> "BlockingCalls":
        """The same durable calls, for a plain `def` or `process=True` handler."""
        return BlockingCalls(self._durable())

    @property
    def in_step(self) -> bool:
        """Whether this code runs inside a step, where `emit` is the only durable call."""
        return current_step.get() is not None

    @overload
    async def step(self, name: str, function: Call[R], /) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[P, _Awaited[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @_must_be_awaited
    async def step(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call any function, store its result, and return that as the function's return type.

        Once the result is stored, the function never runs again. If it raises, that is stored too,
        and raised as `StepFailed`. A blocking function runs in a thread, which a cancel waits for.
        A `@step` function is tried as often as its options say, and only its last failure counts.

        Uncaught, a `StepFailed` fails the attempt with the original's traceback.
        """
        return await self._durable().step(name, function, args, kwargs)

    @overload
    async def transaction(
        self,
        name: str,
        begin: _Begin[None],
        function: Callable[P, _Awaited[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    async def transaction(
        self,
        name: str,
        begin: _Begin[T],
        function: Callable[Concatenate[T, P], _Awaited[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @_must_be_awaited
    async def transaction(
        self, name: str, begin: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A step whose writes and record commit together, so that they happen exactly once.

        The function runs inside `begin()`, a context manager for a transaction in the store's own
        PostgreSQL database, and gets its value first unless that is `None`. Raises `StepFailed` as
        a step does, and `InvalidCall` for another database or a function that commits by itself.
        """
        return await self._durable().transaction(name, begin, function, args, kwargs)

    @overload
    async def spawn(
        self, name: str, handler: "TakesNone[Result]", /, **options: Unpack[ChildOptions]
    ) -> Child[Result]: ...
    @overload
    async def spawn(
        self,
        name: str,
        handler: "TakesOne[T, Result]",
        input: T,
        /,
        **options: Unpack[ChildOptions],
    ) -> Child[Result]: ...
    @_must_be_awaited
    async def spawn(
        self, name: str, handler: Any, input: Any = UNSET, /, **options: Any
    ) -> Child[Any]:
        """Start a child, which any node may run, and return once it is stored."""
        task_id = await self._durable().spawn(name, handler, input, options)
        return Child(self._durable(), name, task_id)

    @overload
    async def map(
        self,
        name: str,
        handler: Iterable[Call[R]],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: Iterable[Call[R]],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, Result]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[Result]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, Result]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[Result | TaskFailed | TaskCancelled]: ...
    @_must_be_awaited
    async def map(
        self,
        name: str,
        handler: Any,
        inputs: Any = UNSET,
        /,
        *,
        return_errors: bool = False,
        **options: Any,
    ) -> Any:
        """Run a child for each input, or for each of some calls, and return their results in order.

        If one does not succeed, the rest are cancelled and waited for, and its error is raised.
        With `return_errors`, all go on, and each error stands in the place of its result.
        """
        return await self._durable().map(name, _pairs(handler, inputs), return_errors, options)

    @overload
    async def add_undo(self, name: str, handler: "TakesNone[Any]", /) -> None: ...
    @overload
    async def add_undo(self, name: str, handler: "TakesOne[T, Any]", input: T, /) -> None: ...
    @_must_be_awaited
    async def add_undo(self, name: str, handler: Any, input: Any = UNSET, /) -> None:
        """Register a task to run if this one, or one above it, is cancelled or fails for good.

        Register it before the work that it undoes. Undos run one at a time, newest first.
        """
        await self._durable().add_undo(name, handler, input)

    @overload
    async def receive(
        self, name: str, type: type[T], /, *, timeout: Duration | None = None
    ) -> T: ...
    @overload
    async def receive(
        self, name: str, type: Any = ..., /, *, timeout: Duration | None = None
    ) -> Any: ...
    @_must_be_awaited
    async def receive(
        self, name: str, type: Any = Any, /, *, timeout: Duration | None = None
    ) -> Any:
        """Wait for the next signal of this name, holding no worker. Raises `TimeoutError`."""
        return await self._durable().receive(name, type, timeout)

    @_must_be_awaited
    async def delay(self, name: str, duration: Duration) -> None:
        """Wait for that long from the first time that this call was made, holding no worker."""
        await self._durable().delay(name, duration)

    @_must_be_awaited
    async def emit(self, value: Any) -> None:
        """Add a value to the task's output, and return once it is stored."""
        await self._durable().emit(value)

    @overload
    async def request(
        self, name: str, type: type[T], /, *, timeout: Duration | None = None
    ) -> ReceivedRequest[T]: ...
    @overload
    async def request(
        self, name: str, type: Any = ..., /, *, timeout: Duration | None = None
    ) -> ReceivedRequest[Any]: ...
    @_must_be_awaited
    async def request(
        self, name: str, type: Any = Any, /, *, timeout: Duration | None = None
    ) -> ReceivedRequest[Any]:
        """A `receive` whose sender, in `service.ask`, can be answered. Raises `TimeoutError`."""
        return ReceivedRequest(self, *await self._durable().request(name, type, timeout))

    @property
    def should_restart(self) -> bool:
        """Whether the task's past has grown long. A replay sees it turn true at the same call."""
        self._should_restart = bool(self._should_restart)
        return self._should_restart

    @_must_be_awaited
    async def restart(self, input: Any = UNSET, /) -> NoReturn:
        """End the handler as a `return` would, and run it afresh with this input, or `call`.

        Once the children have ended, one commit drops them, the records and the undos. The id,
        mailbox and output go on. Raises `InvalidCall` if the handler does not take the input.
        """
        await self._durable().restart(input)

    @_must_be_awaited
    async def patched(self, name: str) -> bool:
        """False where an earlier run went past this point without the call, and otherwise true."""
        return await self._durable().patched(name)

    # For the code that runs the handler

    def _expect_await(self, call: Coroutine[Any, Any, R]) -> Coroutine[Any, Any, R]:
        """Keeps a durable call's coroutine, for `_check_all_awaited`."""
        calls = self._calls_made = self._calls_made or []
        calls.append(call)
        if len(calls) % CALLS_BETWEEN_SWEEPS == 0:
            calls[:] = _not_started(calls)
        return call

    def _check_all_awaited(self) -> None:
        """A handler that forgot an `await` has skipped the call, so it must not succeed."""
        skipped = _not_started(self._calls_made or [])
        for call in skipped:
            call.close()
        if skipped:
            name = getattr(skipped[0], "__name__", "")
            if name in ("reply", "reject"):
                raise InvalidCall(f"{name} was not awaited: write `await request.{name}(...)`")
            raise InvalidCall(
                f"ctx.{name} was called but not awaited: write `await ctx.{name}(...)` or, in a"
                f" plain def, `ctx.blocking.{name}(...)`"
            )

    def _is_caller_shielded(self) -> bool:
        """Whether the calling branch is inside a shield, and not merely beside one."""
        shield = _innermost_shield.get()
        while shield and not (shield.is_open and shield.context is self):
            shield = shield.outer
        return shield is not None

    def _durable(self) -> Durable:
        if (run := self._run) is None:
            if self.stop_reason == "wait":  # The loop is closing a generator that was left open.
                raise Suspended
            raise InvalidCall("the handler has ended, so its context can make no durable call")
        return run.durable()

    def _recent_logs(self) -> RecentLogs:
        if self._logs is None:
            new = RecentLogs()
            self._logs = self._logs or new  # Another thread may have been first.
        return self._logs

    def _take_progress(self) -> Progress | None:
        report = self._progress
        if report is None or not report.is_new:
            return None
        report.is_new = False  # Before the read, so that another thread's report is never missed.
        fraction, message = report.latest
        return Progress(
            min(max(fraction, 0.0), 1.0), message and storable_text(message, MAX_PROGRESS_MESSAGE)
        )

    def _stop(
        self, reason: StopReason, kill_after: float, interrupter: Interrupter | None = None
    ) -> None:
        """Takes no lock, so a signal handler may call it."""
        if self._stop_reason is None:
            self._cleanup_ends_at, self._was_cut = time.monotonic() + kill_after, False
        self._interrupter = interrupter
        self._stop_reason = reason
        self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        for wakeups, context in _sleepers.copy().items():
            if context is self:
                wakeups.put(None)


# The shapes of a handler, by which a type checker matches it to an input.

# Once one function has matched a generic callback protocol, mypy takes every function to match it,
# and then infers wrong results. So mypy, which reads this name as true, gets its own spelling.
MYPY = False
if MYPY:
    from mypy_extensions import NamedArg

    _NoInputAndKeyword = Callable[[NamedArg(Context, "ctx")], R]
    _InputAndKeyword = Callable[[T, NamedArg(Context, "ctx")], R]
else:

    class _NoInputAndKeyword(Protocol[_Out]):
        def __call__(self, *, ctx: Context) -> _Out: ...

    class _InputAndKeyword(Protocol[_In, _Out]):
        def __call__(self, input: _In, /, *, ctx: Context) -> _Out: ...


# `str` is a handler's name, whose input and result can be anything.
TakesNone: TypeAlias = (
    str
    | Call[R]
    | Callable[[], _Returned[R]]
    | Callable[[Context], _Returned[R]]
    | _NoInputAndKeyword[_Returned[R]]
)
TakesOne: TypeAlias = (
    str
    | Callable[[T], _Returned[R]]
    | Callable[[Context, T], _Returned[R]]
    | Callable[[T, Context], _Returned[R]]
    | _InputAndKeyword[T, _Returned[R]]
)
TakesSeveral: TypeAlias = Callable[Concatenate[Any, Any, ...], _Returned[R]]


@overload
def call(
    handler: Callable[Concatenate[Context, P], _Returned[R]], /, *args: P.args, **kwargs: P.kwargs
) -> Call[R]: ...
@overload
def call(handler: Callable[P, _Returned[R]], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]: ...
@overload
def call(handler: Callable[[*Ts, Context], _Returned[R]], /, *args: *Ts) -> Call[R]: ...
@overload
def call(handler: str, /, *args: Any, **kwargs: Any) -> Call[Any]: ...
def call(handler: Any, /, *args: Any, **kwargs: Any) -> Call[Any]:  # type: ignore[misc]
    """A handler with its arguments, for wherever a handler and an input are taken.

    Leave the context out. The arguments are checked when the call is submitted.
    """
    return Call(handler, args, kwargs)


class BlockingCalls:
    """`ctx.blocking`. Each method is described under its name in `Context`."""

    def __init__(self, durable: Durable) -> None:
        self._durable = durable

    def used(self, quota: str, units: float) -> None:
        _note_used(quota, units)

    @overload
    def step(self, name: str, function: Call[R], /) -> R: ...
    @overload
    def step(
        self, name: str, function: Callable[P, _Awaited[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def step(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._durable.block(lambda calls: calls.step(name, function, args, kwargs))

    @overload
    def transaction(
        self,
        name: str,
        begin: _Begin[None],
        function: Callable[P, _Awaited[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def transaction(
        self,
        name: str,
        begin: _Begin[T],
        function: Callable[Concatenate[T, P], _Awaited[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    def transaction(
        self, name: str, begin: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._durable.block(
            lambda calls: calls.transaction(name, begin, function, args, kwargs)
        )

    @overload
    def spawn(
        self, name: str, handler: TakesNone[Result], /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[Result]: ...
    @overload
    def spawn(
        self, name: str, handler: TakesOne[T, Result], input: T, /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[Result]: ...
    def spawn(
        self, name: str, handler: Any, input: Any = UNSET, /, **options: Any
    ) -> BlockingChild[Any]:
        task_id = self._durable.block(lambda calls: calls.spawn(name, handler, input, options))
        return BlockingChild(self._durable, name, task_id)

    @overload
    def map(
        self,
        name: str,
        handler: Iterable[Call[R]],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    def map(
        self,
        name: str,
        handler: Iterable[Call[R]],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
    @overload
    def map(
        self,
        name: str,
        handler: TakesOne[T, Result],
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[Result]: ...
    @overload
    def map(
        self,
        name: str,
        handler: TakesOne[T, Result],
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[Result | TaskFailed | TaskCancelled]: ...
    def map(
        self,
        name: str,
        handler: Any,
        inputs: Any = UNSET,
        /,
        *,
        return_errors: bool = False,
        **options: Any,
    ) -> Any:
        return self._durable.block(
            lambda calls: calls.map(name, _pairs(handler, inputs), return_errors, options)
        )

    @overload
    def add_undo(self, name: str, handler: TakesNone[Any], /) -> None: ...
    @overload
    def add_undo(self, name: str, handler: TakesOne[T, Any], input: T, /) -> None: ...
    def add_undo(self, name: str, handler: Any, input: Any = UNSET, /) -> None:
        self._durable.block(lambda calls: calls.add_undo(name, handler, input))

    @overload
    def receive(self, name: str, type: type[T], /, *, timeout: Duration | None = None) -> T: ...
    @overload
    def receive(self, name: str, type: Any = ..., /, *, timeout: Duration | None = None) -> Any: ...
    def receive(self, name: str, type: Any = Any, /, *, timeout: Duration | None = None) -> Any:
        return self._durable.block(lambda calls: calls.receive(name, type, timeout))

    def delay(self, name: str, duration: Duration) -> None:
        self._durable.block(lambda calls: calls.delay(name, duration))

    def emit(self, value: Any) -> None:
        self._durable.block(lambda calls: calls.emit(value))

    @overload
    def request(
        self, name: str, type: type[T], /, *, timeout: Duration | None = None
    ) -> BlockingRequest[T]: ...
    @overload
    def request(
        self, name: str, type: Any = ..., /, *, timeout: Duration | None = None
    ) -> BlockingRequest[Any]: ...
    def request(
        self, name: str, type: Any = Any, /, *, timeout: Duration | None = None
    ) -> BlockingRequest[Any]:
        value, record = self._durable.block(lambda calls: calls.request(name, type, timeout))
        return BlockingRequest(self._durable, value, record)

    def restart(self, input: Any = UNSET, /) -> NoReturn:
        self._durable.block(lambda calls: calls.restart(input))
        raise AssertionError("a restart does not return")

    def patched(self, name: str) -> bool:
        is_patched: bool = self._durable.block(lambda calls: calls.patched(name))
        return is_patched


def _pairs(handler: Any, inputs: Any) -> list[tuple[Any, Any]]:
    if inputs is UNSET:
        return [(each, UNSET) for each in handler]
    return [(handler, each) for each in inputs]


class _Report:
    latest: tuple[float, str | None]
    is_new = False


class _Shield:
    __slots__ = ("context", "is_open", "outer", "task")

    def __init__(self, context: Context) -> None:
        self.context = context
        self.is_open = False
        self.outer = _innermost_shield.get()

    def __enter__(self) -> None:
        self.task = asyncio._get_running_loop() and asyncio.current_task()
        self.context._shields.append(self.task)
        self.is_open = True
        _innermost_shield.set(self)

    def __exit__(self, *exception: object) -> None:
        context, self.is_open = self.context, False
        _innermost_shield.set(self.outer)
        context._shields.remove(self.task)
        del self.task  # The task's variables hold this shield.
        if context._stop_reason and not context._shields:
            context._wake_sleepers()
            if context._interrupter:
                context._interrupter.on_unshielded()


_sleepers: dict[SimpleQueue[None], Context] = {}
_innermost_shield: ContextVar[_Shield | None] = ContextVar("sluicegate_shield", default=None)

current_step: ContextVar[str | None] = ContextVar("sluicegate_step", default=None)
current_context: ContextVar[Context | None] = ContextVar("sluicegate_context", default=None)
current_try: ContextVar[TimedTry | None] = ContextVar("sluicegate_try", default=None)
current_meter: ContextVar[StepMeter | None] = ContextVar("sluicegate_meter", default=None)


def _note_used(quota: str, units: float) -> None:
    if (meter := current_meter.get()) is None:
        raise InvalidCall(
            f"ctx.used was called outside a step that uses a quota: give the function"
            f" @step(uses={{{quota!r}: ...}}), and call it with ctx.step"
        )
    meter.add(quota, units)


@functools.cache
def advise(kind: str, advice: str) -> None:
    """Logs each piece of advice once for a kind."""
    logging.getLogger("sluicegate").warning("in the handler %r, %s", kind, advice)


@functools.cache
def label_log_records() -> None:
    """Give every log record the id, kind and attempt of the task that made it, and keep it."""
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        context = current_context.get()
        # The names have a prefix, because logging raises when a caller's `extra` repeats one.
        record.sluicegate_id = context and context.id
        record.sluicegate_kind = context and context.kind
        record.sluicegate_attempt = context and context.attempt
        if context and context._run:
            context._recent_logs().add(record)
        return record

    logging.setLogRecordFactory(make_labelled_record)
