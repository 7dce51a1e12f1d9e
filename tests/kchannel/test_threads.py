import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from kchannel import Channel, ChannelCancelled, ChannelClosed, ThreadBridge, _threads
from tests.kchannel.support import settle


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0)


async def test_a_thread_is_held_back_until_there_is_room():
    channel = Channel(1)
    await channel.send("first")
    sender = asyncio.create_task(asyncio.to_thread(ThreadBridge(channel).send, "second"))
    await until(lambda: channel.waiting_senders)
    assert not sender.done()
    assert await channel.receive() == "first"
    await sender
    assert await channel.receive() == "second"


async def test_threads_on_both_ends_move_every_element_in_order():
    bridge = ThreadBridge(Channel(2))

    def send(name):
        for number in range(50):
            bridge.send((name, number))

    consumer = asyncio.create_task(asyncio.to_thread(list, bridge))
    await asyncio.gather(*(asyncio.to_thread(send, name) for name in "ab"))
    assert await asyncio.to_thread(bridge.close)
    received = await consumer
    for name in "ab":
        assert [number for sender, number in received if sender == name] == list(range(50))


async def test_timeouts_and_endings_reach_the_thread():
    reported = []
    bridge = ThreadBridge(Channel(on_undelivered=reported.append))
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(bridge.send, "kept", timeout=0.001)
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(bridge.receive, timeout=0.001)
    await asyncio.to_thread(bridge.cancel)
    with pytest.raises(ChannelClosed):
        await asyncio.to_thread(bridge.send, "refused")
    assert reported == ["refused"]


async def test_an_interrupted_thread_leaves_no_receiver_behind(monkeypatch):
    class Interrupt(BaseException): ...

    def interrupt(futures, timeout):
        raise Interrupt

    monkeypatch.setattr(_threads, "wait", interrupt)
    channel = Channel()
    with pytest.raises(Interrupt):
        await asyncio.to_thread(ThreadBridge(channel).receive)
    await settle()
    assert not channel.try_send("nobody waits")


async def test_blocking_the_loops_own_thread_is_refused():
    with pytest.raises(RuntimeError, match="its own event loop"):
        ThreadBridge(Channel()).receive()


def test_a_bridge_is_created_on_the_loop():
    with pytest.raises(RuntimeError, match="on the channel's event loop"):
        ThreadBridge(Channel())


def test_a_thread_is_released_when_the_loop_ends():
    async def main(pool):
        channel = Channel()
        bridge = ThreadBridge(channel)
        blocked = pool.submit(bridge.receive)
        await until(lambda: channel.waiting_receivers)
        return bridge, blocked

    with ThreadPoolExecutor() as pool:
        bridge, blocked = asyncio.run(main(pool))
        for call in blocked, pool.submit(bridge.send, "too late"):
            with pytest.raises(ChannelCancelled, match="loop has ended"):
                call.result(timeout=10)
