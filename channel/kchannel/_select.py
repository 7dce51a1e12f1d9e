"""`select`: wait on several channels at once, and do exactly one operation.

All the clauses of a waiting `select` share one future. The first channel to complete it wins, and
from that instant every other channel sees a finished waiter and skips it.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from ._callbacks import call_each, log_all
from ._results import Success
from ._waiters import CLOSED, NOTHING, Waiter, any_waiting, expire_after, outcome_of

if TYPE_CHECKING:
    from ._channel import Channel

T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
Default = TypeVar("Default")


class Clause(ABC, Generic[T_co]):
    """An operation that `select` may choose. It does nothing by itself, and can be used again."""

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel

    @abstractmethod
    def _is_ready(self) -> bool:
        """Whether `_perform` would end without waiting."""

    @abstractmethod
    async def _perform(self) -> T_co: ...

    @abstractmethod
    def _enqueue(self, waiter: Waiter) -> None: ...

    @abstractmethod
    def _finish(self, outcome: Any) -> T_co:
        """Turn what the channel completed the waiter with into a value or an error."""


class Send(Clause[None]):
    def __init__(self, channel: Channel[A], element: A) -> None:
        super().__init__(channel)
        self._element = element

    def _is_ready(self) -> bool:
        channel = self._channel
        return (
            channel.is_closed_for_send
            or channel._dropping is not None
            or len(channel) < channel._limit
            or any_waiting(channel._receivers)
        )

    async def _perform(self) -> None:
        await self._channel.send(self._element)

    def _enqueue(self, waiter: Waiter) -> None:
        self._channel._senders[waiter] = self._element
        self._channel._just_pop = False

    def _finish(self, outcome: Any) -> None:
        if outcome is CLOSED:
            raise self._channel._ending().error()


class Receive(Clause[Any]):
    def _is_ready(self) -> bool:
        channel = self._channel
        return len(channel) > 0 or any_waiting(channel._senders) or channel.is_closed_for_receive

    async def _perform(self) -> Any:
        return await self._channel.receive()

    def _enqueue(self, waiter: Waiter) -> None:
        self._channel._receivers[waiter] = None
        self._channel._just_append = False

    def _finish(self, outcome: Any) -> Any:
        if outcome is CLOSED:
            raise self._channel._ending().error()
        self._channel._in_flight -= 1
        self._channel._release_receivers()
        return outcome


class ReceiveCatching(Receive):
    async def _perform(self) -> Any:
        return await self._channel.receive_catching()

    def _finish(self, outcome: Any) -> Any:
        return self._channel._ending() if outcome is CLOSED else Success(super()._finish(outcome))


class Share:
    """One clause's waiter."""

    __slots__ = ("_future", "_index")

    def __init__(self, future: asyncio.Future[Any], index: int) -> None:
        self._future = future
        self._index = index

    def done(self) -> bool:
        return self._future.done()

    def set_result(self, outcome: Any, /) -> None:
        self._future.set_result((self._index, outcome))


@overload
async def select(
    a: Clause[A],
    b: Clause[B],
    /,
    *,
    timeout: float | None = None,
    default: Default = ...,
) -> tuple[Literal[0], A] | tuple[Literal[1], B] | Default: ...
@overload
async def select(
    a: Clause[A],
    b: Clause[B],
    c: Clause[C],
    /,
    *,
    timeout: float | None = None,
    default: Default = ...,
) -> tuple[Literal[0], A] | tuple[Literal[1], B] | tuple[Literal[2], C] | Default: ...
@overload
async def select(
    a: Clause[A],
    b: Clause[B],
    c: Clause[C],
    d: Clause[D],
    /,
    *,
    timeout: float | None = None,
    default: Default = ...,
) -> (
    tuple[Literal[0], A]
    | tuple[Literal[1], B]
    | tuple[Literal[2], C]
    | tuple[Literal[3], D]
    | Default
): ...
@overload
async def select(
    a: Clause[A],
    b: Clause[B],
    c: Clause[C],
    d: Clause[D],
    e: Clause[E],
    /,
    *,
    timeout: float | None = None,
    default: Default = ...,
) -> (
    tuple[Literal[0], A]
    | tuple[Literal[1], B]
    | tuple[Literal[2], C]
    | tuple[Literal[3], D]
    | tuple[Literal[4], E]
    | Default
): ...
@overload
async def select(
    *clauses: Clause[A], timeout: float | None = None, default: Default = ...
) -> tuple[int, A] | Default: ...
async def select(
    *clauses: Clause[Any], timeout: float | None = None, default: Any = NOTHING
) -> Any:
    """Do the first clause that is ready, or else the first to become so. Returns `(index, value)`.

    The chosen clause acts as the plain operation does. The others take and report nothing.
    With `default`, returns that instead of waiting.

    Timed out: raises `TimeoutError`, and no clause happened.
    Cancelled: as for `receive` and `send`, so every element offered and not sent is reported.
    """
    _check(clauses, timeout, default)
    for index, clause in enumerate(clauses):
        if clause._is_ready():
            return index, await clause._perform()
    if default is not NOTHING:
        return default

    future = asyncio.get_running_loop().create_future()
    if timeout is not None:
        expire_after(future, timeout)
    shares = [Share(future, index) for index in range(len(clauses))]
    try:
        for clause, share in zip(clauses, shares, strict=True):
            clause._channel._bind_loop()
            clause._enqueue(share)
        chosen = await future
    except BaseException:
        chosen = outcome_of(future)
        _dequeue(clauses, shares)
        _abandon(clauses, chosen, future.get_loop())
        raise
    _dequeue(clauses, shares)
    if chosen is NOTHING:
        raise TimeoutError
    index, outcome = chosen
    return index, clauses[index]._finish(outcome)


def _check(clauses: Sequence[Clause[Any]], timeout: float | None, default: object) -> None:
    if not clauses:
        raise ValueError("select needs at least one clause")
    for clause in clauses:
        if not isinstance(clause, Clause):
            raise TypeError(f"select takes clauses, such as channel.on_receive(), not {clause!r}")
    if len({clause._channel for clause in clauses}) < len(clauses):
        raise ValueError("a channel can appear in only one clause of a select")
    if timeout is not None and default is not NOTHING:
        raise ValueError("give select a timeout or a default, not both")


def _dequeue(clauses: Sequence[Clause[Any]], shares: Sequence[Share]) -> None:
    for clause, share in zip(clauses, shares, strict=True):
        clause._channel._senders.pop(share, None)
        clause._channel._receivers.pop(share, None)


def _abandon(clauses: Sequence[Clause[Any]], chosen: Any, loop: asyncio.AbstractEventLoop) -> None:
    """The caller will never learn which clause won, so find an owner for every element."""
    # By identity: an object offered to several channels is one element, with one fate.
    settled: set[int] = set()
    if chosen is not NOTHING:
        index, outcome = chosen
        winner = clauses[index]
        if isinstance(winner, Send):
            settled.add(id(winner._element))
        else:
            winner._channel._give_back(outcome, loop)
    for clause in clauses:
        callback = clause._channel._on_undelivered
        if isinstance(clause, Send) and callback is not None and id(clause._element) not in settled:
            settled.add(id(clause._element))
            log_all(call_each(callback, [clause._element]), loop)
