"""The channel: a buffer between a queue of waiting senders and a queue of waiting receivers.

Elements are handed over directly. Whoever finds a waiter completes that waiter's operation before
waking it, so a latecomer has nothing to overtake. Hence receivers wait only while the buffer is
empty, and senders only while it is full.
"""

import asyncio
import operator
from asyncio import Future
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat, starmap
from threading import get_ident
from typing import Any, Generic, Self, TypeVar

from ._callbacks import call_each, log_all, raise_all, require_plain_function
from ._capacity import RENDEZVOUS, Capacity, Overflow, resolve
from ._results import (
    EMPTY,
    FULL,
    SENT,
    ChannelClosed,
    ChannelResult,
    Closed,
    Success,
    as_cancellation,
    check_cause,
)
from ._select import Clause
from ._waiters import (
    CLOSED,
    NOTHING,
    TAKEN,
    Ended,
    Nothing,
    Signal,
    Waiter,
    any_waiting,
    count_waiting,
    expire_after,
    outcome_of,
)

T = TypeVar("T")


class Channel(Generic[T]):
    """A fair, closeable channel between the tasks of one event loop.

    An element always has one owner. Once sent, it is either received or given to `on_undelivered`,
    exactly once; the latter is called *reporting* it. An operation that need not wait does not
    yield to the loop.
    """

    def __init__(
        self,
        capacity: Capacity = RENDEZVOUS,
        *,
        overflow: Overflow = Overflow.SUSPEND,
        on_undelivered: Callable[[T], object] | None = None,
    ) -> None:
        if on_undelivered is not None:
            require_plain_function("on_undelivered", on_undelivered)
        self._capacity = capacity
        self._limit, overflow = resolve(capacity, overflow)
        self._dropping = None if overflow is Overflow.SUSPEND else overflow
        self._on_undelivered = on_undelivered
        self._on_close: Callable[[BaseException | None], object] | None = None
        self._buffer: deque[T] = deque()
        self._senders: OrderedDict[Waiter, T] = OrderedDict()
        self._receivers: OrderedDict[Waiter, None] = OrderedDict()
        self._in_flight = 0  # elements handed to receivers that have yet to resume
        self._returned = 0  # elements at the buffer's front that cancelled receivers gave back
        self._closed: Closed | None = None
        self._cancelled = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: int | None = None
        # Shortcuts past the checks of `send` and `receive`. False is always safe.
        self._just_append = True  # open, and no receiver waits
        self._just_pop = True  # no sender waits, and nothing was given back

    # Sending

    async def send(self, element: T, timeout: float | None = None) -> None:
        """Send `element`, waiting for room or a receiver.

        Timed out: raises `TimeoutError`, and the element is still the caller's.
        Cancelled: the element is reported, unless it had been taken already.
        Closed: reports the element and raises. A send that was waiting outlives `close`.
        """
        if not self._just_append:
            if self._closed is not None:
                self._report(element)
                raise self._closed.error()
            if self._receivers and self._hand_to_receiver(element):
                return
            self._just_append = True
        if len(self._buffer) < self._limit:
            self._buffer.append(element)
            return
        if self._dropping:
            self._report(self._drop_for(element))
            return
        waiter = self._new_waiter(timeout)
        self._senders[waiter] = element
        self._just_pop = False
        try:
            outcome = await waiter
        except BaseException:
            self._senders.pop(waiter, None)
            if outcome_of(waiter) is NOTHING:
                log_all(call_each(self._on_undelivered, [element]), waiter.get_loop())
            raise
        if outcome is not TAKEN:
            self._senders.pop(waiter, None)
            raise TimeoutError if outcome is NOTHING else self._ending().error()

    def try_send(self, element: T) -> ChannelResult[None]:
        """Send without waiting. On failure the element is still the caller's."""
        self._check_thread()
        if self._closed is not None:
            return self._closed
        if self._receivers and self._hand_to_receiver(element):
            return SENT
        if len(self._buffer) < self._limit:
            self._buffer.append(element)
        elif self._dropping is Overflow.DROP_OLDEST:
            self._report(self._drop_for(element))
        elif self._dropping is None:
            return FULL
        return SENT  # also when DROP_LATEST dropped it, unreported, as in Kotlin

    async def send_many(self, elements: Iterable[T]) -> None:
        """Send each element in turn. If that ends early, all the unsent ones are reported."""
        batch, position = list(elements), 0
        try:
            while position < len(batch):
                room = self._limit - len(self._buffer)
                if room > 0 and not self._receivers and self._closed is None:
                    self._buffer.extend(batch[position : position + room])
                    position += room
                else:
                    position += 1  # from here, `send` answers for this one
                    await self.send(batch[position - 1])
        except BaseException as error:
            errors = call_each(self._on_undelivered, batch[position:])
            if isinstance(error, asyncio.CancelledError):
                log_all(errors, asyncio.get_running_loop())
            else:
                raise_all(errors)
            raise

    # Receiving

    async def receive(self, timeout: float | None = None) -> T:
        """Take the next element, waiting for one.

        Timed out: raises `TimeoutError`, and nothing was taken.
        Cancelled: an element already handed over is reported or, with no callback, put back.
        Closed: once nothing is left, raises the cause given to `close`, or `ChannelClosed`.
        """
        if self._just_pop and self._buffer:
            return self._buffer.popleft()
        if (self._buffer or self._senders) and (element := self._take()) is not NOTHING:
            return element
        if self._closed is not None and self.is_closed_for_receive:
            raise self._ending().error()
        waiter = self._new_waiter(timeout)
        self._receivers[waiter] = None
        self._just_append = False
        try:
            outcome: T | Ended | Nothing = await waiter
        except BaseException:
            self._receivers.pop(waiter, None)
            self._give_back(outcome_of(waiter), waiter.get_loop())
            raise
        if outcome is NOTHING or outcome is CLOSED:
            self._receivers.pop(waiter, None)
            raise TimeoutError if outcome is NOTHING else self._ending().error()
        self._in_flight -= 1
        if self._closed is not None:
            self._release_receivers()
        return outcome

    async def receive_catching(self, timeout: float | None = None) -> ChannelResult[T]:
        """Like `receive`, but the end of the channel is a result. A timeout still raises."""
        try:
            return Success(await self.receive(timeout))
        except BaseException as error:
            if self._closed is not None and self._closed.raised(error):
                return self._closed
            raise

    def try_receive(self) -> ChannelResult[T]:
        """Receive without waiting."""
        self._check_thread()
        if (element := self._take()) is not NOTHING:
            return Success(element)
        return self._ending() if self.is_closed_for_receive else EMPTY

    async def receive_many(self, limit: int, timeout: float | None = None) -> list[T]:
        """Wait as `receive` does for one element, then take what is there, up to `limit` in all."""
        if operator.index(limit) < 1:
            raise ValueError(f"limit must be 1 or more, not {limit}")
        batch = [await self.receive(timeout)]
        while len(batch) < limit and self._senders and (element := self._take()) is not NOTHING:
            batch.append(element)
        count = min(limit - len(batch), len(self._buffer))
        batch += starmap(self._buffer.popleft, repeat((), count))  # a loop, but in C
        self._returned = max(0, self._returned - count)
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        """Like `receive`, but a `close` with no cause ends the iteration."""
        if self._just_pop and self._buffer:
            return self._buffer.popleft()
        try:
            return await self.receive()
        except ChannelClosed:
            if self._ending().cause is None:
                raise StopAsyncIteration from None
            raise

    # Clauses for `select`

    def on_send(self, element: T) -> Clause[None]:
        return Send(self, element)

    def on_receive(self) -> Clause[T]:
        return Receive(self)

    def on_receive_catching(self) -> Clause[ChannelResult[T]]:
        return ReceiveCatching(self)

    # Ending

    def close(self, cause: BaseException | None = None) -> bool:
        """Refuse new sends. What is buffered, and senders already waiting, are still delivered.

        Returns whether this call closed the channel. The first cause stands.
        """
        check_cause(cause)
        self._check_thread()
        if isinstance(cause, asyncio.CancelledError):
            cause = as_cancellation(cause)  # receivers must not seem to be cancelled themselves
        if self._closed is not None:
            return False
        self._closed = Closed(cause)
        self._just_append = False
        self._release_receivers()
        raise_all(call_each(self._on_close, [cause]))
        return True

    def cancel(self, cause: BaseException | None = None) -> None:
        """Close, and report what is buffered and what waiting senders hold, oldest first."""
        check_cause(cause)
        self._check_thread()
        on_close = self._on_close if self._closed is None else None
        if self._closed is None:
            self._closed = Closed(as_cancellation(cause))
        self._cancelled = True
        self._just_append = False
        discarded = list(self._buffer)
        self._buffer.clear()
        self._returned = 0
        while self._senders:
            sender, element = self._senders.popitem(False)
            if not sender.done():
                sender.set_result(CLOSED)
                discarded.append(element)
        self._release_receivers()
        # Callbacks come last, so one that re-enters finds the channel in its final state.
        errors = call_each(self._on_undelivered, discarded)
        raise_all(errors + call_each(on_close, [self._closed.cause]))

    @contextmanager
    def consume(self) -> Iterator[Self]:
        """A block that cancels the channel on exit, so no sender waits for a departed consumer."""
        try:
            yield self
        except BaseException as error:
            self.cancel(error)
            raise
        self.cancel()

    def invoke_on_close(self, handler: Callable[[BaseException | None], object]) -> None:
        """Call `handler(cause)` once, on `close` or `cancel`, or now if that has happened."""
        require_plain_function("handler", handler)
        if self._on_close is not None:
            raise RuntimeError("the channel already has a close handler")
        self._on_close = handler
        if self._closed is not None:
            raise_all(call_each(handler, [self._closed.cause]))

    # Looking

    @property
    def is_closed_for_send(self) -> bool:
        return self._closed is not None

    @property
    def is_closed_for_receive(self) -> bool:
        """Closed, with no element left and none that could still come back."""
        if self._closed is None or self._buffer or (self._in_flight and self._takes_back()):
            return False
        return not any_waiting(self._senders)

    @property
    def waiting_senders(self) -> int:
        return count_waiting(self._senders)

    @property
    def waiting_receivers(self) -> int:
        return count_waiting(self._receivers)

    def __len__(self) -> int:
        """The number of buffered elements."""
        return len(self._buffer)

    def __bool__(self) -> bool:
        return True  # or `channel or Channel()` would replace an empty one

    def __repr__(self) -> str:
        state = "cancelled" if self._cancelled else "open" if self._closed is None else "closed"
        overflow = f" overflow={self._dropping.name}" if self._dropping else ""
        return (
            f"<Channel {state} capacity={self._capacity!r}{overflow} buffered={len(self)}"
            f" waiting_senders={self.waiting_senders} waiting_receivers={self.waiting_receivers}>"
        )

    # Moving elements

    def _hand_to_receiver(self, element: T) -> bool:
        if get_ident() != self._thread:
            self._check_thread()
        while self._receivers:
            receiver, _ = self._receivers.popitem(False)
            if not receiver.done():
                receiver.set_result(element)
                self._in_flight += 1
                return True
        return False

    def _take(self) -> T | Nothing:
        """The next element, if any. The longest-waiting sender gets the room this frees."""
        if self._senders and len(self._buffer) <= self._limit:
            if get_ident() != self._thread:
                self._check_thread()
            while self._senders:
                sender, element = self._senders.popitem(False)
                if not sender.done():
                    sender.set_result(TAKEN)
                    self._buffer.append(element)
                    break
        if self._returned:
            self._returned -= 1
        elif not self._senders:
            self._just_pop = True
        return self._buffer.popleft() if self._buffer else NOTHING

    def _drop_for(self, element: T) -> T:
        """Apply the overflow policy to a full buffer, and return the element it drops."""
        if self._dropping is Overflow.DROP_LATEST:
            return element
        self._buffer.append(element)
        self._returned = max(0, self._returned - 1)
        return self._buffer.popleft()

    def _report(self, element: T) -> None:
        if self._on_undelivered is not None:
            raise_all(call_each(self._on_undelivered, [element]))

    def _takes_back(self) -> bool:
        return self._on_undelivered is None and not self._cancelled

    def _give_back(self, element: T | Signal, loop: asyncio.AbstractEventLoop) -> None:
        """Find an owner for what a cancelled receiver had been handed, if anything."""
        if isinstance(element, Signal):
            return
        if not self._takes_back():
            log_all(call_each(self._on_undelivered, [element]), loop)
        elif not self._hand_to_receiver(element):
            self._buffer.insert(self._returned, element)
            self._returned += 1
            self._just_pop = False
            if self._dropping is Overflow.DROP_OLDEST and len(self._buffer) > self._limit:
                self._take()
        self._in_flight -= 1

    def _release_receivers(self) -> None:
        """Tell waiting receivers that the channel has ended, if it has."""
        if self._receivers and self.is_closed_for_receive:
            for receiver in self._receivers:
                if not receiver.done():
                    receiver.set_result(CLOSED)
            self._receivers.clear()

    def _ending(self) -> Closed:
        assert self._closed is not None
        return self._closed

    # Waiting

    def _new_waiter(self, timeout: float | None) -> Future[Any]:
        # The loop is remembered because, before Python 3.12, asking for it is a system call.
        if self._loop is None or not self._loop.is_running():
            self._bind_loop()
        waiter: Future[Any] = Future(loop=self._loop)
        if timeout is not None:
            expire_after(waiter, timeout)
        return waiter

    def _bind_loop(self) -> None:
        self._check_thread()
        self._loop, self._thread = asyncio.get_running_loop(), get_ident()

    def _check_thread(self) -> None:
        """A waiter completed from another thread would not wake its loop: refuse, never hang."""
        if get_ident() != self._thread and self._loop is not None and self._loop.is_running():
            raise RuntimeError(
                "this channel is used by an event loop in another thread; use a ThreadBridge"
            )


# The clauses of `select` are operations of the channel, and work on its queues.


class Send(Clause[None]):
    _channel: Channel[Any]

    def __init__(self, channel: Channel[T], element: T) -> None:
        self._channel = channel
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
        self._channel._bind_loop()
        self._channel._senders[waiter] = self._element
        self._channel._just_pop = False

    def _finish(self, outcome: Any) -> None:
        if outcome is CLOSED:
            raise self._channel._ending().error()

    def _dequeue(self, waiter: Waiter) -> None:
        self._channel._senders.pop(waiter, None)

    def _abandon_win(
        self, outcome: Any, settled: set[int], loop: asyncio.AbstractEventLoop
    ) -> None:
        settled.add(id(self._element))

    def _abandon(self, settled: set[int], loop: asyncio.AbstractEventLoop) -> None:
        callback = self._channel._on_undelivered
        if callback is not None and id(self._element) not in settled:
            settled.add(id(self._element))
            log_all(call_each(callback, [self._element]), loop)


class Receive(Clause[Any]):
    _channel: Channel[Any]

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel

    def _is_ready(self) -> bool:
        channel = self._channel
        return len(channel) > 0 or any_waiting(channel._senders) or channel.is_closed_for_receive

    async def _perform(self) -> Any:
        return await self._channel.receive()

    def _enqueue(self, waiter: Waiter) -> None:
        self._channel._bind_loop()
        self._channel._receivers[waiter] = None
        self._channel._just_append = False

    def _finish(self, outcome: Any) -> Any:
        if outcome is CLOSED:
            raise self._channel._ending().error()
        self._channel._in_flight -= 1
        self._channel._release_receivers()
        return outcome

    def _dequeue(self, waiter: Waiter) -> None:
        self._channel._receivers.pop(waiter, None)

    def _abandon_win(
        self, outcome: Any, settled: set[int], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._channel._give_back(outcome, loop)


class ReceiveCatching(Receive):
    async def _perform(self) -> Any:
        return await self._channel.receive_catching()

    def _finish(self, outcome: Any) -> Any:
        return self._channel._ending() if outcome is CLOSED else Success(super()._finish(outcome))
