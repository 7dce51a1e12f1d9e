"""One claim on its way through a handler: in a coroutine, a thread or a process."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from sluicegate._context import Context
from sluicegate._handlers import Handler
from sluicegate._threads import tell
from sluicegate.ownership import endings
from sluicegate.ownership.endings import NOT_STARTED, Ending, Interruption
from sluicegate.ownership.processes import Job, ProcessPool
from sluicegate.store.interface import Claim, Outcome
from sluicegate.tasks import TaskError


class Run:
    __slots__ = ("_ended", "_loop", "_stop", "_task", "claim", "context", "handler", "interruption")

    def __init__(
        self,
        claim: Claim,
        handler: Handler,
        state: Any,
        on_progress: Callable[[Claim], None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.claim = claim
        self.handler = handler
        self.interruption: Interruption | None = None
        self.context = Context(
            claim.id, claim.kind, claim.attempt, state, partial(tell, loop, on_progress, claim)
        )
        self._loop = loop
        self._ended: asyncio.Future[Ending] = loop.create_future()
        self._stop: Callable[[], object] | None = None

    def interrupt(self, why: Interruption) -> None:
        """Ask the handler to stop. The first reason wins, so cleanup is never interrupted."""
        if self.interruption is None and not self._ended.done():
            self.interruption = why
            self.context._cancel()
            if self._stop:
                self._stop()

    async def perform(self, processes: ProcessPool) -> Outcome:
        """Returns only when the handler has returned, its cleanup included."""
        claim, handler = self.claim, self.handler
        if self.interruption:
            return endings.given_back(claim.seq, claim.token)
        if handler.signature.is_async:
            self._task = self._loop.create_task(self._as_coroutine(), name=f"sluicegate:{claim.id}")
            self._start_timeout()
        elif handler.process:
            job = Job(processes, handler, claim.input, self.context)
            self._stop = job.interrupt
            # Starting a process is not the handler's time.
            self._in_thread(lambda: job.perform(lambda: tell(self._loop, self._start_timeout)))
        else:
            self._in_thread(
                lambda: endings.call_blocking(handler.signature, claim.input, self.context)
            )
            self._start_timeout()
        return endings.outcome_of(claim, handler, await self._ended, self.interruption)

    async def _as_coroutine(self) -> None:
        # Cancelling a task before its first step would skip all of it, so it is asked here instead.
        if self.interruption:
            return self._end(NOT_STARTED)
        self._stop = self._cancel_task
        self._end(await endings.call_async(self.handler.signature, self.claim.input, self.context))

    def _cancel_task(self) -> None:
        self._task.cancel()

    def _in_thread(self, work: Callable[[], Ending]) -> None:
        def work_and_report() -> None:
            tell(self._loop, self._end, work())

        # A daemon, so that a handler that never returns cannot keep the process from exiting.
        thread = threading.Thread(
            target=work_and_report, name=f"sluicegate:{self.claim.id}", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            self._end(Ending("not_started", error=TaskError("NoThread", str(error))))

    def _start_timeout(self) -> None:
        if self.handler.timeout is not None:
            timer = self._loop.call_later(self.handler.timeout, self.interrupt, "timeout")
            self._ended.add_done_callback(lambda _: timer.cancel())

    def _end(self, ending: Ending) -> None:
        self._stop = None
        if not self._ended.done():  # it is cancelled when the node gave up waiting
            self._ended.set_result(ending)
