"""The locks that keep a SQLite file safe when handlers share its process: turns and pins.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any descriptor
of that file, as a handler that archives its folder does. Two other sorts of lock stay in force.

A *turn* is the right to write, and is a `flock`. Its holder needs the GIL to give it back, and a
handler may keep the GIL for minutes. Other processes may go past such a holder, since no Python
runs in its process that could close a file. They must not go past one that only waits for the disk.
So a thread of each holder shows that its Python still runs.

A *pin* repeats one of SQLite's lasting locks as an open file description lock, which belongs to one
descriptor. Without it, another process would take itself for the only user, and reset the log's
index or delete the log. The byte ranges are in https://sqlite.org/walformat.html.
"""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from sluicegate.runtime import forks

# The byte ranges to pin, each as a start and a length.
DATABASE_IN_USE = 2**30 + 2, 510  # Whoever can lock these for writing may delete the log.
INDEX_IN_USE = 128, 1  # Whoever can lock this byte of the -shm file for writing resets that file.

_WAITING = 2**60  # A process that waits for a turn locks this byte, so that the holder can tell.

_LINUX_LOCK = struct.Struct("hhqqi0q")

_lock = threading.Lock()
_idle: dict[int, Callable[[], object]] = {}  # By descriptor: what ends its withholding from forks.
os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def pinned(path: str, byte_range: tuple[int, int], access: int = os.O_RDONLY) -> Iterator[int]:
    with borrowed(path, access) as descriptor:
        _set_lock(descriptor, fcntl.F_RDLCK, *byte_range)
        try:
            yield descriptor
        finally:
            _set_lock(descriptor, fcntl.F_UNLCK, *byte_range)


@contextmanager
def borrowed(path: str, access: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor that stays open, for the file's next borrower, until `close_idle` is safe."""
    file = os.stat(path)
    with _lock:
        spare = [each for each in _idle if forks.identity(each) == (file.st_dev, file.st_ino)]
        descriptor = spare[0] if spare else os.open(path, access)
        forget = _idle.pop(descriptor, None) or forks.withhold(descriptor)
    try:
        yield descriptor
    finally:
        with _lock:
            _idle[descriptor] = forget


def close_idle() -> None:
    """Closes the descriptors of files on which no connection of this process can have a lock."""
    with _lock:
        others = forks.open_descriptors() if _idle else ()
        in_use = {forks.identity(each) for each in others if each not in _idle}
        for descriptor in [each for each in _idle if forks.identity(each) not in in_use]:
            _idle.pop(descriptor)()
            os.close(descriptor)


def _mark_time(descriptor: int, seconds: float) -> None:
    """Shows a time to other processes as the length of a lock, which never waits for the disk."""
    if sys.platform == "linux":  # Elsewhere this lock would conflict with a `flock` of the file.
        _set_lock(descriptor, fcntl.F_RDLCK, 0, int(seconds * 1000) + 1)


def _mark_waiting(descriptor: int, kind: int) -> None:
    if sys.platform == "linux":
        _set_lock(descriptor, kind, _WAITING, 1)


def _has_mark(descriptor: int, byte: int) -> bool:
    if sys.platform == "linux":
        request = _LINUX_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        with suppress(OSError):
            kind: int = _LINUX_LOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, request))[0]
            return kind != fcntl.F_UNLCK
    return False


def _set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "linux":
        request = _LINUX_LOCK.pack(kind, os.SEEK_SET, start, length, 0)
    else:
        request = struct.pack("qqihh", start, length, 0, kind, os.SEEK_SET)
    with suppress(AttributeError, OSError):  # A system that lacks these locks has only SQLite's.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


PULSE_INTERVAL = 0.1
TRY_INTERVAL = 0.0005
LONG_TURN = 0.005


class Holder(Enum):
    WE = auto()
    SLOW = auto()
    STUCK = auto()


class Turn:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_ours = False
        self._was_long = False
        self._waiting_since: float | None = None  # Kept, so that a stuck holder costs one wait.
        self._taken = threading.Event()
        self._closed = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="sluicegate-pulse", daemon=True)

    @contextmanager
    def take(self, patience: float, timeout: float) -> Iterator[Holder]:
        """Waits `timeout` for a slow holder, and `patience` for one that gives no sign of life."""
        # A `flock` has no queue, so a run of long turns would shut a waiting process out.
        if self._was_long and _has_mark(self._descriptor, _WAITING):
            time.sleep(3 * TRY_INTERVAL)
        if not try_lock(self._descriptor):
            _mark_waiting(self._descriptor, fcntl.F_RDLCK)
            try:
                holder = self._wait(patience, timeout)
            finally:
                _mark_waiting(self._descriptor, fcntl.F_UNLCK)
            if holder is not Holder.WE:
                yield holder
                return
        began = time.monotonic()
        try:
            self._is_ours, self._waiting_since = True, None
            self._taken.set()
            if self._pulse.ident is None:
                self._pulse.start()
            yield Holder.WE
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._is_ours, self._was_long = False, time.monotonic() > began + LONG_TURN

    def close(self) -> None:
        self._closed.set()
        self._taken.set()
        if self._pulse.is_alive():
            self._pulse.join()

    def _wait(self, patience: float, timeout: float) -> Holder:
        deadline = (now := time.monotonic()) + timeout
        while not try_lock(self._descriptor):  # flock itself has no timeout.
            before, now = now, time.monotonic()
            if now - before > patience:  # This process stood still, as when a handler has the GIL.
                deadline += now - before
            self._waiting_since = self._waiting_since or now
            if now >= self._waiting_since + patience:
                if not _has_mark(self._descriptor, int(self._waiting_since * 1000)):
                    return Holder.STUCK
                self._waiting_since = now
            if now >= deadline:
                return Holder.SLOW
            time.sleep(TRY_INTERVAL)
        return Holder.WE

    def _beat(self) -> None:
        while self._taken.wait() and not self._closed.wait(PULSE_INTERVAL):
            _mark_time(self._descriptor, time.monotonic())
            self._taken.clear()
            if self._is_ours or self._closed.is_set():
                self._taken.set()


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
