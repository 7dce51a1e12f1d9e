"""What runs inside a worker process: one job at a time, each interruptible once."""

import asyncio
import contextvars
import decimal
import fcntl
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from msgspec.structs import replace

from sluicegate.context import Context, StopReason, current_try, label_log_records
from sluicegate.durable.branches import Branches, MainBranch, following_handlers
from sluicegate.durable.calls import Calls
from sluicegate.execution import invocation
from sluicegate.execution.cancellation import Cancellation
from sluicegate.execution.processes import logs as worker_logs
from sluicegate.execution.processes import origin
from sluicegate.execution.processes.messages import (
    INTERRUPT,
    Ended,
    Perform,
    Started,
    StopFlag,
    ToService,
    ToWorker,
)
from sluicegate.execution.processes.state import WorkerState, resident_memory
from sluicegate.execution.relay import RelayedPort
from sluicegate.handlers import endings
from sluicegate.handlers.endings import Ending
from sluicegate.handlers.signature import Signature
from sluicegate.hooks import Hooks
from sluicegate.runtime import forks
from sluicegate.runtime.streams import flush_streams

SIGNALS = {INTERRUPT, *forks.STOP_SIGNALS}
REPORT_INTERVAL = 0.05

# Kills this process group when the service's end of the lifeline closes, however it died. A thread
# could not: a handler inside a C extension may never let go of the GIL.
_GUARDIAN = ["/bin/sh", "-c", "trap '' INT TERM HUP; read line; kill -KILL 0"]


def main(
    pipe: Connection,
    lifeline: Connection,
    stop_flag: StopFlag,
    presence: Path | None,
    service: origin.Origin,
) -> None:
    origin.current = service
    os.setsid()
    if presence:  # The node must not be taken for dead in the moment that this process outlives it.
        with suppress(FileNotFoundError):
            lock = os.open(presence, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_SH)
            forks.withhold(lock)
    if lifeline.poll():  # The node died while this process started, so its job may be another's.
        return
    with lifeline:
        guardian = subprocess.Popen(_GUARDIAN, stdin=lifeline.fileno())
    os.set_inheritable(pipe.fileno(), False)
    forks.withhold(pipe.fileno())
    if isinstance(sys.stdout, io.TextIOWrapper):  # A worker ends by a kill, which flushes nothing.
        sys.stdout.reconfigure(line_buffering=True)
    label_log_records()
    try:
        _Worker(pipe, stop_flag).serve()
    except (EOFError, OSError):
        guardian.wait()  # The service is gone, so the guardian is about to end us both.


class _NoState:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ctx.state.{name}: a process handler shares no state with the service"
        )


class _Worker:
    """Runs jobs on the main thread. To a job's context, it is the `Interrupter` and the run."""

    def __init__(self, pipe: Connection, stop_flag: StopFlag) -> None:
        self._pipe = pipe
        self._stop_flag = stop_flag
        self._generation = forks.generation
        self._sending = threading.RLock()
        self._reported: SimpleQueue[None] = SimpleQueue()
        self._signatures: dict[bytes, Signature] = {}
        self._hooks: Sequence[Hooks] = ()
        self._jobs: SimpleQueue[Perform | None] = SimpleQueue()
        self._port = RelayedPort(
            lambda message, _: self.send(message),
            pickles=True,
            look_for_interruption=self._look_for_interruption,
            signal_main=self._signal_main,
        )
        self._job = 0
        self._context: Context | None = None
        self._is_interruptible = False  # The main thread is in the handler, not yet interrupted.
        self._is_spoiled = False  # A job has left work half done, so this process runs no other.
        self._main_is_sending = 0
        self._kill_after = 0.0
        self._main: MainBranch | None = None  # Runs an awaitable that the handler returned.
        self._branches: Branches | None = None
        self._cancellation: Cancellation | None = None

    def serve(self) -> None:
        threading.Thread(target=self._forward_reports, daemon=True).start()
        threading.Thread(target=self._read_messages, daemon=True).start()
        self._logs = worker_logs.Forwarder(self.send)
        on_signal = self._on_signal
        for number in SIGNALS:
            signal.signal(number, on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self._state = WorkerState()
        with forks.in_each_child(lambda: forks.reset_signals(lambda _, each: each is on_signal)):
            while job := self._jobs.get():
                self._logs.follow(job.log_levels)
                self._serve_one(job)
        raise EOFError

    def send(self, message: ToService) -> bool:
        """Any thread may call it. Returns false if no job is running, as then nobody listens."""
        if forks.generation != self._generation:
            return False
        is_main = threading.current_thread() is threading.main_thread()
        self._main_is_sending += is_main  # An interruption would leave half a message in the pipe.
        try:
            with self._sending, suppress(OSError):  # The service may have died.
                if self._context:
                    self._pipe.send(message)
                    return True
            return False
        finally:
            if is_main:
                self._main_is_sending -= 1
                self._interrupt_if_asked()

    def on_unshielded(self) -> None:
        self._signal_main()

    def on_raised(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._is_interruptible = False

    @property
    def has_replay(self) -> bool:
        return False  # The replay is in the node's process.

    @property
    def has_branches(self) -> bool:
        return self._branches is not None and self._branches.own > 1

    def branches_on(self, loop: object) -> Branches | None:
        return self._branches if self._branches and self._branches.loop is loop else None

    def durable(self) -> Calls:
        assert self._context is not None
        return Calls(self._port, self._context)

    def _serve_one(self, job: Perform) -> None:
        report = partial(self._reported.put, None)
        context = Context(
            job.id, job.kind, job.attempt, _NoState(), report, job.meta, self, job.group
        )
        self._job, self._context, self._kill_after = job.job, context, job.kill_after
        context._logs = self._logs.unforwarded
        earlier_threads = set(threading.enumerate())
        ending = self._perform(job, context)
        context._run = None
        context._logs.flush()
        if context.stop_reason == "wait":  # The next run would start its threads a second time.
            new_threads = set(threading.enumerate()) - earlier_threads
            self._is_spoiled |= not all(each.daemon for each in new_threads)
        if context.cancelled and context._was_cut and ending.result is None:
            ending = replace(ending, cleanup="killed")
        flush_streams()
        is_reusable = self._state.restore() and not self._is_spoiled
        with self._sending:
            self._send_report()
            self._context = self._cancellation = self._main = self._branches = None
            self._pipe.send(Ended(replace(ending, exception=None), is_reusable, resident_memory()))

    def _perform(self, job: Perform, context: Context) -> Ending:
        try:
            signature = self._load(job.function)
        except BaseException as error:
            return endings.raised(error, context)
        if self._stop_flag.reason_for(self._job):
            return endings.NOT_STARTED
        self.send(Started())
        variables = contextvars.copy_context()  # A task sees what imports set, and nothing later.
        variables.run(decimal.setcontext, decimal.getcontext().copy())
        arguments = (signature, job.input, job.is_named, context, self._hooks)
        call = partial(self._interruptibly, signature.call)
        outcome = variables.run(invocation.call_blocking, *arguments, call)
        if isinstance(outcome, Ending):
            return outcome
        finishing = partial(invocation.call_async, *arguments, outcome.awaitable)
        try:
            return outcome.variables.run(asyncio.run, self._cancellably(finishing, context))
        except BaseException as error:  # One of its own tasks has called `sys.exit`.
            return endings.raised(error, context)

    def _load(self, function: bytes) -> Signature:
        if function not in self._signatures:
            try:
                with self._logs.out_of_the_way():
                    if origin.current and not self._hooks:
                        self._hooks = origin.current.load_hooks()
                    self._signatures[function] = Signature(pickle.loads(function))
            finally:
                self._state = WorkerState()  # What an import does is part of the set-up.
        return self._signatures[function]

    def _interruptibly(self, call: Callable[..., Any], value: Any, context: Context) -> Any:
        self._is_interruptible = True
        try:
            self._interrupt_if_asked()  # The signal may have come first.
            return call(value, context)
        finally:
            self._is_interruptible = False

    async def _cancellably(self, finish: Callable[[], Any], context: Context) -> Ending:
        loop = asyncio.get_running_loop()
        main = MainBranch(finish())
        with following_handlers(loop):
            main.task = asyncio.Task(main)
            branches = self._branches = Branches(loop, main)
            await asyncio.sleep(0)  # A cancel before its first step would skip all of the handler.
            self._main = main
            self._interrupt_if_asked()
            ending: Ending = await main.task
            self._main = None
            if self._cancellation:
                await self._cancellation.until_unwound()
            await branches.until_threads_end()
        return ending

    def _cancel_main(self, context: Context, reason: StopReason) -> None:
        if self._main and self._branches:
            if self._cancellation is None:
                self._cancellation = Cancellation(
                    self._main, self._branches, context, self._kill_after
                )
            context._stop(reason, self._kill_after, self._cancellation)
            self._cancellation.deliver()

    def _signal_main(self) -> None:
        if forks.generation == self._generation:
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)

    def _on_signal(self, number: int, _: object) -> None:
        if number == INTERRUPT:  # The others are ignored: the service decides when its work stops.
            self._interrupt_if_asked()
            if (timed := current_try.get()) and not (self._main_is_sending or self._branches):
                self._is_spoiled = True
                timed.raise_if_overdue()

    def _interrupt_if_asked(self) -> None:
        """Only the main thread calls this."""
        context, reason = self._context, self._stop_flag.reason_for(self._job)
        if context is None or reason is None or self._main_is_sending:
            return
        if self._branches:
            self._stop_flag.acknowledge(self._job)
            cancel = partial(self._cancel_main, context, reason)
            self._branches.loop.call_soon_threadsafe(cancel, context=contextvars.Context())
            return
        try:
            if self._is_interruptible:
                context._stop(reason, self._kill_after, self)
                context.raise_if_cancelled()
        finally:
            # While the handler is in a cleanup, the node goes on sending the signal.
            if context._shields or not self._is_interruptible:
                self._stop_flag.acknowledge(self._job)

    def _look_for_interruption(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._interrupt_if_asked()

    def _read_messages(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message: ToWorker = self._pipe.recv()
                if isinstance(message, Perform):
                    self._jobs.put(message)
                else:
                    self._port.receive(message)
        self._jobs.put(None)

    def _forward_reports(self) -> None:
        while True:
            self._reported.get()
            self._send_report()
            time.sleep(REPORT_INTERVAL)

    def _send_report(self) -> None:
        with self._sending:
            if self._context and (progress := self._context._take_progress()):
                self.send(progress)
