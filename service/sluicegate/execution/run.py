"""One attempt on its way through a handler: in a coroutine, a thread or a process."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from sluicegate.common.threads import tell
from sluicegate.context import Context
from sluicegate.execution import endings
from sluicegate.execution.endings import NOT_STARTED, Ending, Interruption
from sluicegate.execution.processes import Job, ProcessPool
from sluicegate.execution.threads import ThreadPool
from sluicegate.handlers.handler import Handler
from sluicegate.tasks import TaskError, TaskId


class Work(Protocol):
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
    def attempt(self) -> int: ...


W = TypeVar("W", bound=Work)


@dataclass(frozen=True, slots=True)
class Runner(Generic[W]):
    """What the runs of one node share. Both callbacks are called on the loop."""

    loop: asyncio.AbstractEventLoop
    threads: ThreadPool
    processes: ProcessPool
    state: Any
    on_progress: Callable[[W], None]
    on_end: "Callable[[Run[W], Ending], None]"

    def tell_progress(self, work: W) -> None:
        tell(self.loop, self.on_progress, work)


class Run(Generic[W]):
    """Once started, it calls `on_end` exactly once, when the handler and its cleanup are done."""

    __slots__ = (
        "_has_ended",
        "_runner",
        "_stop",
        "_task",
        "_timer",
        "context",
        "handler",
        "interruption",
        "started_at",
        "work",
    )

    def __init__(self, runner: Runner[W], handler: Handler, work: W) -> None:
        self.work = work
        self.handler = handler
        self.interruption: Interruption | None = None
        self.started_at = 0.0
        self.context = Context(
            work.id, handler.kind, work.attempt, runner.state, partial(runner.tell_progress, work)
        )
        self._runner = runner
        self._has_ended = False
        self._stop: Callable[[], object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, now: float) -> None:
        runner, handler, work = self._runner, self.handler, self.work
        self.started_at = now
        if self.interruption:
            self._end(NOT_STARTED)
        elif handler.process:
            job = Job(runner.processes, handler, work.input, bool(work.is_named), self.context)
            self._stop = job.interrupt
            # Starting a process is not the handler's time.
            self._in_thread(partial(job.perform, partial(tell, runner.loop, self._start_timeout)))
        else:
            if handler.timeout is not None:
                self._start_timeout()
            if handler.signature.is_async:
                self._task = runner.loop.create_task(self._await(), name=f"sluicegate:{work.id}")
            else:
                self._in_thread(
                    partial(
                        endings.call_blocking,
                        handler.signature,
                        work.input,
                        bool(work.is_named),
                        self.context,
                    )
                )

    def interrupt(self, why: Interruption) -> None:
        """Asks the handler to stop. The first reason wins, so cleanup is never interrupted."""
        if self.interruption is None and not self._has_ended:
            self.interruption = why
            self.context._cancel()
            if self._stop:
                self._stop()

    async def _await(self) -> None:
        # Cancelling a task before its first step would skip all of it, so it is asked here instead.
        if self.interruption:
            return self._end(NOT_STARTED)
        self._stop = self._task.cancel
        self._end(
            await endings.call_async(
                self.handler.signature, self.work.input, bool(self.work.is_named), self.context
            )
        )

    def _in_thread(self, work: Callable[[], Ending]) -> None:
        try:
            self._runner.threads.run(work, self._end)
        except RuntimeError as error:
            self._end(Ending("not_started", error=TaskError("NoThread", str(error))))

    def _start_timeout(self) -> None:
        if self.handler.timeout is not None and not self._has_ended:
            loop = self._runner.loop
            self._timer = loop.call_later(self.handler.timeout, self.interrupt, "timeout")

    def _end(self, ending: Ending) -> None:
        self._has_ended = True
        self._stop = None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._runner.on_end(self, ending)
