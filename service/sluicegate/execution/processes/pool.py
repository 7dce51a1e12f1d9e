"""The service's side of `process=True`: reusing, interrupting and killing worker processes."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

from msgspec.structs import replace

from sluicegate.context import Context, StopReason
from sluicegate.execution.invocation import Claimed
from sluicegate.execution.processes import groups
from sluicegate.execution.processes import logs as worker_logs
from sluicegate.execution.processes.messages import (
    INTERRUPT,
    Ended,
    Logged,
    Perform,
    Started,
    StopFlag,
    ToService,
    ToWorker,
)
from sluicegate.execution.processes.origin import Origin, pickle_function
from sluicegate.execution.processes.worker import SIGNALS, main
from sluicegate.execution.relay import Answer, Ask, FromHandler, GivenUp, Quiet, Send
from sluicegate.handlers.endings import NOT_STARTED, Ending
from sluicegate.handlers.handler import Handler
from sluicegate.models.settings import Settings
from sluicegate.models.tasks import LogEntry, Progress, TaskError
from sluicegate.runtime import forks

log = logging.getLogger("sluicegate")

RESEND_INTERVAL = 0.05

Forward = Callable[[FromHandler, Send], None]

# A fork would copy the event loop, its threads' locks and the store's connections.
_spawning = multiprocessing.get_context("spawn")
_starting = threading.Lock()


class _Worker:
    def __init__(self, presence: Path | None, origin: Origin) -> None:
        with forks.postponed():
            self._pipe, their_pipe = _spawning.Pipe()
            their_lifeline, self._lifeline = _spawning.Pipe(duplex=False)
            ends = (self._pipe, self._lifeline, their_pipe, their_lifeline)
            self._releases = [forks.withhold(end.fileno()) for end in ends]
        self.jobs = 0
        self._sending = threading.Lock()
        try:
            with their_pipe, their_lifeline:
                self._stop_flag = StopFlag()
                self._process = _spawning.Process(
                    target=main,
                    args=(their_pipe, their_lifeline, self._stop_flag, presence, origin),
                    name="sluicegate-worker",
                    daemon=False,
                )
                _start(self._process)
        except BaseException:
            self._close()
            raise
        self._pid = self._process.pid or 0

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send(self, message: ToWorker) -> None:
        with self._sending:
            self._pipe.send(message)

    def answer(self, message: Answer) -> None:
        with suppress(OSError):  # The worker has gone, and its job says so.
            self.send(message)

    def receive(self) -> ToService:
        # A process that a C extension forked may hold the pipe open after the worker has died.
        while not self._pipe.poll(0.5):
            if not self.is_alive() and not self._pipe.poll():
                raise EOFError
        message: ToService = self._pipe.recv()
        return message

    def interrupt(self, reason: StopReason) -> bool:
        """Signals the worker, unless it has acknowledged the stop. Returns whether it has."""
        if self._stop_flag.was_acknowledged(self.jobs):
            return True
        self._stop_flag.set(self.jobs, reason)
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, INTERRUPT)
        return False

    def kill(self) -> None:
        self._process.kill()  # A worker that is still starting has no group yet.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)

    def discard(self) -> bool:
        """Ends the process and its group. Returns whether all of the group has gone."""
        self.kill()
        self._process.join()
        self._close()
        return groups.wait_until_empty(self._pid)

    def has_subprocesses(self) -> bool:
        return len(groups.living_members(self._pid)) > 2  # Two are the worker and its guardian.

    def describe_death(self) -> str:
        code = self._process.exitcode or 0
        return f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"

    def _close(self) -> None:
        with self._sending:
            self._pipe.close()
        self._lifeline.close()
        for release in self._releases:
            release()


def _start(process: BaseProcess) -> None:
    resource_tracker.ensure_running()  # Starting it later would undo the mask below.
    # The child inherits this thread's mask, so Ctrl-C cannot kill it while it starts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    host = multiprocessing.current_process()
    with _starting:
        # A daemonic process, such as hypercorn's, may have no children, as it might orphan them.
        # Ours die with their parent, so the rule is lifted for them.
        was_daemon, host.daemon = host.daemon, False
        try:
            process.start()
        finally:
            host.daemon = was_daemon
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class ProcessPool:
    """Keeps workers for reuse. The dispatcher bounds their number, by what it claims."""

    def __init__(
        self, settings: Settings, presence: Path | None, origin: Callable[[], Origin]
    ) -> None:
        self.kill_after = settings.kill_after
        self._most_jobs = settings.max_tasks_per_process
        self._most_memory = settings.max_process_memory
        self._presence = presence
        self._origin = cache(origin)  # Only a pool that is used pays for it.
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._is_closed = False

    def take(self) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the service has stopped")
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().discard()
            worker = self._idle.pop() if self._idle else _Worker(self._presence, self._origin())
            self._busy.add(worker)
            return worker

    def is_worn(self, worker: _Worker, memory: int) -> bool:
        if self._most_memory and memory > self._most_memory:
            log.info("replacing a worker process that has grown to %d MB", memory // 10**6)
            return True
        return self._most_jobs is not None and worker.jobs >= self._most_jobs

    def release(self, worker: _Worker, *, is_reusable: bool) -> bool:
        """Returns false if the worker was discarded, and some of its group would not die."""
        with self._lock:
            self._busy.remove(worker)
            if is_reusable and not self._is_closed:
                self._idle.append(worker)
                return True
        return worker.discard()

    def close(self) -> None:
        """Leaves no worker alive: at exit, multiprocessing would wait for it for ever."""
        with self._lock:
            self._is_closed = True
            for worker in (*self._busy, *self._idle):
                worker.kill()
            while self._idle:
                self._idle.pop().discard()


class Job:
    """One attempt in a worker process. `perform` blocks a thread; `interrupt` is for the loop."""

    def __init__(
        self, pool: ProcessPool, handler: Handler, work: Claimed, context: Context, relay: Forward
    ) -> None:
        self._relay = relay
        self._pool = pool
        self._handler = handler
        self._work = work
        self._context = context
        self._lock = threading.Lock()  # Stops a late signal from reaching the worker's next job.
        self._worker: _Worker | None = None
        self._was_started = False
        self._interruption: StopReason | None = None
        self._was_killed = False

    def perform(self, on_start: Callable[[], None]) -> Ending:
        try:
            function = pickle_function(self._handler)
            worker = self._pool.take()
        except BaseException as error:
            return Ending("not_started", error=TaskError("NoProcess", str(error)), exception=error)
        with self._lock:
            worker.jobs += 1
            self._worker = worker
        try:
            ended = self._converse(worker, function, on_start)
        except (EOFError, OSError):
            ended = None
        with self._lock:
            self._worker = None

        is_reusable = ended is not None and self._leaves_reusable(worker, ended)
        is_clean = self._pool.release(worker, is_reusable=is_reusable)
        if ended is not None:
            return ended.ending if is_clean else replace(ended.ending, cleanup="unknown")
        if self._was_killed:
            return Ending("killed" if is_clean else "unknown") if self._was_started else NOT_STARTED
        death = TaskError("ProcessDied", f"the worker process {worker.describe_death()}")
        return Ending("unknown" if self._was_started else "not_started", error=death)

    def interrupt(self, reason: StopReason) -> None:
        self._interruption = reason
        self._signal(reason)
        asyncio.get_running_loop().call_later(self._pool.kill_after, self._kill)

    def _leaves_reusable(self, worker: _Worker, ended: Ended) -> bool:
        if self._was_killed or not ended.is_reusable or self._pool.is_worn(worker, ended.memory):
            return False
        # An interruption may leave subprocesses running, and any object half changed. So the whole
        # group goes, before the attempt is said to have ended. A wait strikes only at a durable
        # call, but the next run would start the handler's subprocesses a second time.
        if self._interruption == "wait" and ended.ending.error is None:
            return ended.ending.cleanup != "killed" and not worker.has_subprocesses()
        return not (self._was_started and self._interruption)

    def _converse(self, worker: _Worker, function: bytes, on_start: Callable[[], None]) -> Ended:
        work, context = self._work, self._context
        if context.cancelled:  # The interruption came before this job had a worker.
            return Ended(NOT_STARTED, is_reusable=True)
        worker.send(
            Perform(
                worker.jobs,
                function,
                work.input,
                bool(work.is_named),
                context.id,
                context.kind,
                context.attempt,
                work.meta,
                work.group,
                worker_logs.levels(),
                self._pool.kill_after,
            )
        )
        while True:
            match message := worker.receive():
                case Started():
                    self._was_started = True
                    on_start()
                case Progress():
                    context.progress(message.fraction, message.message)
                case Logged():
                    worker_logs.handle(message, context._recent_logs())
                case LogEntry():
                    context._recent_logs().keep(message)
                case Ask() | GivenUp() | Quiet():
                    self._relay(message, worker.answer)
                case Ended():
                    return message

    def _signal(self, reason: StopReason) -> None:
        # Python misses a signal that lands just before a blocking call, until that call returns.
        with self._lock:
            if self._worker and not self._worker.interrupt(reason):
                asyncio.get_running_loop().call_later(RESEND_INTERVAL, self._signal, reason)

    def _kill(self) -> None:
        with self._lock:
            if self._worker:
                self._was_killed = True
                self._worker.kill()
