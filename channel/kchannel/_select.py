"""`select`: wait on several channels at once, and do exactly one operation.

All the clauses of a waiting `select` share one future. The first channel to complete it wins, and
from that instant every other channel sees a finished waiter and skips it.
"""

import asyncio
from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar, overload

from ._waiters import NOTHING, Waiter, expire_after, outcome_of

T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
Default = TypeVar("Default")


class Clause(ABC, Generic[T_co]):
    """An operation that `select` may choose. It does nothing by itself, and can be used again."""

    _channel: object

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

    @abstractmethod
    def _dequeue(self, waiter: Waiter) -> None: ...

    def _abandon_win(self, outcome: Any, settled: set[int], loop: AbstractEventLoop) -> None:
        """This clause won, but its caller will never learn so."""

    def _abandon(self, settled: set[int], loop: AbstractEventLoop) -> None:
        """Report this clause's element, unless its identity is among the `settled` ones."""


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
        clause._dequeue(share)


def _abandon(clauses: Sequence[Clause[Any]], chosen: Any, loop: asyncio.AbstractEventLoop) -> None:
    """The caller will never learn which clause won, so find an owner for every element."""
    # By identity: an object offered to several channels is one element, with one fate.
    settled: set[int] = set()
    if chosen is not NOTHING:
        index, outcome = chosen
        clauses[index]._abandon_win(outcome, settled, loop)
    for clause in clauses:
        clause._abandon(settled, loop)
