"""Faults that other queues and channels have had."""

import asyncio
import gc
import weakref

import pytest

from kchannel import Channel, ChannelClosed, select
from tests.kchannel.support import cancel, drain, settle, start


@pytest.mark.parametrize("with_callback", [True, False])
@pytest.mark.parametrize("send_first", [True, False])
async def test_a_send_and_a_cancel_in_one_tick_keep_the_element(send_first, with_callback):
    reported = []
    channel = Channel(1, on_undelivered=reported.append if with_callback else None)
    receiver = await start(channel.receive())
    if not send_first:
        receiver.cancel()
    channel.try_send("element")
    await cancel(receiver)
    if send_first and with_callback:
        assert (reported, drain(channel)) == (["element"], [])
    else:
        assert (reported, drain(channel)) == ([], ["element"])


async def test_a_waiting_sender_goes_before_ten_thousand_later_sends():
    channel, received = Channel(1), []
    await channel.send("buffered")
    sender = await start(channel.send("waiting"))
    for later in range(10_000):
        received.append(await channel.receive())
        channel.try_send(later)  # tries for the freed slot before the waiting sender can run
    assert received[:3] == ["buffered", "waiting", 1]
    await sender


@pytest.mark.parametrize("operation", ["send", "receive"])
async def test_cancelling_twenty_thousand_waiters_newest_first_keeps_nothing(operation):
    """That it takes linear time is shown by the benchmarks."""

    class Element: ...

    channel, elements = Channel(), weakref.WeakSet()

    def wait():
        elements.add(element := Element())
        return channel.send(element) if operation == "send" else channel.receive()

    tasks = [asyncio.create_task(wait()) for _ in range(20_000)]
    await settle()
    assert channel.waiting_senders + channel.waiting_receivers == 20_000
    await cancel(*reversed(tasks))
    del tasks
    await settle()
    gc.collect()
    assert not (channel._senders or channel._receivers or elements)


async def test_closing_twice_just_after_a_cancel_wakes_the_other_waiters():
    channel = Channel()
    first, *others = [await start(channel.receive_catching()) for _ in range(3)]
    first.cancel()
    assert (channel.close(), channel.close()) == (True, False)
    assert [result.is_closed for result in await asyncio.gather(*others)] == [True, True]


async def test_one_element_and_a_close_end_all_three_consumers():
    channel = Channel(1)

    async def consume():
        return [element async for element in channel]

    consumers = [await start(consume()) for _ in range(3)]
    await channel.send("element")
    channel.close()
    assert await asyncio.gather(*consumers) == [["element"], [], []]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda channel: channel.try_send(1),
        lambda channel: channel.try_receive(),
        lambda channel: channel.close(),
        lambda channel: channel.cancel(),
        lambda channel: asyncio.run(channel.send(1)),
        lambda channel: asyncio.run(channel.receive()),
        lambda channel: asyncio.run(select(channel.on_send(1))),
        lambda channel: asyncio.run(select(channel.on_receive())),
    ],
)
@pytest.mark.parametrize("waiting", ["send", "receive"])
async def test_use_from_another_thread_is_an_error_and_harms_no_waiter(misuse, waiting):
    channel = Channel()
    waiter = await start(channel.send(0) if waiting == "send" else channel.receive())
    with pytest.raises(RuntimeError, match=r"another thread|different loop"):
        await asyncio.to_thread(misuse, channel)
    assert not waiter.done()
    channel.cancel()
    with pytest.raises(ChannelClosed):
        await waiter
