"""The service's side of `process=True`: reusing, interrupting and killing worker processes."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path

from sluicegate.context import Context
from sluicegate.execution import worker_process
from sluicegate.execution.endings import NOT_STARTED, Ending
from sluicegate.handlers.handler import Handler
from sluicegate.tasks import Progress, TaskError

# A fork would copy the event loop, its threads' locks and the store's connections.
_spawning = multiprocessing.get_context("spawn")


class _Worker:
    def __init__(self, presence: Path | None) -> None:
        self.pipe, their_pipe = _spawning.Pipe()
        their_lifeline, self._lifeline = _spawning.Pipe(duplex=False)
        self.cancelled_job = _spawning.RawValue("q", 0)
        self.jobs = 0
        self._process = _spawning.Process(
            target=worker_process.main,
            args=(their_pipe, their_lifeline, self.cancelled_job, presence),
            name="sluicegate-worker",
        )
        # The child inherits this thread's mask, so Ctrl-C cannot kill it while it starts.
        resource_tracker.ensure_running()  # which would reset the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, worker_process.SIGNALS)
        with their_pipe, their_lifeline:
            self._process.start()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def receive(self) -> object:
        # A process that the handler forked may hold the pipe open after the worker has died.
        while not self.pipe.poll(0.5):
            if not self.is_alive() and not self.pipe.poll():
                raise EOFError
        return self.pipe.recv()

    def signal(self, number: int, *, whole_group: bool = False) -> None:
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if whole_group else os.kill)(self._process.pid or 0, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL, whole_group=True)
        self._process.kill()  # while it starts, it has no group of its own

    def discard(self) -> str:
        """Ends the process and all that it started. Returns how it ended."""
        self.kill()
        self._process.join()
        self.pipe.close()
        self._lifeline.close()
        code = self._process.exitcode or 0
        return f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"


class ProcessPool:
    """Keeps workers for reuse. The dispatcher bounds their number, by what it claims."""

    def __init__(self, kill_after: float, presence: Path | None) -> None:
        self.kill_after = kill_after
        self._presence = presence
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
            worker = self._idle.pop() if self._idle else _Worker(self._presence)
            self._busy.add(worker)
            return worker

    def release(self, worker: _Worker, *, reusable: bool) -> str | None:
        """Returns how the process ended, unless it is kept."""
        with self._lock:
            self._busy.remove(worker)
            if reusable and not self._is_closed:
                self._idle.append(worker)
                return None
        return worker.discard()

    def close(self) -> None:
        """Leaves no worker alive: at exit, multiprocessing would wait for it for ever."""
        with self._lock:
            self._is_closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().discard()


class Job:
    """One attempt in a worker process. `perform` blocks a thread; `interrupt` is for the loop."""

    def __init__(
        self, pool: ProcessPool, handler: Handler, text: str, is_named: bool, context: Context
    ) -> None:
        self._pool = pool
        self._handler = handler
        self._text = text
        self._is_named = is_named
        self._context = context
        self._lock = threading.Lock()  # so that no signal reaches a worker that has moved on
        self._worker: _Worker | None = None
        self._was_started = False
        self._was_killed = False

    def perform(self, on_start: Callable[[], None]) -> Ending:
        try:
            function = pickle.dumps(self._handler.signature.function)
            worker = self._pool.take()
        except Exception as error:
            return Ending("not_started", error=TaskError("NoProcess", str(error)))
        with self._lock:
            worker.jobs += 1
            self._worker = worker
        try:
            ending = self._converse(worker, function, on_start)
        except (EOFError, OSError):
            ending = None
        with self._lock:
            self._worker = None

        how = self._pool.release(worker, reusable=ending is not None and not self._was_killed)
        if ending is not None:
            return ending
        if self._was_killed:
            return Ending("killed") if self._was_started else NOT_STARTED
        death = TaskError("ProcessDied", f"the worker process {how}")
        return Ending("unknown" if self._was_started else "not_started", error=death)

    def interrupt(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.cancelled_job.value = self._worker.jobs
                self._worker.signal(worker_process.INTERRUPT)
        asyncio.get_running_loop().call_later(self._pool.kill_after, self._kill)

    def _converse(self, worker: _Worker, function: bytes, on_start: Callable[[], None]) -> Ending:
        context = self._context
        if context.cancelled:  # before `interrupt` could see the worker
            return NOT_STARTED
        worker.pipe.send(
            (
                worker.jobs,
                function,
                self._text,
                self._is_named,
                context.id,
                context.kind,
                context.attempt,
            )
        )
        while not isinstance(message := worker.receive(), Ending):
            if isinstance(message, Progress):
                context.progress(message.fraction, message.message)
            else:
                self._was_started = True
                on_start()
        return message

    def _kill(self) -> None:
        with self._lock:
            if self._worker:
                self._was_killed = True
                self._worker.kill()
