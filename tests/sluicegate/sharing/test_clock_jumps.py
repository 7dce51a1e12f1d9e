"""Waits that began while the store's clock was a day ahead end on time once it is back."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from sluicegate import Context, Retry, Service
from sluicegate.models.time import to_datetime
from sluicegate.ownership import steady_clock
from sluicegate.store.commands import Advance
from tests.support.clock import Clock
from tests.support.commits import Commits
from tests.support.gates import until
from tests.support.sharing import settle
from tests.support.trees import is_claimed, waiting

DAY = 86_400


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
def linger():
    return 0


@pytest.fixture
async def service(address, clock, linger):
    service = Service(address, node_timeout=10**6, grace=0)
    service.configure(clock=clock.seconds, linger=linger)

    @service.task
    async def plain(): ...

    @service.task(rate=(1, 60))
    async def rated(): ...

    @service.task(retries=1)
    async def flaky(ctx: Context):
        if ctx.attempt == 1:
            raise Retry(after=60)

    @service.task
    async def sleeper(ctx: Context, how: str):
        if how == "delay":
            await ctx.delay("rest", 60)
        elif how == "child":
            await (await ctx.spawn("child", plain, delay=60)).result()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(60 if how == "timeout" else None):
                    await ctx.receive("never", timeout=60 if how == "receive" else None)

    async with service:
        clock.advance(DAY)
        await service.poll()
        yield service


async def assert_waits_a_minute(service, clock, task_id):
    for seconds in (-DAY, 59):
        clock.advance(seconds)
        await settle(service)
        assert not (await service.get(task_id)).done
    clock.advance(1)
    await settle(service)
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


async def test_a_delayed_task_runs_and_a_time_that_was_given_stands(service, clock):
    later = to_datetime(clock.now) + timedelta(seconds=60)
    await service.submit("plain", id="fixed", run_at=later)
    await service.submit("plain", id="delayed", delay=60)
    await assert_waits_a_minute(service, clock, "delayed")
    assert (await service.get("fixed")).run_at == later


@pytest.mark.parametrize(
    ("how", "reason", "linger"),
    [
        ("delay", "time", 0),
        ("delay", "time", 600),
        ("receive", "signal", 0),
        ("timeout", "signal", 0),
        ("child", "children", 0),
    ],
)
async def test_a_handlers_wait_ends(service, clock, how, reason, linger):
    await service.submit("sleeper", how, id="t")
    while not await service.steps("t"):  # A watch would need a heartbeat to see a wait in memory.
        await service.poll()
    await waiting(service, "t", reason)
    assert is_claimed(service, "t") == bool(linger)
    await assert_waits_a_minute(service, clock, "t")


@pytest.mark.parametrize("is_before", [True, False])
async def test_a_task_expires_neither_early_nor_late(service, clock, is_before):
    await service.pause(kind="plain")
    clock.advance(-DAY * is_before)
    await service.submit("plain", id="t", expires=60)
    for seconds in (DAY * is_before, -DAY, 55):
        clock.advance(seconds)
        await service.poll()
        assert (await service.get("t")).state == "Queued"
    clock.advance(5)
    await service.poll()
    assert (await service.get("t")).error.type == "Expired"


async def test_a_commit_that_is_only_late_is_no_jump(service, clock):
    clock.advance(-DAY)
    await service.pause(kind="plain")
    await service.submit("plain", id="t", expires=60)
    stalled = Commits(service).hold(Advance)
    polled = asyncio.create_task(service.poll())
    await stalled.reached()
    clock.advance(DAY)
    service._node.committer.clock._offset += DAY * 10**6  # The process counts that day too.
    stalled.open()
    await polled
    await service.poll()
    assert (await service.get("t")).error.type == "Expired"


async def test_a_jump_prunes_nothing_until_it_has_lasted(service, clock, monkeypatch):
    clock.advance(-DAY)
    await service.result(await service.submit("plain"))
    clock.advance(30 * DAY)
    await service.poll()
    await service.delete_many(kind="rated")  # This prunes too.
    await service._node._pruner._prune(10)
    assert await service.count() == 1
    monkeypatch.setattr(steady_clock, "LONGEST_JUMP", 0)
    await service.poll()
    await service._node._pruner._prune(10)
    assert await service.count() == 0
