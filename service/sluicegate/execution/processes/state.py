"""The settings of a worker process that a task may change, and that the next must not inherit."""

import asyncio
import os
import resource
import signal
import sys

_SIGNALS = sorted(signal.valid_signals())
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class WorkerState:
    """The process as it is now. What modules hold, such as a loaded model, is no part of it."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._environment = dict(os.environ)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._handlers = [signal.getsignal(number) for number in _SIGNALS]
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._idle_timers = [each for each in _TIMERS if not any(signal.getitimer(each))]
        self._lasting = _lasting_settings()

    def restore(self) -> bool:
        """Returns whether the process is as it was. If not, it must run no other task."""
        for timer in self._idle_timers:
            signal.setitimer(timer, 0)
        for number, handler in zip(_SIGNALS, self._handlers, strict=True):
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        sys.stdin, sys.stdout, sys.stderr = self._streams
        os.umask(self._umask)
        _forget_closed_loop()
        if (environment := dict(os.environ)) != self._environment:
            for name in environment.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
            if environment.get("TZ") != self._environment.get("TZ"):
                return False  # The C library has read it, and so may others.
        try:
            os.chdir(self._folder)
        except OSError:
            return False
        is_closed = any(getattr(stream, "closed", False) for stream in self._streams[1:])
        return not is_closed and _lasting_settings() == self._lasting


def _forget_closed_loop() -> None:
    """After `asyncio.run` or `loop.close`, the next task's `get_event_loop` would be of no use."""
    local = getattr(getattr(asyncio.events, "_event_loop_policy", None), "_local", None)
    if local is not None and (local._loop is None or local._loop.is_closed()):
        vars(local).clear()


def _lasting_settings() -> object:
    """A process may not be allowed to undo a change to these."""
    return (
        os.geteuid(),
        os.getegid(),
        os.getpriority(os.PRIO_PROCESS, 0),
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        [resource.getrlimit(limit) for limit in _LIMITS],
    )
