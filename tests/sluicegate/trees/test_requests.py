"""`service.ask` and `ctx.request`: each asker gets its own answer, and none waits for nothing."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

from sluicegate import (
    Access,
    AccessDenied,
    Context,
    InvalidRequest,
    OutcomeUnknown,
    Rejected,
    Service,
    TaskConflict,
    TaskEnded,
    TaskNotFound,
    Unavailable,
)
from sluicegate.client import AsyncClient
from sluicegate.testing import Harness
from tests.support.gates import Gate
from tests.support.servers import listening


@dataclass
class Quote:
    price: Decimal


async def doubler(ctx: Context):
    while True:
        request = await ctx.request("double", int)
        await (request.reply(2 * request.value) if request.value else request.reject("not zero"))


def blocking_doubler(ctx: Context, turns: int = 0):
    request = ctx.blocking.request("double", int)
    request.reply([2 * request.value, turns, ctx.blocking.patched("turns")])
    ctx.blocking.restart(turns + 1)


async def test_each_asker_gets_its_own_reply(service):
    service.task(doubler)
    async with service:
        await service.submit(doubler, id="t")
        replies = await asyncio.gather(*(service.ask("t", "double", n) for n in range(1, 9)))
        assert replies == [2, 4, 6, 8, 10, 12, 14, 16]
        with pytest.raises(Rejected, match="not zero"):
            await service.ask("t", "double", 0)
        with pytest.raises(Rejected, match=r"value: .*int"):
            await service.ask("t", "double", "two")
        with pytest.raises(TaskNotFound):
            await service.ask("nobody", "double", 1)


async def test_an_id_gets_its_first_reply_from_any_node_and_never_another_requests(parking):
    parking.task(doubler)
    async with parking, (other := Service(parking.settings.store)).connect():
        await parking.submit(doubler, id="t")
        assert await other.ask("t", "double", 4, signal_id="q") == 8
        assert await parking.ask("t", "double", 4, signal_id="q") == 8
        assert await parking.signal("t", "double", 5, signal_id="plain")
        for name, value, id in [("double", 5, "q"), ("halve", 4, "q"), ("double", 5, "plain")]:
            with pytest.raises(TaskConflict):
                await parking.ask("t", name, value, signal_id=id)
        assert await parking.ask("t", "double", 6) == 12  # The plain signal's reply went nowhere.
        await parking.cancel("t")
        assert await other.ask("t", "double", 4, signal_id="q") == 8


async def test_a_reply_that_cannot_be_read_is_not_reported_as_yet_to_come(service, monkeypatch):
    async def fail(_):
        raise Unavailable("the store cannot be read")

    service.task(doubler)
    async with service:
        await service.submit(doubler, id="t")
        assert await service.ask("t", "double", 2, signal_id="a") == 4
        monkeypatch.setattr(service._node.store, "replies", fail)
        with pytest.raises(OutcomeUnknown, match="may have its reply"):
            await service.ask("t", "double", 2, signal_id="a", timeout=0)
        with pytest.raises(TimeoutError):
            await service.ask("t", "double", 3, signal_id="b", timeout=0)


async def test_a_request_that_is_not_answered_ends_with_the_restart_or_the_task(service):
    @service.task
    async def rude(ctx: Context, is_last: bool = False):
        await ctx.request("say")
        if not is_last:
            await ctx.restart(True)

    async with service:
        await service.submit(rude, id="t")
        unread = asyncio.create_task(service.ask("t", "other"))
        with pytest.raises(Rejected, match="started again without answering"):
            await service.ask("t", "say")
        for ask in service.ask("t", "say"), unread, service.ask("t", "say"):
            with pytest.raises(TaskEnded):
                await ask


async def test_a_plain_receive_answers_that_it_has_taken_the_request(service):
    @service.task
    async def approve(ctx: Context):
        await ctx.receive("approval", bool)
        await ctx.receive("never")

    async with service:
        await service.submit(approve, id="t")
        with pytest.raises(Rejected, match="bool"):
            await service.ask("t", "approval", "yes")
        assert await service.ask("t", "approval", True) is None


async def test_the_first_attempts_reply_stands(service):
    @service.task(retries=1, backoff=0)
    async def flaky(ctx: Context):
        await (await ctx.request("say")).reply(ctx.attempt)
        if ctx.attempt == 1:
            raise ValueError

    async with service:
        await service.submit(flaky, id="t")
        assert await service.ask("t", "say", signal_id="q") == 1
        assert (await service.wait("t")).attempt == 2
        assert await service.ask("t", "say", signal_id="q") == 1


async def test_a_request_outlasts_its_askers_timeout_and_its_nodes_stop(parking):
    gate = Gate()

    @parking.task
    async def slow(ctx: Context):
        request = await ctx.request("say")
        await gate.hold()
        await request.reply("late")

    async with parking:
        await parking.submit(slow, id="t")
        with pytest.raises(TimeoutError, match="signal_id='q'"):
            await parking.ask("t", "say", signal_id="q", timeout=0)
        asking = asyncio.create_task(parking.ask("t", "say", signal_id="q"))
        await gate.reached()
        await parking.poll()
    with pytest.raises(OutcomeUnknown):
        await asking
    gate.open()
    async with parking:
        assert await parking.ask("t", "say", signal_id="q") == "late"


async def test_requests_work_under_gather_on_every_replay_and_keep_their_types():
    service = Service()

    @service.task
    async def shop(ctx: Context):
        async def serve(name, seconds):
            request = await ctx.request(name, Decimal)
            await ctx.delay(f"think-{name}", seconds)
            await request.reply(Quote(request.value * seconds))

        await asyncio.gather(serve("a", 3600), serve("b", 60))

    async with Harness(service, replay=True) as harness:
        task = await harness.start(shop)
        assert await harness.ask(task, "b", Decimal("0.5")) == Quote(Decimal(30))
        with pytest.raises(RuntimeError, match="has not replied"):
            await harness.ask(task, "c")
        assert await harness.ask(task, "a", Decimal(1)) == Quote(Decimal(3600))


@pytest.mark.parametrize("process", [False, True])
async def test_a_plain_def_answers_and_restarts(process):
    service = Service()
    service.task(blocking_doubler, process=process)
    async with Harness(service) as harness:
        task = await harness.start(blocking_doubler)
        assert await harness.ask(task, "double", 1) == [2, 0, True]
        assert await harness.ask(task, "double", 2) == [4, 1, True]


async def answers_twice(request):
    await request.reply(1)
    await request.reject("no")


async def replies_with_no_json(request):
    await request.reply(object())


async def forgets_to_await(request):
    request.reply(1)


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (answers_twice, "one of reply and reject, once"),
        (replies_with_no_json, "cannot be a reply"),
        (forgets_to_await, "`await request.reply(...)`"),
    ],
)
async def test_misuse_fails_with_advice(answer, advice):
    service = Service()

    @service.task
    async def work(ctx: Context):
        await answer(await ctx.request("say"))

    async with Harness(service) as harness:
        await harness.signal(task := await harness.start(work), "say")
        assert advice in (await harness.finish(task)).error.message


async def test_asking_over_http():
    def who(request):
        return Access(can={request.headers["authorization"].split()[1]})

    service = Service(":memory:", authorize=who)
    service.task(doubler, signals={"double": int, "unread": int})
    async with service, listening(service.app) as http:
        await service.submit(doubler, id="t")
        http.headers["authorization"] = "Bearer signal"
        answer = await http.post("/tasks/t/requests/double?signal_id=q", json=4)
        assert answer.status_code == 200
        assert answer.json() == {"signal_id": "q", "answered": True, "reply": 8}
        assert await service.ask("t", "double", 4, signal_id="q") == 8
        assert (await http.post("/tasks/t/requests/double", json=0)).status_code == 422
        assert (await http.post("/tasks/t/requests/unread?wait=0", json=0)).status_code == 202

        client = AsyncClient(str(http.base_url), token="signal", http=http)
        assert await client.ask("t", "double", 5) == 10
        with pytest.raises(Rejected, match="not zero"):
            await client.ask("t", "double", 0)
        with pytest.raises(TimeoutError):
            await client.ask("t", "unread", 0, timeout=0)
        for name, value in [("double", "two"), ("triple", 1)]:
            with pytest.raises(InvalidRequest):
                await client.ask("t", name, value)
        with pytest.raises(AccessDenied):
            await AsyncClient(str(http.base_url), token="read", http=http).ask("t", "double", 1)
