"""Keeps what belongs to the service out of a child that a handler forks.

A fork copies every descriptor and signal handler. A child that kept ours would pass its own
SIGTERM on to the service, and would hold the port and the store's locks after the service had
died. So each part of the service names what is its own, and the child gives that up before it
runs any other code. Everything else stays, because the child may need what the user opened.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

generation = 0
"""How many forks lie between the first process and this one."""

_withheld: dict[object, tuple[int, tuple[int, int] | None]] = {}
_cleanups: list[Callable[[], None]] = []
_lock = threading.RLock()
_masks: list[Iterable[int]] = []
_awaited: set[threading.Lock] = set()
_held: list[threading.Lock] = []


def withhold(descriptor: int) -> Callable[[], object]:
    """Keeps a descriptor out of forks. Call the function that is returned when it is closed."""
    key = object()
    _withheld[key] = descriptor, identity(descriptor)
    return lambda: _withheld.pop(key, None)


@contextmanager
def postponed() -> Iterator[None]:
    """No other thread forks meanwhile, so a descriptor can be opened and withheld in one step."""
    with _lock:
        yield


@contextmanager
def postponing_lock() -> Iterator[threading.Lock]:
    """A lock that every fork waits for. Unlike `postponed`, its holder waits for no other."""
    _awaited.add(lock := threading.Lock())
    try:
        yield lock
    finally:
        _awaited.discard(lock)


@contextmanager
def in_each_child(cleanup: Callable[[], None]) -> Iterator[None]:
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        with suppress(ValueError):  # In a child, it has run and is gone.
            _cleanups.remove(cleanup)


def drop(descriptor: int, access: int = os.O_RDWR) -> None:
    """The number stays taken, so that its old owner can never close or write another file."""
    null = os.open(os.devnull, access)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def open_descriptors() -> list[int]:
    """All but the standard streams."""
    for folder in ("/proc/self/fd", "/dev/fd"):
        with suppress(OSError):
            return [number for number in map(int, os.listdir(folder)) if number > 2]
    return []


def reset_signals(is_ours: Callable[[int, Any], bool]) -> None:
    """Gives each signal whose Python handler is ours the handling of a new process."""
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)) and is_ours(number, handler):
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)


def identity(descriptor: int) -> tuple[int, int] | None:
    """What tells an open file from another that later gets its number. None if it is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _before_fork() -> None:
    _lock.acquire()
    # A pool may stop its child at once. That signal has to wait until our handlers are gone.
    _masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS))
    for lock in _awaited.copy():
        lock.acquire()
        _held.append(lock)


def _in_parent() -> None:
    try:
        while _held:
            _held.pop().release()
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop())
    finally:  # A signal's handler may raise as soon as the mask is lifted.
        _lock.release()


def _in_child() -> None:
    global generation, _lock
    generation += 1
    _lock = threading.RLock()
    _awaited.clear()
    _held.clear()
    try:
        while _cleanups:  # These come first, as they may look at a withheld descriptor.
            _cleanups.pop()()
    finally:
        while _withheld:
            _, (descriptor, before) = _withheld.popitem()
            with suppress(OSError):
                # It may have been closed a moment ago, and its number given to another file.
                if before and identity(descriptor) == before:
                    drop(descriptor)
        if _masks:  # A server that forks from C may call only this hook.
            signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop())


if hasattr(os, "register_at_fork"):  # Windows has no fork, and can still run a client.
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
