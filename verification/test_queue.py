"""`BoundedTaskQueue` keeps enqueued, taken and processed apart."""

import asyncio

import pytest

from kchannel import ChannelClosed
from sluicegate import BoundedTaskQueue
from tests.support.gates import Gate


async def as_it_is(item):
    return item


async def started(coroutine):
    """Runs it up to the point where it waits."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_a_send_waits_for_room_and_not_for_the_work(claim):
    queue, work = BoundedTaskQueue(1), Gate()
    await queue.enqueue("first")
    second = await started(queue.enqueue("second"))
    claim("capacity 1: the second send has returned", second.done(), False)

    consumer = asyncio.create_task(queue.consume_one(lambda _: work.hold()))
    await second
    await work.reached()
    claim(
        "it returns once the first item is taken; that item's work is done", consumer.done(), False
    )
    work.open()
    await consumer


async def test_a_cancelled_sender_leaves_nothing_in_the_queue(claim):
    undelivered = []
    queue = BoundedTaskQueue(1, undelivered.append)
    await queue.enqueue("first")
    sender = await started(queue.enqueue("second"))
    sender.cancel()
    await asyncio.wait([sender])
    queue.close()
    consumed = [await queue.consume_one(as_it_is) for _ in range(2)]
    claim("after a waiting sender is cancelled, consumed", consumed, ["first", None])
    claim("and reported", undelivered, ["second"])


async def test_close_refuses_new_items_and_drains_the_accepted_ones(claim):
    queue = BoundedTaskQueue(2)
    await queue.enqueue("a")
    await queue.enqueue("b")
    queue.close()
    with pytest.raises(ChannelClosed):
        await queue.enqueue("c")
    claim("after close, try_enqueue says closed", queue.try_enqueue("c").is_closed, True)
    claim(
        "and consume_one gives",
        [await queue.consume_one(as_it_is) for _ in "abc"],
        ["a", "b", None],
    )


async def test_cancel_reports_only_what_was_never_taken(claim):
    undelivered, failure = [], ValueError("from process")
    queue = BoundedTaskQueue(2, undelivered.append)
    await queue.enqueue("taken")
    await queue.enqueue("waiting")

    async def fail(item):
        raise failure

    with pytest.raises(ValueError) as raised:
        await queue.consume_one(fail)
    claim("the exception from process comes through unchanged", raised.value is failure, True)
    queue.cancel()
    queue.cancel()
    claim("cancel, called twice, reports", undelivered, ["waiting"])
    claim("and consume_one then gives", await queue.consume_one(as_it_is), None)
