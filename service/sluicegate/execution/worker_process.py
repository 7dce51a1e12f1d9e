"""What runs inside a worker process: one job at a time, each interruptible once."""

import asyncio
import fcntl
import functools
import os
import pickle
import signal
import subprocess
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from sluicegate.context import Context, label_log_records
from sluicegate.execution import endings
from sluicegate.execution.endings import Ending
from sluicegate.handlers.signature import Signature

INTERRUPT = signal.SIGUSR1
SIGNALS = {INTERRUPT, signal.SIGINT, signal.SIGTERM}
REPORT_INTERVAL = 0.05

# Kills this process group when the service's end of the lifeline closes, however it died. A thread
# could not: a handler inside a C extension may never let go of the GIL.
_GUARDIAN = ["/bin/sh", "-c", "trap '' INT TERM HUP; read line; kill -KILL 0"]


def main(pipe: Connection, lifeline: Connection, cancelled_job: Any, presence: Path | None) -> None:
    os.setsid()
    if presence:  # so the node is not taken for dead in the moment that this process outlives it
        with suppress(FileNotFoundError):
            fcntl.flock(os.open(presence, os.O_RDONLY), fcntl.LOCK_SH)
    if lifeline.poll():  # the node died while this process started; its job may be another's now
        return
    guardian = subprocess.Popen(_GUARDIAN, stdin=lifeline.fileno())
    os.set_inheritable(pipe.fileno(), False)
    label_log_records()
    try:
        _Worker(pipe, cancelled_job).serve()
    except (EOFError, OSError):
        guardian.wait()  # the service is gone, so the guardian is about to end us both


class _NoState:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ctx.state.{name}: a process handler shares no state with the service"
        )


class _Worker:
    def __init__(self, pipe: Connection, cancelled_job: Any) -> None:
        self._pipe = pipe
        self._cancelled_job = cancelled_job
        self._sending = threading.Lock()
        self._reported: SimpleQueue[None] = SimpleQueue()
        self._job = 0
        self._context: Context | None = None
        self._in_handler = False

    def serve(self) -> None:
        threading.Thread(target=self._forward_reports, daemon=True).start()
        signal.signal(INTERRUPT, lambda *_: self._raise_if_interrupted())
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: None)  # the service decides when its work stops
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        while True:
            self._job, function, text, is_named, *identity = self._pipe.recv()
            task_id, kind, attempt = identity
            context = Context(task_id, kind, attempt, _NoState(), lambda: self._reported.put(None))
            self._context = context
            ending = self._perform(function, text, is_named, context)
            with self._sending:
                self._send_report()
                self._context = None
                self._pipe.send(ending)

    def _perform(self, function: bytes, text: str, is_named: bool, context: Context) -> Ending:
        try:
            signature = _load(function)
        except BaseException as error:
            return endings.raised(error, context)
        if self._cancelled_job.value == self._job:
            return endings.NOT_STARTED
        with self._sending:
            self._pipe.send("started")
        return endings.call_blocking(signature, text, is_named, context, self._interruptibly)

    def _interruptibly(self, signature: Signature, value: Any, context: Context) -> Any:
        self._in_handler = True
        try:
            self._raise_if_interrupted()  # the signal may have come first
            return signature.call(value, context)
        finally:
            self._in_handler = False

    def _raise_if_interrupted(self) -> None:
        # The job's number tells a signal that came late, for the job before, from one for this job.
        if self._in_handler and self._context and self._cancelled_job.value == self._job:
            self._in_handler = False
            self._context._cancelled = True
            raise asyncio.CancelledError

    def _forward_reports(self) -> None:
        with suppress(OSError):  # the service is gone, and the guardian is about to end this too
            while True:
                self._reported.get()
                with self._sending:
                    self._send_report()
                time.sleep(REPORT_INTERVAL)

    def _send_report(self) -> None:
        if self._context and (progress := self._context._take_progress()):
            self._pipe.send(progress)


@functools.cache
def _load(function: bytes) -> Signature:
    return Signature(pickle.loads(function))
