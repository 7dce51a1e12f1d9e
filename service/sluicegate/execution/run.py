"""One attempt on its way through a handler: in a coroutine, a thread or a process."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context as Variables
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from sluicegate.context import Context, StopReason
from sluicegate.durable import restarts
from sluicegate.durable.branches import Branch, Branches, MainBranch, TaskFactory
from sluicegate.durable.calls import Calls
from sluicegate.durable.journal import Children, Journal, Suspension
from sluicegate.durable.replay import Replay
from sluicegate.execution.cancellation import Cancellation
from sluicegate.execution.invocation import Claimed, Unfinished, call_async, call_blocking
from sluicegate.execution.processes.pool import Job, ProcessPool
from sluicegate.execution.relay import FromHandler, NodePort, Relay, Send
from sluicegate.execution.threads import ThreadPool
from sluicegate.handlers.endings import NOT_STARTED, Ending, raised
from sluicegate.handlers.handler import Handler
from sluicegate.hooks import Hooks
from sluicegate.models.tasks import TaskError
from sluicegate.runtime.threads import call_on_loop

W = TypeVar("W", bound=Claimed)


@dataclass(slots=True)
class Environment(Generic[W]):
    """What the runs of one node share. The callbacks are called on the loop."""

    loop: asyncio.AbstractEventLoop
    threads: ThreadPool
    processes: ProcessPool
    state: Any
    on_progress: Callable[[W], None]
    on_end: "Callable[[Run[W], Ending | Suspension], None]"
    open_journal: Callable[[W], tuple[Journal, Children]]
    linger: float
    kill_after: float
    replays_every_call: bool
    hooks: Sequence[Hooks]  # Those that have `running`.


class Run(Generic[W]):
    """A started run calls `on_end` exactly once, when the handler and its cleanup are done."""

    __slots__ = (
        "_branches",
        "_calls",
        "_cancellation",
        "_has_returned",
        "_job",
        "_main",
        "_replay",
        "_shared",
        "_task",
        "_timer",
        "context",
        "handler",
        "has_ended",
        "interruption",
        "is_lost",
        "started_at",
        "work",
    )

    _task: asyncio.Task[None]

    def __init__(self, shared: Environment[W], handler: Handler, work: W) -> None:
        self.work = work
        self.handler = handler
        self.interruption: StopReason | None = None
        self.is_lost = False
        self.started_at = 0.0
        on_progress = partial(call_on_loop, shared.loop, shared.on_progress, work)
        self.context = Context(
            work.id,
            handler.kind,
            work.attempt,
            shared.state,
            on_progress,
            work.meta,
            self,
            work.group,
        )
        self._shared = shared
        self.has_ended = False
        self._has_returned = False
        self._main: Branch | None = None  # Set once the handler runs on the loop.
        self._branches: Branches | None = None
        self._calls: Calls | None = None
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
            self._replay.hurry()

    @property
    def has_branches(self) -> bool:
        return self._branches is not None and self._branches.own > 1

    def branches_on(self, loop: object) -> Branches | None:
        return self._open_branches() if self._main and loop is self._shared.loop else None

    def durable(self) -> Calls:
        if self._calls is None:
            shared = self._shared
            port = NodePort(shared.loop, shared.threads, self._open_replay)
            self._calls = Calls(port, self.context)
        return self._calls

    def rest(self, is_resting: bool) -> None:
        """The handler's timeout stops while it waits, and starts anew when it goes on."""
        self._stop_timeout()
        if not is_resting:
            self._start_timeout()

    async def _load_and_call(self) -> None:
        replay = self._open_replay()
        try:
            await replay.load()
            returned = restarts.earlier_return(replay)
        except Exception as error:  # The attempt fails, or the run would never end.
            return self._end(raised(error, self.context))
        if returned and not self.interruption:
            self._end(returned)
        else:
            self._call()

    def _open_branches(self) -> Branches:
        if self._branches is None:
            self._branches = Branches(self._shared.loop, self._main)
        return self._branches

    def _open_replay(self) -> Replay:
        if self.context._run is None:
            raise asyncio.CancelledError
        if self._replay is None:
            shared = self._shared
            self._replay = Replay(
                self,
                *shared.open_journal(self.work),
                self._open_branches(),
                linger=shared.linger,
                replays_every_call=shared.replays_every_call,
            )
            if self.interruption:
                self._replay.interrupt()
        return self._replay

    def _call(self) -> None:
        handler = self.handler
        if self.interruption:
            self._end(NOT_STARTED)
        elif handler.process:
            shared = self._shared
            relay = Relay(shared.loop, self._open_replay)
            take = partial(_relay_from_process, relay, shared.threads)
            job = self._job = Job(shared.processes, handler, self.work, self.context, take)
            # Starting a process is not the handler's time.
            self._in_thread(job.perform, partial(call_on_loop, shared.loop, self._start_timeout))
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
                    self._shared.hooks,
                )

    def interrupt(self, why: StopReason) -> None:
        """Asks the handler to stop. The first reason wins, so a handler is interrupted once."""
        if self.interruption is None and not self._has_returned:
            if why == "shutdown" and self._replay and self._replay.is_resting:
                why = "wait"  # The handler only waits, so its task can be parked.
            self.interruption = why
            if self._main:
                self._cancel_task(why)
            else:
                self.context._stop(why, self._shared.kill_after)
                if self._job:
                    self._job.interrupt(why)
            if self._replay:
                self._replay.interrupt()

    def lose(self) -> None:
        """The store has said that the claim is gone."""
        self.is_lost = True
        self.interrupt("lost")

    def _cancel_task(self, why: StopReason) -> None:
        if self._main and not self._has_returned:
            kill_after, branches = self._shared.kill_after, self._open_branches()
            self._cancellation = Cancellation(self._main, branches, self.context, kill_after)
            self.context._stop(why, kill_after, self._cancellation)
            self._cancellation.deliver()

    def _on_loop(self, awaitable: Awaitable[Any] | None, variables: Variables | None) -> None:
        loop, name = self._shared.loop, f"sluicegate:{self.work.id}"
        main, factory = MainBranch(None), loop.get_task_factory()
        main.coroutine = self._await(main, awaitable)
        if type(factory) is not TaskFactory:  # Another factory has wrapped ours.
            self._task = Variables().run(loop.create_task, main, name=name, context=variables)
        elif factory.previous is None:
            self._task = asyncio.Task(main, loop=loop, name=name, context=variables)
        else:
            self._task = factory.create(loop, main, context=variables)
            self._task.set_name(name)

    async def _await(self, main: Branch, awaitable: Awaitable[Any] | None) -> None:
        # A task that is cancelled before it starts runs none of its code, so it checks here.
        if self.interruption:
            if awaitable is None:
                return self._end(NOT_STARTED)
            self._shared.loop.call_soon(self._cancel_task, self.interruption)
        work, self._main = self.work, main
        main.task = asyncio.current_task(self._shared.loop)  # type: ignore[assignment]
        if self._branches:
            self._branches.add(main, main.task)
        ending = await call_async(
            self.handler.signature,
            work.input,
            work.is_named != 0,
            self.context,
            self._shared.hooks,
            awaitable,
        )
        self._end(ending)

    def _in_thread(self, function: Callable[..., Ending | Unfinished], *arguments: Any) -> None:
        try:
            self._shared.threads.run(function, arguments, self._left_thread)
        except RuntimeError as error:
            self._end(Ending("not_started", error=TaskError("NoThread", str(error))))

    def _left_thread(self, outcome: Ending | Unfinished) -> None:
        if isinstance(outcome, Ending):
            self._end(outcome)
        else:
            self._on_loop(*outcome)

    def _start_timeout(self) -> None:
        if self.handler.timeout is not None and not self._has_returned:
            loop = self._shared.loop
            seconds, variables = self.handler.timeout, Variables()  # No branch owns this timer.
            self._timer = loop.call_later(seconds, self.interrupt, "timeout", context=variables)

    def _stop_timeout(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _end(self, ending: Ending) -> None:
        if self._branches is None:
            self._has_returned = True
            self._finish(self._as_stopped(ending) if self.interruption else ending)
        else:
            self._task = asyncio.Task(self._conclude(self._branches, ending), context=Variables())

    async def _conclude(self, branches: Branches, ending: Ending) -> None:
        """The handler has returned, but the run lasts until all that it started has stopped."""
        replay = self._replay
        if replay and ending.result is not None and not self.interruption:
            await replay.until_idle()
            if self.interruption and replay.running_steps:
                ending = Ending()
        self._has_returned = True
        self._stop_timeout()
        if replay := self._replay:
            await replay.close()
        if self._cancellation:
            await self._cancellation.until_unwound()
        await branches.until_threads_end()
        self.context._run, self.has_ended = None, True
        branches.close()
        outcome: Ending | Suspension = self._as_stopped(ending) if self.interruption else ending
        if replay := self._replay:
            try:
                outcome = await replay.conclude(self._as_stopped(ending))
                if isinstance(outcome, Ending) and outcome.result is not None:
                    outcome = await restarts.join(replay, outcome, self.interruption == "cancelled")
            except Exception as error:  # The attempt fails, or the run would never end.
                outcome = raised(error, self.context)
        self._finish(outcome)

    def _as_stopped(self, ending: Ending) -> Ending:
        was_cut = self.context.cancelled and self.context._was_cut
        return replace(ending, cleanup="killed") if was_cut and ending.result is None else ending

    def _finish(self, outcome: Ending | Suspension) -> None:
        self.has_ended = True
        if self._timer:
            self._stop_timeout()
        # Each of these would make a reference cycle with this run.
        self.context._run = self.context._calls_made = None
        self._job = self._calls = self._cancellation = None
        if self._main and self._branches is None:  # Otherwise `Branches.close` has detached it.
            del self._main.task
        self._main = None
        self._shared.on_end(self, outcome)
        self.context._logs = None  # A record's traceback may hold the context.


def _relay_from_process(
    relay: Relay, threads: ThreadPool, message: FromHandler, send: Send
) -> None:
    """Writing to the pipe may block, so each answer goes from a thread."""
    relay.take(message, lambda answer: threads.run(send, (answer,), lambda _: None))
