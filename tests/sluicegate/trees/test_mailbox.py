"""Each signal reaches the handler once and in order, whatever becomes of a receive."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest

from sluicegate import Context, Service
from sluicegate.execution.relay import RelayedPort
from sluicegate.testing import Harness
from tests.support.gates import Gate
from tests.support.trees import waiting

DAY = 86_400


@dataclass
class Message:
    text: str
    id: UUID = field(default_factory=uuid4)


async def submit_with_mail(service, handler, *signals):
    """The handler starts only once these are in its mailbox."""
    await service.pause(kind=handler.__name__)
    await service.submit(handler, id="x")
    for name, value in signals:
        await service.signal("x", name, value)
    await service.resume(kind=handler.__name__)


async def test_a_receive_that_is_cancelled_as_it_begins_is_not_taken_for_the_next(parking, nap):
    @parking.task
    def mail(text: str) -> None: ...

    @parking.task
    async def work(ctx: Context) -> str:
        async def listen():
            await parking.submit("mail", "hello")  # The receive has to store this first.
            beginning.set()
            await ctx.receive("word")

        beginning, listener = asyncio.Event(), asyncio.create_task(listen())
        await beginning.wait()
        listener.cancel()
        await nap.take(ctx)
        await parking.signal("x", "word", "mine")
        return await ctx.receive("word")

    assert await nap.through(work) == "mine"


async def test_a_cancelled_receive_gives_its_signal_back_though_the_handler_fails_first(parking):
    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context) -> str:
        await ctx.step("send", parking.signal, "x", "word", "mine")
        if ctx.attempt > 1:
            return await ctx.receive("word", timeout=0)
        waits = [asyncio.create_task(ctx.receive(each)) for each in ("other", "word")]
        await asyncio.sleep(0)
        for each in waits:
            each.cancel()
        await asyncio.wait(waits[:1])
        raise ConnectionError

    async with parking:
        await parking.submit(work, id="x")
        assert await parking.result("x") == "mine"


@pytest.mark.parametrize("is_in_a_task", [False, True])
async def test_a_cancelled_receive_that_nobody_awaits_keeps_the_order(service, is_in_a_task):
    @service.task
    async def work(ctx: Context) -> list[int]:
        loser = asyncio.create_task(ctx.receive("say"))
        await asyncio.sleep(0)
        loser.cancel()
        take = asyncio.create_task if is_in_a_task else lambda call: call
        return [await take(ctx.receive("say")) for _ in range(3)]

    async with service:
        await submit_with_mail(service, work, ("say", 1), ("say", 2), ("say", 3))
        assert await service.result("x") == [1, 2, 3]


@pytest.mark.parametrize("first", ["say", "ping"])
async def test_a_race_loses_no_signal_whose_type_makes_defaults(parking, nap, first):
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        say = asyncio.create_task(ctx.receive("say", Message))
        ping = asyncio.create_task(ctx.receive("ping"))
        await asyncio.wait([say, ping], return_when="FIRST_COMPLETED")
        is_first = not say.cancel()
        ping.cancel()
        seen.append(say.result() if is_first else await ctx.receive("say", Message, timeout=0))
        await nap.take(ctx)

    mail = sorted([("say", {"text": "hello"}), ("ping", None)], key=lambda each: each[0] != first)
    async with parking:
        await submit_with_mail(parking, work, *mail)
        await nap.end()
        await parking.result("x")
    assert seen == [Message("hello", seen[0].id)] * 2


@pytest.mark.parametrize("answers", ["c...c", ".c...c", "c....c"])
async def test_a_cancel_that_overtakes_a_signal_on_its_way_to_another_loop_gives_it_back(
    parking, monkeypatch, answers
):
    """A cancel comes just before each answer that has a "c". A receive here takes two answers."""
    seen, deliver, plan, polling = [], RelayedPort.receive, [*answers[::-1]], []

    def cancel_and_deliver(port, answer):
        if plan and plan.pop() == "c":
            polling[0].get_loop().call_soon_threadsafe(polling[0].cancel)
        deliver(port, answer)

    monkeypatch.setattr(RelayedPort, "receive", cancel_and_deliver)

    async def poll(ctx):
        polling.append(asyncio.current_task())
        words = []
        while len([*filter(None, words)]) < 3:
            words.append(None)
            with suppress(asyncio.CancelledError, TimeoutError):
                words[-1] = (await ctx.receive("say", Message)).text
        return words

    @parking.task(retries=1, backoff=0)
    def work(ctx: Context) -> None:
        seen.append(asyncio.run(poll(ctx)))
        ctx.blocking.step("after", str)
        if ctx.attempt == 1:
            raise ConnectionError

    async with parking:
        await submit_with_mail(parking, work, *[("say", {"text": each}) for each in "abc"])
        await parking.result("x")
    assert seen[0] == seen[1]
    assert seen[0][0] is None
    assert [*filter(None, seen[0])] == [*"abc"]


@pytest.mark.parametrize(("in_time", "state"), [(2, "Succeeded"), (1, "Failed")])
async def test_signals_that_came_in_time_beat_a_timeout_however_late_the_replay(in_time, state):
    service, names = Service(), ["buyer", "seller"]

    @service.task
    async def work(ctx: Context) -> None:
        async with asyncio.timeout(DAY):
            for name in names:
                await ctx.receive(name)

    @service.task
    async def pass_time(ctx: Context) -> None:
        await ctx.delay("rest", 2 * DAY)

    async with Harness(service, replay=False) as harness:
        task = await harness.start(work)
        await waiting(service, task.id, "signal")
        await service.pause(kind=task.kind)
        for name in names[:in_time]:
            await harness.signal(task, name)
        await harness.run(pass_time)
        for name in names[in_time:]:
            await harness.signal(task, name)
        await service.resume(kind=task.kind)
        assert (await harness.finish(task)).state == state


@pytest.mark.parametrize("kept", ["a", "b"])
@pytest.mark.parametrize("is_sent_meanwhile", [False, True])
async def test_a_listener_that_a_deploy_removed_takes_no_request_and_repeats_none(
    address, kept, is_sent_meanwhile
):
    handled = []

    def deploy(listeners):
        service = Service(address, version=listeners)
        service.configure(linger=0)

        @service.task
        async def desk(ctx: Context) -> None:
            async def listen(name):
                while True:
                    request = await ctx.request("say", int)
                    await ctx.step(f"{name}-{request.value}", handled.append, request.value)
                    await request.reply(request.value)

            await asyncio.gather(*map(listen, listeners))

        return service

    async with deploy("ab") as old:
        await old.submit("desk", id="x")
        for number in range(3):
            await old.ask("x", "say", number)
            await waiting(old, "x", "signal")
        await old.pause(kind="desk")
        if is_sent_meanwhile:
            await old.signal("x", "say", 3)
    async with deploy(kept) as new:
        await new.resume(kind="desk")
        for number in range(3 + is_sent_meanwhile, 7):
            assert await new.ask("x", "say", number) == number
    assert handled == [*range(7)]


async def test_a_receive_that_a_retry_does_not_reach_takes_no_signal(service):
    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> str:
        async def listen(name):
            return await ctx.receive("say")

        if ctx.attempt == 1:
            await asyncio.gather(listen("gone"), listen("kept"), ctx.step("fail", int, "no"))
        [word] = await asyncio.gather(listen("kept"))
        return word

    async with service:
        await service.submit(work, id="x")
        async for task in service.watch("x"):
            if task.attempt == 2 and task.waiting:
                break
        await service.signal("x", "say", "hello")
        assert await service.result("x") == "hello"


async def test_a_signal_that_is_already_there_starts_the_handlers_timeout_anew(service):
    timers, gate = [], Gate()

    @service.task(timeout=DAY)
    async def work(ctx: Context) -> None:
        for _ in range(3):
            timers.append(ctx._run._timer)
            await ctx.receive("say")
        await gate.hold()

    async with service:
        await submit_with_mail(service, work, *[("say", None)] * 3)
        await gate.reached()
        assert [each.cancelled() for each in timers] == [True] * 3
        gate.open()


async def test_a_signals_defaults_outlast_an_attempt_that_stores_nothing_else(service):
    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> UUID:
        request = await ctx.request("say", Message)
        await request.reply(request.value.id)
        if ctx.attempt == 1:
            raise ConnectionError
        return request.value.id

    async with service:
        await service.submit(work, id="x")
        told = await service.ask("x", "say", {"text": "hello"})
        assert str(told) == str(await service.result("x"))
