"""Waits that began while the store's clock was a day ahead end on time once it is back."""

import pytest

from sluicegate import Context, Retry, Service
from tests.support.clock import Clock
from tests.support.gates import until

DAY = 86_400


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
async def service(address, clock):
    service = Service(address, node_timeout=10**6, grace=0)
    service.configure(clock=clock.seconds)

    @service.task
    async def plain(): ...

    @service.task(rate=(1, 60))
    async def rated(): ...

    @service.task(retries=1)
    async def flaky(ctx: Context):
        if ctx.attempt == 1:
            raise Retry(after=60)

    async with service:
        clock.advance(DAY)
        await service.poll()
        yield service


async def assert_waits_a_minute(service, clock, task_id):
    for seconds in (-DAY, 59):
        clock.advance(seconds)
        await service.poll()
        assert (await service.get(task_id)).state == "Queued"
    clock.advance(1)
    await service.poll()
    assert (await service.wait(task_id, timeout=10)).state == "Succeeded"


@pytest.mark.parametrize(("kind", "group"), [("rated", None), ("plain", "acme")])
async def test_a_rate_goes_on(service, clock, kind, group):
    await service.set_limits(group="acme", rate=(1, 60))
    await service.result(await service.submit(kind, group=group))
    await service.submit(kind, id="next", group=group)
    await assert_waits_a_minute(service, clock, "next")


async def test_a_debounced_task_runs(service, clock):
    await service.submit("plain", id="last", key="k", debounce=60)
    await assert_waits_a_minute(service, clock, "last")


async def test_a_retry_runs(service, clock):
    await service.submit("flaky", id="again")
    await until(service, "again", state="Queued", attempt=1)
    await assert_waits_a_minute(service, clock, "again")
