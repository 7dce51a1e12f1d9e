"""Interrupts a handler that is a coroutine: once, and only while no shield is open."""

import asyncio
from collections.abc import Callable
from typing import Any

from sluicegate.common.threads import tell
from sluicegate.context import Context


class Cancellation:
    """The `Interrupter` of a context whose handler runs in `task`."""

    def __init__(self, task: asyncio.Task[Any], context: Context) -> None:
        self._task = task
        self._context = context
        self._is_due = True
        self._after_shields: Callable[[], object] | None = None

    def deliver(self) -> None:
        """Call it on the loop, while the task is suspended."""
        if self._context._shields:
            return
        if self._is_due:
            self._is_due = False
            self._task.cancel()
        if callback := self._after_shields:
            self._after_shields = self._context._interrupter = None  # Both are reference cycles.
            callback()

    def after_shields(self, callback: Callable[[], object]) -> None:
        """A cancelled `gather` returns with its first child, while others may still clean up."""
        self._is_due = False
        self._after_shields = callback
        self.deliver()

    def on_unshielded(self) -> None:
        # A cancel from inside the task would strike its next await, even one in another shield.
        tell(self._task.get_loop(), self.deliver)

    def on_raised(self) -> None:
        if asyncio._get_running_loop() and asyncio.current_task() is self._task:
            self._is_due = False  # The handler has had its interruption, and is now cleaning up.
