"""The turn to write to a SQLite file, and how to tell a slow holder from a stuck one.

SQLite's write lock is not enough to keep commits apart: a process loses that lock when a handler
closes the -shm file, as one that archives its folder does. A turn is a `flock`, which stays.

A holder needs the GIL to give the turn back, and a handler may keep the GIL for minutes. Others may
go past such a holder, since no Python runs in its process that could close a file. They must not go
past one that only waits for the disk. So a thread of each holder shows that its Python still runs.
"""

import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from sluicegate.store.sqlite import pins

PULSE_INTERVAL = 0.1


class Holder(Enum):
    WE = auto()
    SLOW = auto()
    STUCK = auto()


class Turn:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_ours = False
        self._waiting_since: float | None = None  # Kept, so that a stuck holder costs one wait.
        self._taken = threading.Event()
        self._closed = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="sluicegate-pulse", daemon=True)

    @contextmanager
    def take(self, patience: float, timeout: float) -> Iterator[Holder]:
        """Waits `timeout` for a slow holder, and `patience` for one that gives no sign of life."""
        if (holder := self._wait(patience, timeout)) is not Holder.WE:
            yield holder
            return
        try:
            self._is_ours, self._waiting_since = True, None
            self._taken.set()
            if self._pulse.ident is None:
                self._pulse.start()
            yield holder
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._is_ours = False

    def close(self) -> None:
        self._closed.set()
        self._taken.set()
        if self._pulse.is_alive():
            self._pulse.join()

    def _wait(self, patience: float, timeout: float) -> Holder:
        deadline = time.monotonic() + timeout
        while not try_lock(self._descriptor):  # flock itself has no timeout.
            now = time.monotonic()
            self._waiting_since = self._waiting_since or now
            if now >= self._waiting_since + patience:
                if not pins.has_mark_since(self._descriptor, self._waiting_since):
                    return Holder.STUCK
                self._waiting_since = now
            if now >= deadline:
                return Holder.SLOW
            time.sleep(0.0005)
        return Holder.WE

    def _beat(self) -> None:
        while self._taken.wait() and not self._closed.wait(PULSE_INTERVAL):
            pins.mark_time(self._descriptor, time.monotonic())
            self._taken.clear()
            if self._is_ours or self._closed.is_set():
                self._taken.set()


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
