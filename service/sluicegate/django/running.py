"""Runs a Django task as a handler, with its signals, and cleans up as a request does."""

import inspect
from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypedDict, cast

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.core.cache import caches
from django.tasks import TaskContext, signals
from django.tasks.exceptions import TaskResultDoesNotExist
from msgspec import Meta

import sluicegate
from sluicegate import Attempt, Context, DoNotRetry, Hooks, InvalidRequest, Retry, Unavailable
from sluicegate.django import options, results
from sluicegate.django.declarations import AnyTask
from sluicegate.django.results import Result

MAX_EXCEPTIONS = 100
# A decorator may change its function's arguments. One like `transaction.atomic` is known not to.
_PASSES_THROUGH = ContextDecorator()(print).__code__


class Runner(Hooks):
    """Starts and ends the runs of one backend's tasks."""

    def __init__(self, sender: type, describe: Callable[[str | sluicegate.Task], Result]) -> None:
        self._sender = sender
        self._describe = describe
        self.keeps_exceptions = True
        self._exceptions: dict[tuple[str, int], Exception] = {}

    def call(self, ctx: Context) -> Any:
        try:
            result, args = self._start(ctx)
            return _stored(result, result.task.call(*args, **result.kwargs))
        except Exception as error:
            self._keep(ctx, error)
            raise
        finally:
            with ctx.shield():
                _clean_up()

    async def acall(self, ctx: Context) -> Any:
        # As in an async view, the task's ORM calls share one thread that no other task uses.
        async with ThreadSensitiveContext():  # type: ignore[no-untyped-call,unused-ignore]
            try:
                result, args = await sync_to_async(self._start)(ctx)
                return _stored(result, await result.task.acall(*args, **result.kwargs))
            except Exception as error:
                self._keep(ctx, error)
                raise
            finally:
                with ctx.shield():
                    await sync_to_async(_clean_up)(is_last=True)

    def ended(self, task: sluicegate.Task, attempt: Attempt) -> None:
        """Sends `task_finished` only once the ending is stored, so a receiver can read it."""
        exception = self._exceptions.pop((task.id, attempt.number), None)
        if not (task.done and attempt.number == task.attempt):
            return
        try:
            db.close_old_connections()
            result = self._describe(task)
            try:
                if exception is not None:
                    raise exception  # Receivers, Django's logger among them, read `sys.exc_info`.
            except Exception:
                signals.task_finished.send_robust(self._sender, task_result=result)
            else:
                signals.task_finished.send_robust(self._sender, task_result=result)
        except TaskResultDoesNotExist:
            pass  # The task is not Django's: its handler was declared on the service itself.
        finally:
            _clean_up()

    def _start(self, ctx: Context) -> tuple[Result, list[Any]]:
        db.close_old_connections()
        try:
            result = self._describe(ctx.id)
        except Unavailable as error:  # The function has not run, so no retry is used.
            raise Retry(counts=False) from error
        signals.task_started.send_robust(self._sender, task_result=result)
        context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
        return result, [*context, *result.args]

    def _keep(self, ctx: Context, error: Exception) -> None:
        if len(self._exceptions) >= MAX_EXCEPTIONS:  # `ended` is not called for every attempt.
            self._exceptions.clear()
        if self.keeps_exceptions:
            self._exceptions[ctx.id, ctx.attempt] = error


class Parameters(NamedTuple):
    """The arguments that a task's function can take. `None` is any."""

    most: int | None = None
    names: tuple[str, ...] | None = None
    by_position: tuple[str, ...] = ()
    required: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: AnyTask) -> "Parameters":
        """Reads the code, because `inspect.signature` evaluates annotations that may not exist."""
        function: Any = inspect.unwrap(
            task.func, stop=lambda each: getattr(each, "__code__", None) is not _PASSES_THROUGH
        )
        if not inspect.isfunction(function):
            return cls()
        code = function.__code__
        first, end = int(task.takes_context), code.co_argcount
        every = code.co_varnames[: end + code.co_kwonlyargcount]
        return cls(
            None if code.co_flags & inspect.CO_VARARGS else end - first,
            None if code.co_flags & inspect.CO_VARKEYWORDS else every[first:],
            every[first:end],
            every[first : max(end - len(function.__defaults__ or ()), 0)]
            + tuple(name for name in every[end:] if name not in (function.__kwdefaults__ or ())),
        )


class _WithSignature:
    """Gives a handler the signature of its Django function, to check arguments against."""

    parameters: Parameters

    def __check__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = self.parameters.by_position[: len(args)]
        for name in self.parameters.required:
            if name not in given and name not in kwargs:
                raise InvalidRequest(f"input.kwargs.{name}: is required", f"input.kwargs.{name}")

    @property
    def __signature__(self) -> inspect.Signature:
        most, names = self.parameters.most, self.parameters.names
        args: Any = Annotated[list[Any], Meta(max_length=most)]
        keys = dict.fromkeys(names or (), Any)
        kwargs = (
            dict[str, Any] if names is None else cast(Any, TypedDict)("Kwargs", keys, total=False)
        )
        signature = inspect.signature(self.__call__)  # type: ignore[operator]
        ctx, *inputs = signature.parameters.values()
        typed = [
            old.replace(annotation=new) for old, new in zip(inputs, (args, kwargs), strict=True)
        ]
        return signature.replace(parameters=[ctx, *typed])


@dataclass(frozen=True)
class SyncHandler(_WithSignature):
    """`args` and `kwargs` only declare the input's shape. The runner reads the stored task."""

    runner: Runner
    reduce: Callable[[], tuple[Any, ...]]  # Tells pickle how a worker process rebuilds the handler.
    parameters: Parameters

    def __call__(self, ctx: Context, args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        return self.runner.call(ctx)

    def __reduce__(self) -> tuple[Any, ...]:
        function, arguments = self.reduce()
        return function, (*arguments, self.parameters)


@dataclass(frozen=True)
class AsyncHandler(_WithSignature):
    runner: Runner
    parameters: Parameters

    async def __call__(
        self,
        ctx: Context,
        args: list[Any] = [],  # noqa: B006
        kwargs: dict[str, Any] = {},  # noqa: B006
    ) -> Any:
        return await self.runner.acall(ctx)


def _stored(result: Result, value: Any) -> Any:
    try:
        return results.as_json(value)
    except (TypeError, ValueError) as error:
        if getattr(result.task, "retries", None):  # A retry would repeat work that is done.
            raise DoNotRetry(f"the result is not JSON: {error}") from error
        raise


def _clean_up(*, is_last: bool = False) -> None:
    """`is_last` says that the thread is about to end, and so cannot keep a connection."""
    for connection in db.connections.all(initialized_only=True):
        if connection.in_atomic_block:  # The thread's next task must not inherit the block.
            connection.close()
            del db.connections[connection.alias]
    db.reset_queries()
    if is_last or options.is_testing():  # A test database cannot be dropped while it is in use.
        db.connections.close_all()
    else:
        db.close_old_connections()
    caches.close_all()
