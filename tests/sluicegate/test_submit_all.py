"""`submit_all`, from a service and from a client, with and without `await`."""

import asyncio
import itertools

import pytest

from sluicegate import (
    Context,
    InvalidRequest,
    OutcomeUnknown,
    TaskConflict,
    TaskFailed,
    TaskRequest,
)
from sluicegate.client import AsyncClient, Client
from sluicegate.models import backfill
from tests.support import gated
from tests.support.servers import listening


def numbered(*arguments, **options):
    return (TaskRequest("echo", "x", id=str(n), **options) for n in range(*arguments))


async def stored_ids(service):
    return [each.id for each in reversed((await service.list(limit=200)).tasks)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(backfill, "TASKS_PER_BATCH", 8)


@pytest.fixture
async def service(address):
    async with gated.create_service(address, capacity=20) as service:
        yield service


@pytest.fixture(params=["service", "blocking", "async client", "client"])
async def submit_all(request, service):
    def in_a_thread(call):
        return lambda *arguments, **options: asyncio.to_thread(call, *arguments, **options)

    if "client" not in request.param:
        is_blocking = request.param == "blocking"
        yield in_a_thread(service.blocking.submit_all) if is_blocking else service.submit_all
        return
    async with listening(service.app) as http, AsyncClient(url := str(http.base_url)) as awaited:
        with Client(url) as client:
            is_blocking = request.param == "client"
            yield in_a_thread(client.submit_all) if is_blocking else awaited.submit_all


async def test_it_waits_for_room_and_leaves_half_to_others(service, submit_all):
    await service.submit("echo", "x", id="0")
    await service.wait("0")
    await service.pause(kind="echo")
    loop, is_half_full, told = asyncio.get_running_loop(), asyncio.Event(), []

    def progress(stored):
        told.append(stored)
        if stored == 11:
            loop.call_soon_threadsafe(is_half_full.set)

    submitting = asyncio.create_task(submit_all(source := numbered(60), progress=progress))
    await is_half_full.wait()
    for _ in range(10):
        await service.submit("echo", "another's", note="other")
    assert source.gi_frame.f_locals["n"] < 16, "it read further than one batch"
    await service.resume(kind="echo")
    assert await submitting == 59
    assert told == sorted(set(told)) and told[-1] == 60
    assert [id for id in await stored_ids(service) if len(id) < 3] == [*map(str, range(60))]


def broken_source():
    raise OSError("the file is gone")
    yield


@pytest.mark.parametrize(
    ("rest", "error"),
    [
        (lambda: [TaskRequest("echo", "x", priority="high")], InvalidRequest),
        (lambda: [TaskRequest("unknown")], InvalidRequest),
        (lambda: [TaskRequest("echo", "another input", id="3")], TaskConflict),
        (lambda: [("echo", "x")], TypeError),
        (broken_source, OSError),
    ],
    ids=["option", "kind", "conflict", "type", "source"],
)
async def test_all_before_a_failure_is_stored(service, submit_all, rest, error):
    with pytest.raises(error, match="stored the first 13 "):
        await submit_all(itertools.chain(numbered(13), rest(), numbered(13, 40)))
    assert (await stored_ids(service))[:13] == [*map(str, range(13))]


async def test_large_inputs_go_in_smaller_batches(service, submit_all):
    assert await submit_all(TaskRequest("echo", "x" * 900_000) for _ in range(6)) == 6


async def test_a_silent_source_holds_nothing_back_and_is_closed_by_a_cancel(service):
    is_stored, is_closed = asyncio.Event(), asyncio.Event()

    async def source():
        try:
            yield TaskRequest("echo", "x", id="only")
            await asyncio.Event().wait()
        finally:
            is_closed.set()

    call = asyncio.create_task(service.submit_all(source(), progress=lambda _: is_stored.set()))
    await is_stored.wait()
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled() and is_closed.is_set()
    assert await stored_ids(service) == ["only"]
    with pytest.raises(TypeError, match="use await"):
        service.blocking.submit_all(source())


async def test_it_leaves_half_of_a_group_to_others(service):
    await service.set_limits(group="g", capacity=6)
    await service.pause(group="g")
    told = asyncio.Queue()
    call = asyncio.create_task(service.submit_all(numbered(8, group="g"), progress=told.put_nowait))
    assert await told.get() == 3
    for _ in range(3):
        await service.submit("echo", "another's", group="g")
    await service.resume(group="g")
    assert await call == 8


async def test_a_key_keeps_its_order_past_a_full_group(service):
    await service.set_limits(group="full", capacity=1)
    requests = [*numbered(3, group="full", key="k"), *numbered(3, 5, group="free", key="k")]
    assert await service.submit_all(requests) == 5
    assert await stored_ids(service) == [*"01234"]


async def test_a_lost_answer_stores_and_counts_each_task_once(service, monkeypatch):
    commit, losses = service._node.store.commit, iter(range(2))

    async def losing(commands):
        receipt = await commit(commands)
        if any(hasattr(each, "capacity") for each in commands) and next(losses, None) is not None:
            raise OutcomeUnknown("as planned")
        return receipt

    monkeypatch.setattr(service._node.store, "commit", losing)
    assert await service.submit_all(TaskRequest("echo", "x") for _ in range(9)) == 9
    assert await service.count() == 9

    monkeypatch.setattr(backfill, "PATIENCE", 0)
    losses = iter(range(1))
    await service.set_limits(kind="echo", limit=100)
    with pytest.raises(OutcomeUnknown, match="as planned; submit_all has stored the first 0"):
        await service.submit_all(numbered(1))


async def test_a_stop_half_way_says_how_far_it_came(service):
    with pytest.raises(OutcomeUnknown, match=r"stopping; .* the first 8 "):
        await service.submit_all(numbered(30), progress=lambda _: service.stop())


async def test_a_handler_calls_it_in_a_step_so_that_a_wake_does_not():
    service = gated.create_service()
    service.configure(replay=True)

    def two():
        return [TaskRequest("echo", "x")] * 2

    @service.task
    async def awaits(ctx: Context, in_step: bool) -> int:
        new = await (
            ctx.step("all", lambda: service.submit_all(two()))
            if in_step
            else service.submit_all(two())
        )
        await ctx.delay("wait", 0.001)
        return new

    @service.task
    def blocks(ctx: Context, in_step: bool) -> int:
        def submit():
            return service.blocking.submit_all(two())

        new = ctx.blocking.step("all", submit) if in_step else submit()
        ctx.blocking.delay("wait", 0.001)
        return new

    async with service:
        for handler in (awaits, blocks):
            assert await service.result(await service.submit(handler, True)) == 2
            with pytest.raises(TaskFailed, match=r"inside ctx\.step"):
                await service.result(await service.submit(handler, False))
        assert await service.count(kind="echo") == 4
