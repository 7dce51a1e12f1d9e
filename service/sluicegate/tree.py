"""The durable calls of a `Context`: steps, children, undos, signals, delays and output.

A handler runs from the top each time that it wakes, and a call whose name is recorded returns what
was recorded. These classes give the calls their types. `durable/calls.py` carries them out.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from msgspec import UNSET

from sluicegate.errors import InvalidCall, TaskCancelled, TaskFailed
from sluicegate.models.records import RecordKey
from sluicegate.models.tasks import Call, ChildOptions, Duration, Task, TaskId

if TYPE_CHECKING:
    from sluicegate.handler_types import Async, TakesNone, TakesOne

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

CALLS_BETWEEN_SWEEPS = 1000


class Durable(Protocol):
    """Carries the calls out. `block` runs one of the others in a thread that cannot `await`."""

    def block(self, call: Callable[[Any], Coroutine[Any, Any, R]]) -> R: ...
    async def step(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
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
    async def delay(self, name: str, duration: Duration) -> None: ...
    async def emit(self, value: Any) -> None: ...
    async def submit(
        self, kinds: str, digest: str, send: Callable[[], Awaitable[tuple[str, bool]]]
    ) -> tuple[str, RecordKey | None]: ...


class Child(Generic[R]):
    """A task that `ctx.spawn` started. Its parent does not end before it does."""

    def __init__(self, durable: Durable, name: str, id: TaskId) -> None:
        self._durable, self._name = durable, name
        self.id = id

    async def result(self) -> R:
        """Wait for it, holding no worker. Raises `TaskFailed` or `TaskCancelled`."""
        result: R = await self._durable.result(self._name)
        return result

    async def cancel(self) -> Task:
        """Cancel it, and return it once it has ended and been cleaned up."""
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


def _not_started(calls: list[Coroutine[Any, Any, Any]]) -> list[Coroutine[Any, Any, Any]]:
    return [each for each in calls if inspect.getcoroutinestate(each) == inspect.CORO_CREATED]


def _must_be_awaited(method: F) -> F:
    @functools.wraps(method)
    def make_call(self: "DurableCalls", /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = method(self, *args, **kwargs)
        except TypeError as error:
            raise InvalidCall(f"{error}; several inputs go in call(handler, ...)") from None
        calls = self._calls_made = self._calls_made or []
        calls.append(call)
        if len(calls) % CALLS_BETWEEN_SWEEPS == 0:
            calls[:] = _not_started(calls)
        return call

    return cast(F, make_call)


class DurableCalls(ABC):
    __slots__ = ("_calls_made",)

    _calls_made: list[Coroutine[Any, Any, Any]] | None

    @abstractmethod
    def _durable(self) -> Durable: ...

    def _check_all_awaited(self) -> None:
        """A handler that forgot an `await` has skipped the call, so it must not succeed."""
        skipped = _not_started(self._calls_made or [])
        for call in skipped:
            call.close()
        if skipped:
            name = getattr(skipped[0], "__name__", "")
            raise InvalidCall(
                f"ctx.{name} was called but not awaited: write `await ctx.{name}(...)` or, in a"
                f" plain def, `ctx.blocking.{name}(...)`"
            )

    @property
    def blocking(self) -> "BlockingCalls":
        """The same durable calls, for a plain `def` or `process=True` handler."""
        return BlockingCalls(self._durable())

    @overload
    async def step(self, name: str, function: Call[R], /) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @_must_be_awaited
    async def step(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call any function, store its result, and return that as the function's return type.

        Once the result is stored, the function never runs again. If it raises, that is stored too,
        and raised as `StepFailed`. A blocking function runs in a thread, which a cancel waits for.
        """
        return await self._durable().step(name, function, args, kwargs)

    @overload
    async def spawn(
        self, name: str, handler: Call[R], /, **options: Unpack[ChildOptions]
    ) -> Child[R]: ...
    @overload
    async def spawn(
        self, name: str, handler: str, input: Any = ..., /, **options: Unpack[ChildOptions]
    ) -> Child[Any]: ...
    @overload
    async def spawn(
        self, name: str, handler: "TakesNone[Async[R]]", /, **options: Unpack[ChildOptions]
    ) -> Child[R]: ...
    @overload
    async def spawn(
        self, name: str, handler: "TakesNone[R]", /, **options: Unpack[ChildOptions]
    ) -> Child[R]: ...
    @overload
    async def spawn(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        input: T,
        /,
        **options: Unpack[ChildOptions],
    ) -> Child[R]: ...
    @overload
    async def spawn(
        self, name: str, handler: "TakesOne[T, R]", input: T, /, **options: Unpack[ChildOptions]
    ) -> Child[R]: ...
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
        handler: str,
        inputs: Iterable[Any],
        /,
        *,
        return_errors: bool = False,
        **options: Unpack[ChildOptions],
    ) -> list[Any]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, R]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
    @overload
    async def map(
        self,
        name: str,
        handler: "TakesOne[T, R]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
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
    async def add_undo(self, name: str, handler: "Call[Any] | TakesNone[Any]", /) -> None: ...
    @overload
    async def add_undo(self, name: str, handler: str, input: Any = ..., /) -> None: ...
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


class BlockingCalls:
    """`ctx.blocking`. Each method is described under its name in `DurableCalls`."""

    def __init__(self, durable: Durable) -> None:
        self._durable = durable

    @overload
    def step(self, name: str, function: Call[R], /) -> R: ...
    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def step(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def step(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._durable.block(lambda calls: calls.step(name, function, args, kwargs))

    @overload
    def spawn(
        self, name: str, handler: Call[R], /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[R]: ...
    @overload
    def spawn(
        self, name: str, handler: str, input: Any = ..., /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[Any]: ...
    @overload
    def spawn(
        self, name: str, handler: "TakesNone[Async[R]]", /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[R]: ...
    @overload
    def spawn(
        self, name: str, handler: "TakesNone[R]", /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[R]: ...
    @overload
    def spawn(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        input: T,
        /,
        **options: Unpack[ChildOptions],
    ) -> BlockingChild[R]: ...
    @overload
    def spawn(
        self, name: str, handler: "TakesOne[T, R]", input: T, /, **options: Unpack[ChildOptions]
    ) -> BlockingChild[R]: ...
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
        handler: str,
        inputs: Iterable[Any],
        /,
        *,
        return_errors: bool = False,
        **options: Unpack[ChildOptions],
    ) -> list[Any]: ...
    @overload
    def map(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    def map(
        self,
        name: str,
        handler: "TakesOne[T, R]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[R]: ...
    @overload
    def map(
        self,
        name: str,
        handler: "TakesOne[T, Async[R]]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
    @overload
    def map(
        self,
        name: str,
        handler: "TakesOne[T, R]",
        inputs: Iterable[T],
        /,
        *,
        return_errors: bool,
        **options: Unpack[ChildOptions],
    ) -> list[R | TaskFailed | TaskCancelled]: ...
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
    def add_undo(self, name: str, handler: "Call[Any] | TakesNone[Any]", /) -> None: ...
    @overload
    def add_undo(self, name: str, handler: str, input: Any = ..., /) -> None: ...
    @overload
    def add_undo(self, name: str, handler: "TakesOne[T, Any]", input: T, /) -> None: ...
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


def _pairs(handler: Any, inputs: Any) -> list[tuple[Any, Any]]:
    if inputs is UNSET:
        return [(each, UNSET) for each in handler]
    return [(handler, each) for each in inputs]
