"""Runs a Django task as a handler, with its signals, and cleans up as a request does."""

import inspect
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.core.cache import caches
from django.tasks import TaskContext, signals
from django.tasks.exceptions import TaskResultDoesNotExist

import sluicegate
from sluicegate import Context, DoNotRetry, Hooks, Retry, TaskFailed, TaskState, Unavailable
from sluicegate.django import options, results
from sluicegate.django.declarations import AnyTask
from sluicegate.django.results import Result
from sluicegate.django.signatures import WithSignature
from sluicegate.handlers.foreign import wrap_step

MAX_EXCEPTIONS = 100


class Describe(Protocol):
    def __call__(self, id_or_task: str | sluicegate.Task, worker: str | None = None) -> Result: ...


class Runner(Hooks):
    """Starts and ends the runs of one backend's tasks."""

    def __init__(self, sender: type, describe: Describe) -> None:
        self._sender = sender
        self._describe = describe
        self.node: str | None = None  # In a worker process, the name of the node that started it.
        # By task: the attempt and the exception of its last failure here, for `task_finished`.
        self._exceptions: dict[str, tuple[int, BaseException]] = {}

    def call(self, ctx: Context) -> Any:
        try:
            with self._running(ctx, threading.get_ident()):
                result, args = self._start(ctx)
                return _stored(result, result.task.call(*args, **result.kwargs))
        finally:
            with ctx.shield():
                _clean_up()

    async def acall(self, ctx: Context) -> Any:
        # As in an async view, the task's ORM calls share one thread that no other task uses.
        async with ThreadSensitiveContext():  # type: ignore[no-untyped-call,unused-ignore]
            try:
                with self._running(ctx, None):
                    result, args = await sync_to_async(self._start)(ctx)
                    return _stored(result, await result.task.acall(*args, **result.kwargs))
            finally:
                with ctx.shield():
                    await sync_to_async(_clean_up)(closes_all=True)

    def done(self, task: sluicegate.Task) -> None:
        attempt, exception = self._exceptions.pop(task.id, (None, None))
        try:
            db.close_old_connections()
            result = self._describe(task)
            send = partial(signals.task_finished.send_robust, self._sender, task_result=result)
            if task.state is not TaskState.FAILED:
                send()
                return
            if exception is None or attempt != task.attempt:
                # Another process raised it, or nothing did, as when the task timed out or expired.
                exception = TaskFailed(task)
                exception.add_note(result.errors[-1].traceback.rstrip())
            try:
                raise exception  # Receivers, Django's logger among them, read `sys.exc_info`.
            except BaseException:
                send()
        except TaskResultDoesNotExist:
            pass  # The task is not Django's: its handler was declared on the service itself.
        finally:
            _clean_up()

    def _start(self, ctx: Context) -> tuple[Result, list[Any]]:
        db.close_old_connections()
        try:
            result = self._describe(ctx.id, self.node or process_name())
        except Unavailable as error:  # The function has not run, so no retry is used.
            raise Retry(counts=False) from error
        signals.task_started.send_robust(self._sender, task_result=result)
        context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
        return result, [*context, *result.args]

    @contextmanager
    def _running(self, ctx: Context, own_thread: int | None) -> Iterator[None]:
        wrap_step.set(partial(_with_clean_connections, own_thread))
        try:
            yield
        except BaseException as error:
            if not (self.node or ctx.cancelled):
                if len(self._exceptions) >= MAX_EXCEPTIONS:  # Their `done` ran on other nodes.
                    self._exceptions.clear()
                self._exceptions[ctx.id] = ctx.attempt, error
            raise


@dataclass(frozen=True)
class SyncHandler(WithSignature):
    """`args` and `kwargs` only declare the input's shape. The runner reads the stored task."""

    task: AnyTask
    runner: Runner
    reduce: Callable[[], tuple[Any, ...]]  # Tells pickle how a worker process finds the handler.

    def __call__(self, ctx: Context, args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        return self.runner.call(ctx)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduce()


@dataclass(frozen=True)
class AsyncHandler(WithSignature):
    task: AnyTask
    runner: Runner

    async def __call__(
        self,
        ctx: Context,
        args: list[Any] = [],  # noqa: B006
        kwargs: dict[str, Any] = {},  # noqa: B006
    ) -> Any:
        return await self.runner.acall(ctx)


def process_name() -> str:
    """The name of a node that runs in this process."""
    return f"{socket.gethostname()}:{os.getpid()}"


def _stored(result: Result, value: Any) -> Any:
    try:
        return results.as_json(value)
    except (TypeError, ValueError) as error:
        if getattr(result.task, "retries", None):  # A retry would repeat work that is done.
            raise DoNotRetry(f"the result is not JSON: {error}") from error
        raise


def _with_clean_connections(own_thread: int | None, step: Callable[[], Any]) -> Callable[[], Any]:
    """One try of a step, which leaves no broken connection to the next try or to another task."""

    async def in_the_task() -> Any:
        try:
            return await step()
        except Exception:
            await sync_to_async(_close_broken)()
            raise

    def in_a_thread() -> Any:
        if threading.get_ident() == own_thread:  # The task may have a cursor open, as in a loop.
            try:
                return step()
            except Exception:
                _close_broken()
                raise
        db.close_old_connections()
        try:
            return step()
        finally:
            _clean_up(closes_all=True)

    return in_the_task if inspect.iscoroutinefunction(step) else in_a_thread


def _close_broken() -> None:
    for connection in db.connections.all(initialized_only=True):
        if connection.connection is not None and not connection.in_atomic_block:
            with suppress(db.Error):
                if not connection.is_usable():
                    connection.close()


def _clean_up(*, closes_all: bool = False) -> None:
    """`closes_all` is for a thread that is about to end, or that only a step has borrowed."""
    for connection in db.connections.all(initialized_only=True):
        if connection.in_atomic_block:  # The thread's next task must not inherit the block.
            connection.close()
            del db.connections[connection.alias]
    db.reset_queries()
    if closes_all or options.is_testing():  # A test database cannot be dropped while it is in use.
        db.connections.close_all()
    else:
        db.close_old_connections()
    caches.close_all()
