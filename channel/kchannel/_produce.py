"""`produce`: a producer task and its channel, which begin and end together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from ._capacity import RENDEZVOUS, Capacity, Overflow
from ._channel import Channel
from ._results import ChannelCancelled, Closed
from ._views import ReceiveChannel, SendChannel

T = TypeVar("T")


class ProducedChannel(Channel[T]):
    """Notes whether anyone was told why it ended, so that an error is raised exactly once."""

    cause_seen: BaseException | None = None

    def _ending(self) -> Closed:
        ending = super()._ending()
        self.cause_seen = ending.cause
        return ending


@asynccontextmanager
async def produce(
    producer: Callable[[SendChannel[T]], Awaitable[object]],
    capacity: Capacity = RENDEZVOUS,
    *,
    overflow: Overflow = Overflow.SUSPEND,
    on_undelivered: Callable[[T], object] | None = None,
) -> AsyncIterator[ReceiveChannel[T]]:
    """Run `producer(channel)` in a task for as long as the block lasts.

    When the producer ends, the channel is closed, with its error as the cause. When the block ends,
    the channel and the producer are cancelled, and the producer's cleanup is waited for. An error
    that the consumer did not receive from the channel is raised then.
    """
    channel = ProducedChannel(capacity, overflow=overflow, on_undelivered=on_undelivered)
    failure: Exception | None = None

    async def run() -> None:
        nonlocal failure
        try:
            await producer(channel)
        except ChannelCancelled as error:
            if not channel._cancelled:  # another channel's; this one's only means "stop"
                failure = error
        except Exception as error:
            failure = error
        except BaseException as error:
            channel.close(error)
            raise
        channel.close(failure)

    task = asyncio.create_task(run())
    try:
        with channel.consume():
            yield channel
    finally:
        try:
            await _stop(task)
        finally:
            if failure is not None and failure is not channel.cause_seen:
                raise failure


async def _stop(task: asyncio.Task[None]) -> None:
    """Cancel once, and wait for the cleanup even if the waiting task is itself cancelled."""
    task.cancel()
    interruption = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            interruption = error
    if interruption is not None:
        raise interruption
    if not task.cancelled():
        task.result()  # a close handler's error
