"""Interrupts a handler that is a coroutine, without cutting a shield or a cleanup short.

`Task.cancel` strikes at any `await`, even one in a `finally` block. Checking first is not enough:
asyncio passes a cancel from task to task over several iterations of the loop, and a task may enter
its cleanup in between. So once a stop begins, the `cancel` method of each of the handler's tasks is
replaced by a guard. The guard holds a cancel back while that task is in a shield or a cleanup, and
tries again each time that the task has run. After `kill_after`, a cleanup no longer holds it back.
"""

import asyncio
from contextvars import Context as Variables
from functools import partial

from sluicegate.context import Context
from sluicegate.durable.branches import Branch, Branches
from sluicegate.runtime import interpreter
from sluicegate.runtime.threads import call_on_loop


class Cancellation:
    """The `Interrupter` of a context whose handler runs in `main`."""

    def __init__(
        self, main: Branch, branches: Branches, context: Context, kill_after: float
    ) -> None:
        self._main = main
        self._branches = branches
        self._context = context
        self._loop = branches.loop
        self._is_due = True
        self._is_delivering = False
        self._suspended: set[Branch] = set()
        self._deadline: asyncio.TimerHandle | None = self._loop.call_later(
            kill_after, self._cut, context=Variables()
        )
        self._changed = asyncio.Event()
        branches.on_activity.append(self._on_activity)

    def deliver(self) -> None:
        """Call it on the loop, while the handler's tasks are suspended."""
        self._changed.set()
        if not self._is_due or self._context._shields:
            return
        self._is_due = False
        branches = list(self._branches.live.values())
        for branch in branches:
            branch.is_guarded = True
            branch.task.cancel = partial(self._cancel, branch)  # type: ignore[method-assign]
        # `Suspended` is no cancel, so asyncio would not pass it on to the other branches.
        if self._context.stop_reason == "wait":
            waiting = [each for each in branches if each.call or self._branches.awaited_by(each)]
            targets = [each for each in reversed(waiting) if not each.is_in_step]
        else:
            targets = []
        for branch in (*targets, self._main):
            self._deliver_to(branch)

    async def until_unwound(self) -> None:
        """A cancelled `gather` returns with its first child, while others may still clean up."""
        self._is_due = False
        while self._context._shields or any(
            each.is_cancel_due or task.cancelling()
            for task, each in self._branches.live.items()
            if each is not self._main and each.is_guarded
        ):
            self._changed.clear()
            await self._changed.wait()
        if self._deadline:
            self._deadline.cancel()
        self._context._interrupter = None  # The context would make a reference cycle with this.

    def on_unshielded(self) -> None:
        # A cancel from inside the task would strike its next await, even one in another shield.
        call_on_loop(self._loop, self.deliver)

    def on_raised(self) -> None:
        if asyncio._get_running_loop() is self._loop and (branch := self._branches.current):
            # The context is raising the interruption in this branch, so no cancel is owed.
            branch.is_cancel_due = False
            self._is_due = self._is_due and branch is not self._main

    def _deliver_to(self, branch: Branch) -> None:
        if branch.branches:
            self._is_delivering = True
            try:
                self._cancel(branch)
            finally:
                self._is_delivering = False

    def _cancel(self, branch: Branch, msg: object = None) -> bool:
        task = branch.task
        # A cancel from a loop callback is the handler's own timeout, and may end a cleanup.
        if not task.done() and (self._is_delivering or asyncio.current_task() not in (None, task)):
            if branch in self._suspended:
                return True
            frames, is_waiting = interpreter.frames_of(branch.coroutine), self._is_waiting(branch)
            is_cleaning_up = interpreter.is_cleaning_up(frames, is_waiting=is_waiting)
            branch.is_cancel_due = task in self._context._shields or (
                is_cleaning_up and self._deadline is not None
            )
            if branch.is_cancel_due:
                return True
            self._context._was_cut |= is_cleaning_up or (
                not is_waiting and interpreter.is_recovering(frames)
            )
            if self._context.stop_reason == "wait":
                self._suspended.add(branch)
                branch.is_suspension_due = True
        return type(task).cancel(task, msg)

    def _is_waiting(self, branch: Branch) -> bool:
        """Whether a branch is in a durable wait, or awaits one that is, as through `gather`."""
        if self._context.stop_reason == "wait":
            return True
        found = [branch]
        seen = {branch}
        for each in found:
            if interpreter.is_in_durable_wait(interpreter.frames_of(each.coroutine)):
                return True
            awaited = set(self._branches.awaited_by(each, or_some=True) or ()) - seen
            found += awaited
            seen |= awaited
        return False

    def _on_activity(self, branch: Branch | None) -> None:
        self._changed.set()
        if branch and branch.is_cancel_due:
            self._loop.call_soon(self._deliver_if_due, branch)

    def _deliver_if_due(self, branch: Branch) -> None:
        if branch.is_cancel_due:
            self._deliver_to(branch)

    def _cut(self) -> None:
        self._deadline = None
        for branch in list(self._branches.live.values()):
            self._deliver_if_due(branch)
