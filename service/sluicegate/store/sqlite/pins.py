"""Keeps SQLite's lasting locks in force when other code in the process reads the store's files.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any descriptor
of that file, as a handler that archives its folder does. Another process would then take itself
for the only user, and reset the log's index or delete the log.

A pin repeats such a lock as an open file description lock, which belongs to one descriptor. The
byte ranges are part of SQLite's file format: see https://sqlite.org/walformat.html.
"""

import fcntl
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sluicegate.runtime import forks

# Each is a start and a length.
DATABASE_IN_USE = 2**30 + 2, 510  # Whoever can lock these for writing may delete the log.
INDEX_IN_USE = 128, 1  # Whoever can lock this byte of the -shm file for writing resets that file.

_LINUX_LOCK = struct.Struct("hhqqi0q")

_lock = threading.Lock()
_idle: dict[int, Callable[[], object]] = {}  # By descriptor: what ends its withholding from forks.
os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def pinned(path: str, span: tuple[int, int]) -> Iterator[None]:
    with borrowed(path) as descriptor:
        _set_lock(descriptor, fcntl.F_RDLCK, *span)
        try:
            yield
        finally:
            _set_lock(descriptor, fcntl.F_UNLCK, *span)


@contextmanager
def borrowed(path: str) -> Iterator[int]:
    """A descriptor for reading, which stays open afterwards until `close_idle` finds that safe."""
    file = os.stat(path)
    with _lock:
        spare = [each for each in _idle if forks.identity(each) == (file.st_dev, file.st_ino)]
        descriptor = spare[0] if spare else os.open(path, os.O_RDONLY)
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


def mark_time(descriptor: int, seconds: float) -> None:
    """Shows a time to other processes as the length of a lock, which never waits for the disk."""
    if sys.platform == "linux":  # Elsewhere this lock would conflict with a `flock` of the file.
        _set_lock(descriptor, fcntl.F_RDLCK, 0, int(seconds * 1000) + 1)


def has_mark_since(descriptor: int, seconds: float) -> bool:
    if sys.platform == "linux":
        request = _LINUX_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, int(seconds * 1000), 0, 0)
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
