"""The handler's view of its own attempt."""

import asyncio
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, Literal, Protocol, TypeAlias

import msgspec

from sluicegate.errors import InvalidCall, Suspended
from sluicegate.models.tasks import Progress, TaskId
from sluicegate.models.text import storable_text
from sluicegate.runtime import forks, interpreter
from sluicegate.tree import Durable, DurableCalls

MAX_PROGRESS_MESSAGE = 500

StopReason: TypeAlias = Literal["cancelled", "timeout", "shutdown", "lost", "wait"]


class Interrupter(Protocol):
    """Raises `CancelledError` in a handler that does not look for it: a coroutine or a process."""

    def on_unshielded(self) -> None:
        """The last open shield has closed. Any thread may call this."""

    def on_raised(self) -> None:
        """The context is about to raise `CancelledError` itself, in the calling task or thread."""


class Running(Protocol):
    """The run that a context belongs to, until its handler has ended."""

    @property
    def has_branches(self) -> bool:
        """Whether a task that the handler started is still running."""

    def durable(self) -> Durable: ...

    def branches_on(self, loop: object) -> Any:
        """Its `Branches`, if the handler is a coroutine on this loop."""


class Context(DurableCalls):
    """Passed to a handler that has a parameter of this type."""

    __slots__ = (
        "_cleanup_ends_at",
        "_generation",
        "_interrupter",
        "_meta",
        "_on_progress",
        "_progress",
        "_run",
        "_shields",
        "_stop_reason",
        "_thread",
        "_was_cut",
        "attempt",
        "group",
        "id",
        "kind",
        "state",
    )

    # These are set with `_stop_reason`, so most tasks never set them.
    _interrupter: Interrupter | None
    _cleanup_ends_at: float
    _was_cut: bool  # An interruption had to strike inside a cleanup.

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
        self._thread = 0  # That of a plain def.
        self._calls_made = None
        self._meta: str | dict[str, str] | None = meta
        self._progress: _Report | None = None
        # The task of each open shield. Threads and signal handlers share a list with no lock.
        self._shields: list[object] = []
        self._stop_reason: StopReason | None = None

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
            if interpreter.is_cleaning_up(interpreter.stack_of(sys._getframe(1))):
                if time.monotonic() < self._cleanup_ends_at:
                    return
                self._was_cut = True
            if self._interrupter:
                self._interrupter.on_raised()
            raise Suspended if self._stop_reason == "wait" else asyncio.CancelledError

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
        _sleepers[wakeups] = self  # This comes before the check, so no interruption is missed.
        try:
            self.raise_if_cancelled()
            while (left := deadline - time.monotonic()) > 0:
                if self._stop_reason and not self._shields:  # This is a cleanup, which may be cut.
                    left = min(left, max(self._cleanup_ends_at - time.monotonic(), 0))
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

    def _take_progress(self) -> Progress | None:
        report = self._progress
        if report is None or not report.is_new:
            return None
        report.is_new = False  # This comes first, so a report from another thread is never missed.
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

current_context: ContextVar[Context | None] = ContextVar("sluicegate_context", default=None)


@functools.cache
def advise(kind: str, advice: str) -> None:
    """Logs each piece of advice once for a kind."""
    logging.getLogger("sluicegate").warning("in the handler %r, %s", kind, advice)


@functools.cache
def label_log_records() -> None:
    """Give every log record the id, kind and attempt of the task that made it."""
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        context = current_context.get()
        # The names have a prefix, because logging raises when a caller's `extra` repeats one.
        record.sluicegate_id = context and context.id
        record.sluicegate_kind = context and context.kind
        record.sluicegate_attempt = context and context.attempt
        return record

    logging.setLogRecordFactory(make_labelled_record)
