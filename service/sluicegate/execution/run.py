"""One attempt on its way through a handler: in a coroutine, a thread or a process."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context as Variables
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from sluicegate.common.threads import tell
from sluicegate.context import Context, StopReason
from sluicegate.execution.calls import Unfinished, call_async, call_blocking
from sluicegate.execution.cancellation import Cancellation
from sluicegate.execution.durable import Calls
from sluicegate.execution.endings import NOT_STARTED, Ending, raised
from sluicegate.execution.exits import TaskFactory
from sluicegate.execution.journal import Children, Journal, Pause
from sluicegate.execution.ports import NodePort
from sluicegate.execution.processes import Job, ProcessPool
from sluicegate.execution.relay import Relay
from sluicegate.execution.replay import Replay
from sluicegate.execution.threads import ThreadPool
from sluicegate.execution.waits import Waits
from sluicegate.execution.work import Work
from sluicegate.handlers.handler import Handler
from sluicegate.hooks import Hooks
from sluicegate.tasks import TaskError

W = TypeVar("W", bound=Work)


@dataclass(slots=True)
class Runner(Generic[W]):
    """What the runs of one node share. The callbacks are called on the loop."""

    loop: asyncio.AbstractEventLoop
    threads: ThreadPool
    processes: ProcessPool
    state: Any
    on_progress: Callable[[W], None]
    on_end: "Callable[[Run[W], Ending | Pause], None]"
    open_journal: Callable[[W], tuple[Journal, Children]]
    linger: float
    replays_every_call: bool
    hooks: Sequence[Hooks]  # These have `running`.


class Run(Generic[W]):
    """Once started, it calls `on_end` exactly once, when the handler and its cleanup are done."""

    __slots__ = (
        "_cancellation",
        "_is_awaiting",
        "_job",
        "_replay",
        "_runner",
        "_task",
        "_timer",
        "_waits",
        "context",
        "handler",
        "has_ended",
        "interruption",
        "is_lost",
        "started_at",
        "work",
    )

    _task: asyncio.Task[None]
    _waits: Waits  # It is set with `_replay`.

    def __init__(self, runner: Runner[W], handler: Handler, work: W) -> None:
        self.work = work
        self.handler = handler
        self.interruption: StopReason | None = None
        self.is_lost = False
        self.started_at = 0.0
        on_progress = partial(tell, runner.loop, runner.on_progress, work)
        self.context = Context(
            work.id,
            handler.kind,
            work.attempt,
            runner.state,
            on_progress,
            work.meta,
            self._open_durable,
            work.group,
        )
        self._runner = runner
        self.has_ended = False
        self._is_awaiting = False
        self._cancellation: Cancellation | None = None
        self._job: Job | None = None
        self._replay: Replay | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, now: float) -> None:
        self.started_at = now
        if self.work.has_journal and not self.interruption:
            self._task = asyncio.Task(self._load_and_call())
        else:
            self._call()

    @property
    def has_replay(self) -> bool:
        return self._replay is not None

    def hurry(self) -> None:
        """The node is stopping, so the handler leaves memory as soon as it only waits."""
        if self._replay:
            self._waits.hurry()

    async def _load_and_call(self) -> None:
        replay = self._open_replay()
        try:
            await replay.load()
            held = replay.held_result()
        except Exception as error:  # The attempt fails, or the run would never end.
            return self._end(raised(error, self.context))
        if held and not self.interruption:
            self._end(held)
        else:
            self._call()

    def _open_durable(self) -> Calls:
        runner = self._runner
        return Calls(NodePort(runner.loop, runner.threads, self._open_replay), self.context)

    def _open_replay(self) -> Replay:
        if self._replay is None:
            if self.has_ended:
                raise asyncio.CancelledError
            runner = self._runner
            journal, children = runner.open_journal(self.work)
            is_shielded, park = (
                partial(bool, self.context._shields),
                partial(self.interrupt, "wait"),
            )
            self._waits = Waits(journal, runner.linger, is_shielded, self._rest, park)
            self._replay = Replay(
                journal, children, self._waits, replays_every_call=runner.replays_every_call
            )
            if self.interruption:
                self._replay.interrupt()
        return self._replay

    def _rest(self, is_resting: bool) -> None:
        """The timeout covers each stretch of running."""
        self._stop_timeout()
        if not is_resting:
            self._start_timeout()

    def _call(self) -> None:
        handler = self.handler
        if self.interruption:
            self._end(NOT_STARTED)
        elif handler.process:
            runner = self._runner
            relay = Relay(runner.loop, runner.threads, self._open_replay)
            job = self._job = Job(runner.processes, handler, self.work, self.context, relay.take)
            # Starting a process is not the handler's time.
            self._in_thread(job.perform, partial(tell, runner.loop, self._start_timeout))
        else:
            if handler.timeout is not None:
                self._start_timeout()
            if handler.signature.is_async:
                self._on_loop(None, None)
            else:
                text, is_named = self.work.input, self.work.is_named != 0
                self._in_thread(
                    call_blocking,
                    handler.signature,
                    text,
                    is_named,
                    self.context,
                    self._runner.hooks,
                )

    def interrupt(self, why: StopReason) -> None:
        """Asks the handler to stop. The first reason wins, so a handler is interrupted once."""
        if self.interruption is None and not self.has_ended:
            self.interruption = why
            if self._is_awaiting:
                self._cancel_task(why)
            else:
                self.context._stop(why)
                if self._job:
                    self._job.interrupt(why)
            if self._replay:
                self._replay.interrupt()

    def lose(self) -> None:
        """The store has said that the claim is gone."""
        self.is_lost = True
        self.interrupt("lost")

    def _cancel_task(self, why: StopReason) -> None:
        self._cancellation = Cancellation(self._task, self.context)
        self.context._stop(why, self._cancellation)
        self._cancellation.deliver()

    def _on_loop(self, awaitable: Awaitable[Any] | None, variables: Variables | None) -> None:
        loop, name = self._runner.loop, f"sluicegate:{self.work.id}"
        coroutine, factory = self._await(awaitable), loop.get_task_factory()
        if type(factory) is TaskFactory and factory.previous is None:  # It would do only this.
            self._task = asyncio.Task(coroutine, loop=loop, name=name, context=variables)
        else:
            self._task = loop.create_task(coroutine, name=name, context=variables)

    async def _await(self, awaitable: Awaitable[Any] | None) -> None:
        # Cancelling a task before its first step would skip all of it, so it is asked here instead.
        if self.interruption:
            if awaitable is None:
                return self._end(NOT_STARTED)
            self._runner.loop.call_soon(self._cancel_task, self.interruption)
        work, self._is_awaiting = self.work, True
        ending = await call_async(
            self.handler.signature,
            work.input,
            work.is_named != 0,
            self.context,
            self._runner.hooks,
            awaitable,
        )
        if self._cancellation:
            self._cancellation.after_shields(partial(self._end, ending))
        else:
            self._end(ending)

    def _in_thread(self, function: Callable[..., Ending | Unfinished], *arguments: Any) -> None:
        try:
            self._runner.threads.run(function, arguments, self._left_thread)
        except RuntimeError as error:
            self._end(Ending("not_started", error=TaskError("NoThread", str(error))))

    def _left_thread(self, outcome: Ending | Unfinished) -> None:
        if isinstance(outcome, Ending):
            self._end(outcome)
        else:
            self._on_loop(*outcome)

    def _start_timeout(self) -> None:
        if self.handler.timeout is not None and not self.has_ended:
            loop = self._runner.loop
            self._timer = loop.call_later(self.handler.timeout, self.interrupt, "timeout")

    def _stop_timeout(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _end(self, ending: Ending) -> None:
        self.has_ended = True
        # Each would make a cycle with this run.
        self.context._open_durable = self.context._calls_made = self._job = None
        if self._timer:
            self._stop_timeout()
        if self._replay is None:
            self._runner.on_end(self, ending)
        else:
            self._task = asyncio.Task(self._conclude(self._replay, ending), context=Variables())

    async def _conclude(self, replay: Replay, ending: Ending) -> None:
        try:
            outcome = await replay.conclude(ending, self.interruption)
        except Exception as error:  # The attempt fails, or the run would never end.
            outcome = raised(error, self.context)
        self._runner.on_end(self, outcome)
