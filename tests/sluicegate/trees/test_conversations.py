"""Conversations whose node is another process, which is killed."""

import asyncio

import pytest

from sluicegate import OutcomeUnknown, Service
from sluicegate.client import AsyncClient
from tests.support import chatting
from tests.support.servers import ROOT, serve

SENDERS, TURNS = "abcd", 6


@pytest.fixture
def service(address):
    service = Service(address, grace=0, node_timeout=1, kill_after=0.2)
    service.include(chatting.handlers)
    return service


async def test_what_races_a_restart_or_a_kill_is_taken_once_and_in_order(service, address):
    half_way = asyncio.Event()

    async def send(sender):
        for turn in range(TURNS):
            value = f"{sender}{turn}"
            if turn % 2:
                assert (await service.ask("t", "say", value))["said"][-1] == value
            else:
                await service.signal("t", "say", value)
            if turn == TURNS // 2:
                half_way.set()

    with serve(chatting.__name__, "--store", address, cwd=ROOT) as server:
        async with service.connect():
            await service.submit(chatting.chat, [], id="t")
            sending = asyncio.gather(*map(send, SENDERS))
            await half_way.wait()
            server.kill()
            with serve(chatting.__name__, "--store", address, cwd=ROOT):
                await sending
                said = (await service.ask("t", "say", "end"))["said"]
                assert (await service.get("t")).restarts == len(SENDERS) * TURNS // 3
    for sender in SENDERS:
        assert [each for each in said if each[0] == sender] == [
            f"{sender}{n}" for n in range(TURNS)
        ]


async def test_an_ask_whose_answer_is_lost_gets_the_same_reply_again(service, address):
    with serve(chatting.__name__, "--store", address, cwd=ROOT, DIES_AFTER_A_REPLY="1") as server:
        async with AsyncClient(server.url, patience=0) as client:
            await client.submit("chat", [], id="t")
            with pytest.raises(OutcomeUnknown) as lost:
                await client.ask("t", "say", "hello")
    [signal_id], first = lost.value.ids, {"said": ["hello"], "by": server.pid}
    async with service:
        assert await service.ask("t", "say", "hello", signal_id=signal_id) == first
        for value in "abc":
            reply = await service.ask("t", "say", value)
        assert (reply["said"], (await service.get("t")).restarts) == (["hello", *"abc"], 1)
        assert await service.ask("t", "say", "hello", signal_id=signal_id) == first
