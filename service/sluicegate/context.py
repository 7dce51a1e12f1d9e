"""The handler's view of its own attempt."""

import asyncio
import functools
import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sluicegate.common.text import storable_text
from sluicegate.tasks import Progress, TaskId

MAX_PROGRESS_MESSAGE = 500


class Context:
    """Passed to a handler that has a parameter of this type."""

    __slots__ = (
        "_cancelled",
        "_on_progress",
        "_progress",
        "_progress_is_new",
        "_wakeup",
        "attempt",
        "id",
        "kind",
        "state",
    )

    def __init__(
        self,
        id: TaskId,
        kind: str,
        attempt: int,
        state: Any,
        on_progress: Callable[[], object],
    ) -> None:
        self.id = id
        self.kind = kind
        self.attempt = attempt
        self.state = state
        self._on_progress = on_progress
        self._progress: tuple[float, str | None] = (0.0, None)
        self._progress_is_new = False
        self._cancelled = False
        self._wakeup: threading.Event | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the handler has been asked to stop: by a cancel, a timeout or a shutdown."""
        return self._cancelled

    def raise_if_cancelled(self) -> None:
        """Raise `asyncio.CancelledError` if the handler has been asked to stop."""
        if self._cancelled:
            raise asyncio.CancelledError

    def sleep(self, seconds: float) -> None:
        """`time.sleep` for a plain `def` handler, which a cancel interrupts."""
        wakeup = self._wakeup = self._wakeup or threading.Event()
        # `_cancel` sets the flag before it looks for the event, so one of the two is seen.
        self.raise_if_cancelled()
        wakeup.wait(seconds)
        self.raise_if_cancelled()

    def progress(self, fraction: float, message: str | None = None) -> None:
        """Report how far the work is, from 0 to 1. The latest report wins; none waits."""
        fraction = float(fraction)
        if not -1e-6 <= fraction <= 1 + 1e-6:  # sums of floats overshoot a little
            raise ValueError(f"progress is a fraction from 0 to 1, not {fraction}")
        self._progress = (fraction, None if message is None else str(message))
        if not self._progress_is_new:
            self._progress_is_new = True
            self._on_progress()

    def _take_progress(self) -> Progress | None:
        if not self._progress_is_new:
            return None
        self._progress_is_new = False  # first, so a report from another thread is never missed
        fraction, message = self._progress
        return Progress(
            min(max(fraction, 0.0), 1.0), message and storable_text(message, MAX_PROGRESS_MESSAGE)
        )

    def _cancel(self) -> None:
        self._cancelled = True
        if self._wakeup is not None:
            self._wakeup.set()


current_context: ContextVar[Context | None] = ContextVar("sluicegate_context", default=None)


@functools.cache
def label_log_records() -> None:
    """Give every log record the id, kind and attempt of the task that made it."""
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        context = current_context.get()
        # Prefixed, because logging raises when a caller's `extra` repeats an attribute.
        record.sluicegate_id = context and context.id
        record.sluicegate_kind = context and context.kind
        record.sluicegate_attempt = context and context.attempt
        return record

    logging.setLogRecordFactory(make_labelled_record)
