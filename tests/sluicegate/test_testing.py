import asyncio
from pathlib import Path

from sluicegate import Context, Service
from sluicegate.testing import Harness
from tests.support.gates import next_commit


async def test_it_runs_on_memory_with_no_schedules_and_puts_the_settings_back(sqlite_address):
    service = Service(sqlite_address, concurrency=0)
    service.schedule(every=1)(service.task(name="job")(lambda: "ran"))
    async with Harness(service) as harness:
        assert (await harness.run("job", delay=86_400)).result == "ran"
        assert len((await service.list()).tasks) == 1
    assert not Path(sqlite_address).exists()
    assert (service.settings.store, list(service._schedules)) == (sqlite_address, ["job"])


async def test_it_cancels_a_handler_that_has_started():
    service, events = Service(), []

    @service.task
    async def job():
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cleaned")

    async with Harness(service) as harness:
        task = await harness.cancel(await harness.start(job))
    assert (task.state, task.cleanup, events) == ("Cancelled", "finished", ["cleaned"])


async def test_drain_skips_backoff_rates_and_delays_and_runs_follow_ups():
    service, ran = Service(), []

    @service.task(retries=1, backoff=3600, rate=(1, 3600))
    async def step(number: int, ctx: Context):
        if ctx.attempt == 1:
            raise OSError
        ran.append(number)
        if number < 3:
            await service.submit(step, number + 1, delay=86_400, key="k")

    async with Harness(service) as harness:
        await service.submit(step, 1)
        await harness.drain()
    assert ran == [1, 2, 3]


async def test_run_waits_out_the_task_that_holds_its_key():
    service = Service()
    service.task(name="job", retries=1, backoff=3600)(lambda ctx: 1 / (ctx.attempt - 1))
    async with Harness(service) as harness:
        await service.submit("job", key="k", delay=3600)
        assert (await harness.run("job", key="k")).state == "Succeeded"


async def test_drain_leaves_the_clock_alone_while_work_is_running():
    service, order = Service(), []

    @service.task
    async def step(name: str):
        for _ in range(10 * (name == "now")):
            await next_commit(service)
        order.append(name)

    async with Harness(service) as harness:
        await service.submit(step, "later", delay=3600)
        await service.submit(step, "now")
        await harness.drain()
    assert order == ["now", "later"]
