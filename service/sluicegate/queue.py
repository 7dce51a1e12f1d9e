"""A bounded queue that keeps "taken" and "processed" apart."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from kchannel import Channel, ChannelResult

T = TypeVar("T")
R = TypeVar("R")


class BoundedTaskQueue(Generic[T]):
    """Hands items to consumers in order, and makes producers wait while it is full.

    An item belongs to the queue until a consumer takes it, and to that consumer afterwards.
    `on_undelivered` is called once for each item that is enqueued and never taken.
    """

    def __init__(self, capacity: int, on_undelivered: Callable[[T], object] | None = None) -> None:
        self._channel = Channel[T](capacity, on_undelivered=on_undelivered)

    async def enqueue(self, item: T) -> None:
        """Wait for room, not for the item's work. Raises `ChannelClosed` once closed."""
        await self._channel.send(item)

    def try_enqueue(self, item: T) -> ChannelResult[None]:
        """Enqueue without waiting. Unless the result `is_success`, the item is still yours."""
        return self._channel.try_send(item)

    async def consume_one(self, process: Callable[[T], Awaitable[R]]) -> R | None:
        """Take one item and return what `process` makes of it, or `None` if the queue has ended.

        If `process` raises, the exception comes through unchanged. The item was taken, so it is
        not reported as undelivered.
        """
        taken = await self._channel.receive_catching()
        return await process(taken.value) if taken.is_success else None

    def close(self) -> bool:
        """Refuse new items; the accepted ones are still consumed. False if already closed."""
        return self._channel.close()

    def cancel(self) -> None:
        """Refuse new items, and report each one not yet taken to `on_undelivered`."""
        self._channel.cancel()
