"""Calls a handler with its stored input. Whatever the user's code raises becomes an `Ending`."""

import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import Context as Variables
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

from sluicegate.context import Context, current_context
from sluicegate.durable.order import QUIET_ITERATIONS
from sluicegate.errors import InvalidRequest
from sluicegate.handlers.endings import NOT_STARTED, Ending, held, raised, refused
from sluicegate.handlers.signature import Signature
from sluicegate.hooks import Hooks
from sluicegate.models.tasks import TaskId
from sluicegate.runtime import forks
from sluicegate.runtime.streams import flush_streams
from sluicegate.values import payloads

_NO_HOOKS = nullcontext()


class Claimed(Protocol):
    """What a run needs to know of its task. `input` and `meta` are JSON."""

    @property
    def id(self) -> TaskId: ...
    @property
    def input(self) -> str: ...
    @property
    def is_named(self) -> int: ...
    @property
    def meta(self) -> str | None: ...
    @property
    def group(self) -> str | None: ...
    @property
    def attempt(self) -> int: ...
    @property
    def has_journal(self) -> int: ...


class Unfinished(NamedTuple):
    """A plain `def` returned an awaitable, which is to run with the variables that it set."""

    awaitable: Awaitable[Any]
    variables: Variables


async def call_async(
    signature: Signature,
    text: str,
    is_named: bool,
    context: Context,
    hooks: Sequence[Hooks],
    awaitable: Awaitable[Any] | None = None,
) -> Ending:
    """With an `awaitable`, the handler has been called already, and this finishes it."""
    current_context.set(context)
    generation = forks.generation
    try:
        if awaitable is None:
            try:
                value = signature.read_input(text, is_named)
            except InvalidRequest as error:
                return _unreadable(error)
        with _running(hooks, context) if hooks else _NO_HOOKS:
            result = await (signature.call(value, context) if awaitable is None else awaitable)
            while result is not None and _is_awaitable(result):
                result = await result
            if generation != forks.generation:
                _leave_fork(None)
            if context._run and context._run.has_branches:
                for _ in range(QUIET_ITERATIONS):  # A task that was never awaited may start a step.
                    await asyncio.sleep(0)
            if context._calls_made:
                context._check_all_awaited()
            return Ending("finished", signature.write_result(result))
    except BaseException as error:  # SystemExit too fails this task and no other.
        return _failed(error, context, generation)


def call_blocking(
    signature: Signature,
    text: str,
    is_named: bool,
    context: Context,
    hooks: Sequence[Hooks],
    call: Callable[[Any, Context], Any] | None = None,
) -> Ending | Unfinished:
    """`call` stands in for `signature.call`."""
    current_context.set(context)
    generation, context._thread = forks.generation, threading.get_ident()
    try:
        try:
            value = signature.read_input(text, is_named)
        except InvalidRequest as error:
            return _unreadable(error)
        if context._stop_reason:
            return NOT_STARTED
        with _running(hooks, context) if hooks else _NO_HOOKS:
            result = (call or signature.call)(value, context)
            if generation != forks.generation:
                _leave_fork(None)
            if result is None or not _is_awaitable(result):
                if context._calls_made:
                    context._check_all_awaited()
                return Ending("finished", signature.write_result(result))
        return Unfinished(result, copy_context())  # The hooks are entered again where it runs.
    except BaseException as error:
        return _failed(error, context, generation)


def _running(hooks: Sequence[Hooks], context: Context) -> AbstractContextManager[object, None]:
    """Enters each hook's `running`. The caller leaves them, the last first."""
    generation = forks.generation

    def leave(manager: AbstractContextManager[object], *exception: Any) -> None:
        if generation == forks.generation:  # A child that the handler forked is no part of the run.
            manager.__exit__(*exception)  # The answer is dropped, so a hook suppresses nothing.

    stack: ExitStack[None] = ExitStack()
    with stack:
        for each in hooks:
            manager = each.running(context)
            manager.__enter__()
            stack.push(partial(leave, manager))
        return stack.pop_all()


def _is_awaitable(value: object) -> bool:
    return hasattr(value, "__await__") and inspect.isawaitable(value)  # The first test is faster.


def _unreadable(error: InvalidRequest) -> Ending:
    return held(
        f"the stored input does not fit this code ({error}): deploy code that takes it, retry the"
        " task with another input, or cancel it",
        "not_started",
    )


def _failed(error: BaseException, context: Context, generation: int) -> Ending:
    if generation != forks.generation:
        _leave_fork(error)
    if isinstance(error, payloads.Unencodable):
        return refused(
            "InvalidResult", f"the handler's result cannot be stored: {error}", "finished"
        )
    return raised(error, context)


def _leave_fork(error: BaseException | None) -> NoReturn:
    """A child of `os.fork` has left the handler. It exits, or it would go on as a second worker."""
    code = 1 if error else 0
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = (error.code or 0) % 256
        elif error:
            traceback.print_exception(error, file=sys.stderr)
        flush_streams()
    finally:
        os._exit(code)
