"""A waiting operation is a future. Whoever completes it first decides how the operation ends."""

import asyncio
import enum
from collections.abc import Iterable
from typing import Any, Final, Literal, Protocol, TypeAlias


class Signal(enum.Enum):
    """What a waiter is completed with, other than an element."""

    NOTHING = enum.auto()  # no element moved: not ready, timed out or cancelled
    TAKEN = enum.auto()  # the sender's element is in the buffer or with a receiver
    CLOSED = enum.auto()  # the channel has ended, and has reported the sender's element


NOTHING: Final = Signal.NOTHING
TAKEN: Final = Signal.TAKEN
CLOSED: Final = Signal.CLOSED

Nothing: TypeAlias = Literal[Signal.NOTHING]
Ended: TypeAlias = Literal[Signal.CLOSED]


class Waiter(Protocol):
    """A future, or one clause's share in the future of a `select`.

    One that is done but still queued has timed out, been cancelled or lost its `select`. Its task
    removes it on resuming, and until then everyone skips it.
    """

    def done(self) -> bool: ...
    def set_result(self, outcome: Any, /) -> None: ...


def any_waiting(waiters: Iterable[Waiter]) -> bool:
    return not all(waiter.done() for waiter in waiters)


def count_waiting(waiters: Iterable[Waiter]) -> int:
    return sum(not waiter.done() for waiter in waiters)


def outcome_of(future: asyncio.Future[Any]) -> Any:
    """What had happened to an operation by the time its task was cancelled."""
    return future.result() if future.done() and not future.cancelled() else NOTHING


def expire_after(future: asyncio.Future[Any], timeout: float) -> None:
    """The timer competes for the future like any peer, which is what makes a timeout atomic."""
    if timeout > 0:
        timer = future.get_loop().call_later(timeout, _expire, future)
        future.add_done_callback(lambda _: timer.cancel())
    else:
        _expire(future)


def _expire(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_result(NOTHING)
