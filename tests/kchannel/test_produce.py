import asyncio

import pytest

from kchannel import Channel, ChannelCancelled, produce
from tests.kchannel.support import settle, start


async def send_then_fail(channel):
    await channel.send(1)
    raise OSError


async def test_the_channel_closes_when_the_producer_returns():
    async with produce(lambda channel: channel.send_many(range(3))) as numbers:
        assert [number async for number in numbers] == [0, 1, 2]


async def test_the_producers_error_reaches_the_consumer_after_its_elements_and_only_once():
    async with produce(send_then_fail, capacity=1) as numbers:
        assert await numbers.receive() == 1
        with pytest.raises(OSError):
            await numbers.receive()


async def test_an_error_the_consumer_never_received_is_raised_on_exit():
    with pytest.raises(OSError):
        async with produce(send_then_fail, capacity=1) as numbers:
            await settle()
            assert await numbers.receive() == 1


async def test_another_channels_cancellation_is_an_error_like_any_other():
    upstream = Channel()
    upstream.cancel()
    async with produce(lambda channel: upstream.receive()) as numbers:
        with pytest.raises(ChannelCancelled):
            await numbers.receive()


async def test_a_producer_that_is_cancelled_does_not_look_finished():
    async def cancelled(channel):
        raise asyncio.CancelledError

    async with produce(cancelled) as numbers:
        with pytest.raises(ChannelCancelled):
            await anext(numbers)


async def test_an_early_exit_stops_the_producer_and_reports_what_it_had_sent():
    reported, tasks = [], asyncio.all_tasks()
    async with produce(
        lambda channel: channel.send_many(range(4)), 1, on_undelivered=reported.append
    ) as numbers:
        assert await numbers.receive() == 0
    assert reported == [1, 2, 3]
    assert asyncio.all_tasks() == tasks


async def test_leaving_before_the_producer_has_started_is_clean():
    async with produce(lambda channel: channel.send(1)) as numbers:
        pass
    assert numbers.is_closed_for_receive


@pytest.mark.parametrize("cleanup_fails", [False, True])
async def test_the_exit_waits_for_the_cleanup_however_often_it_is_cancelled(cleanup_fails):
    gate, events = asyncio.Event(), []

    async def producer(channel):
        try:
            await channel.send(1)
        finally:
            await gate.wait()
            events.append("cleaned up")
            if cleanup_fails:
                raise OSError

    async def consumer():
        async with produce(producer):
            await asyncio.Event().wait()

    task = await start(consumer())
    for _ in range(3):
        task.cancel()
        await settle()
    assert not task.done()
    gate.set()
    with pytest.raises(OSError if cleanup_fails else asyncio.CancelledError):
        await task
    assert events == ["cleaned up"]
