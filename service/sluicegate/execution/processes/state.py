"""The settings of a worker process that a task may change, and that the next must not inherit."""

import os
import resource
import signal
import sys

from sluicegate.runtime import interpreter

_SIGNALS = sorted(signal.valid_signals())
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class WorkerState:
    """A snapshot of the process. It leaves out module globals, such as a loaded model."""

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
        interpreter.forget_closed_loop()
        if (environment := dict(os.environ)) != self._environment:
            for name in environment.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
            if environment.get("TZ") != self._environment.get("TZ"):
                return False  # The C library keeps the time zone that it has read.
        try:
            os.chdir(self._folder)
        except OSError:
            return False
        is_closed = any(getattr(stream, "closed", False) for stream in self._streams[1:])
        return not is_closed and _lasting_settings() == self._lasting


def resident_memory() -> int:
    """This process's resident memory, in bytes.

    On Linux, the peak would not do: it includes the service's memory from before the `exec`.
    """
    if sys.platform == "linux":
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _lasting_settings() -> object:
    """The settings that a process may not be allowed to change back."""
    return (
        os.geteuid(),
        os.getegid(),
        os.getpriority(os.PRIO_PROCESS, 0),
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        [resource.getrlimit(limit) for limit in _LIMITS],
    )
