"""What a handler sends outside a step is sent once, however often it wakes."""

import asyncpg
import psycopg
import pytest

from sluicegate import Context, Rejected, Service, TaskNotFound
from tests.support.trees import waiting

service = Service(":memory:", grace=0)


@service.task
async def listener(ctx: Context) -> list[str]:
    heard = []
    while (request := await ctx.request("say", str)).value != "stop":
        heard.append(request.value)
        await (request.reject("no") if request.value == "bad" else request.reply((len(heard), "!")))
    return heard


@service.task
async def coroutine(ctx: Context) -> None:
    assert [await service.signal("ear", "say", "hi") for _ in range(2)] == [True, True]
    assert await service.signal("ear", "say", "once", signal_id="1")
    assert await service.ask("ear", "say", "well?") == (4, "!")
    with pytest.raises(Rejected, match="no"):
        await service.ask("ear", "say", "bad")
    with pytest.raises(TimeoutError, match="ask again"):
        await service.ask("ear", "unheard", timeout=0)
    with pytest.raises(TaskNotFound):
        await service.signal("later", "say", "too early")
    await ctx.receive("wake")


@service.task
def thread(ctx: Context) -> None:
    calls = service.blocking
    assert [calls.signal("ear", "say", "hi") for _ in range(2)] == [True, True]
    assert calls.signal("ear", "say", "once", signal_id="1")
    assert calls.ask("ear", "say", "well?") == (4, "!")
    with pytest.raises(Rejected, match="no"):
        calls.ask("ear", "say", "bad")
    with pytest.raises(TimeoutError, match="ask again"):
        calls.ask("ear", "unheard", timeout=0)
    with pytest.raises(TaskNotFound):
        calls.signal("later", "say", "too early")
    ctx.blocking.receive("wake")


service.task(name="process", process=True)(thread)


@pytest.mark.parametrize("kind", ["coroutine", "thread", "process"])
async def test_a_wake_repeats_no_signal_or_request(address, kind):
    service.configure(store=address, linger=0)
    async with service:
        await service.submit(listener, id="ear")
        await service.submit(kind, id="x")
        await waiting(service, "x", "signal")
        await service.submit(listener, id="later")
        await service.signal("x", "wake")
        await service.result("x")
        await service.signal("ear", "say", "stop")
        assert await service.result("ear") == ["hi", "hi", "once", "well?", "bad"]


@pytest.mark.parametrize("style", ["coroutine", "thread"])
@pytest.mark.parametrize("first", ["commits", "rolls back", "rolls a savepoint back"])
async def test_a_staged_task_runs_once_though_it_is_pruned(postgres_address, style, first):
    service, mails, endings = Service(postgres_address), [], iter([first])
    service.configure(linger=0)

    @service.task
    async def mail() -> None:
        mails.append("sent")

    def ending():
        return {
            "commits": "COMMIT",
            "rolls back": "ROLLBACK",
            "rolls a savepoint back": "ROLLBACK TO inside; COMMIT",
        }[next(endings, "commits")]

    async def coroutine(ctx: Context) -> None:
        connection = await asyncpg.connect(postgres_address)
        await connection.execute("BEGIN; SAVEPOINT inside")
        await service.submit(mail, id="mail", connection=connection)
        await connection.execute(ending())
        await connection.close()
        for _ in range(3):
            await ctx.receive("wake")

    def thread(ctx: Context) -> None:
        with psycopg.connect(postgres_address, autocommit=True) as connection:
            connection.execute("BEGIN; SAVEPOINT inside")
            service.blocking.submit(mail, id="mail", connection=connection)
            connection.execute(ending())
        for _ in range(3):
            ctx.blocking.receive("wake")

    service.task(name="work")(locals()[style])
    async with service:
        await service.submit("work", id="x")
        for number in range(3):
            while len(await service.steps("x")) <= number:
                await service.poll()
            await waiting(service, "x", "signal")
            if await service.count(kind="mail"):
                await service.wait("mail")
                assert await service.delete_many(kind="mail") == 1
            await service.signal("x", "wake")
        await service.result("x")
        assert (mails, await service.count(kind="mail")) == (["sent"], 0)


@service.task
async def fails() -> None:
    raise ValueError


CHANGES = [
    lambda calls: calls.retry("failed"),
    lambda calls: calls.retry_many(ids=["later"]),
    lambda calls: calls.run_schedule("daily"),
]


@service.task
async def changes(ctx: Context) -> None:
    ctx.state.append([await each(service) for each in CHANGES])
    await ctx.receive("wake")


@service.task
def changes_in_a_thread(ctx: Context) -> None:
    ctx.state.append([each(service.blocking) for each in CHANGES])
    ctx.blocking.receive("wake")


@pytest.mark.parametrize("kind", [changes, changes_in_a_thread])
async def test_a_wake_repeats_no_retry_or_run_of_a_schedule(address, kind):
    service.configure(store=address, linger=0)
    service.state = answers = []
    async with service:
        await service.wait((await service.submit(fails, id="failed")).task.id)
        await service.submit(fails, id="later", delay=86_400)
        await service.cancel("later")
        await service.set_schedule("daily", fails, cron="0 0 29 2 *")
        await service.submit(kind, id="x")
        await waiting(service, "x", "signal")
        await service.signal("x", "wake")
        await service.result("x")
        assert (await service.wait("failed")).attempt == 2
        assert await service.count(kind=fails) == 3
    assert answers[0] == answers[1]
    assert (answers[1][0].id, answers[1][1], answers[1][2].accepted) == ("failed", 1, True)


async def test_a_pause_that_a_failed_attempt_took_back_is_made_again():
    service, seen = Service(":memory:"), []

    async def migrate():
        seen.append([each.paused for each in (await service.limits()).limits])
        if len(seen) == 1:
            raise OSError

    @service.task(retries=1, backoff=0)
    async def maintain(ctx: Context) -> None:
        await service.pause(group="ann")
        try:
            await ctx.step("migrate", migrate)
        finally:
            await service.resume(group="ann")

    async with service:
        await service.result(await service.submit(maintain))
    assert seen == [[True], [True]]
