"""The durable calls from a thread and from a worker process."""

import asyncio
import os
from datetime import date

import pytest

from sluicegate import Context, StepFailed, TaskFailed
from tests.support.trees import children, waiting


def day(number: int) -> date:
    return date(2030, 1, number)


def undo(name: str) -> None:
    pass


def parent(ctx: Context) -> list[int]:
    calls = ctx.blocking
    calls.add_undo("undo", undo, "all")
    assert calls.step("here", lambda: os.getpid()) > 0
    calls.step("emits", calls.emit, "inside")
    with pytest.raises(StepFailed, match="out of range"):
        calls.step("fails", day, 99)
    with pytest.raises(TaskFailed):
        calls.spawn("bad", day, 99).result()
    days = [calls.step("day", day, 1), *calls.map("days", day, [2, 3])]
    calls.delay("moment", 0)
    calls.emit("outside")
    return [each.day for each in (*days, calls.receive("last", date))]


@pytest.fixture(params=["thread", "process"])
def declared(request, sqlite_address):
    from sluicegate import Service

    service = Service(sqlite_address, kill_after=60)
    service.task(day)
    service.task(undo)
    service.task(process=request.param == "process")(parent)
    return service


@pytest.mark.parametrize("linger", [0, 600])
async def test_every_call_works_and_a_wait_leaves_the_thread_or_process(declared, linger):
    declared.configure(linger=linger)
    async with declared as service:
        await service.submit(parent, id="x")
        output = service.output("x")
        assert [(await anext(output)).value for _ in range(2)] == ["inside", "outside"]
        if not linger:
            await waiting(service, "x", "signal")
        await service.signal("x", "last", date(2030, 1, 4))
        assert [chunk async for chunk in output] == []
        task = await service.get("x")
    assert (task.result, task.attempt, task.error) == ([1, 2, 3, 4], 1, None)


async def test_a_cancel_reaches_a_handler_that_is_blocked_in_a_wait(declared):
    declared.configure(linger=600)
    async with declared as service:
        await service.submit(parent, id="x")
        while "last" not in [each.name for each in await service.steps("x")]:
            await service.poll()
        task = await asyncio.wait_for(service.cancel("x"), 30)
        assert (task.state, task.cleanup, task.error) == ("Cancelled", "finished", None)
        assert (await children(service, "x"))[-1].is_undo
