"""The released client, which knows nothing of trees, still reads every task of one."""

import asyncio

import msgspec

from sluicegate import Context, Service, call
from tests.releases.answers import as_known_to
from tests.support.servers import listening
from tests.support.trees import children, run, waiting

FOR_EVER = 86_400


def create_service(address):
    service = Service(address, grace=0)
    service.configure(linger=0)

    @service.task
    async def leaf(ctx: Context, does: str):
        if does == "fail":
            raise ValueError("as asked")
        if does == "listen":
            await ctx.receive("go")
        if does == "sleep":
            await ctx.delay("rest", FOR_EVER)

    @service.task
    async def parent(ctx: Context, child: str, undo: str, delay: int = 0):
        await ctx.add_undo("undo", leaf, undo)
        await ctx.emit("begun")
        await ctx.map("children", leaf, [child], delay=delay)

    @service.task(retries=1, backoff=FOR_EVER)
    async def again(ctx: Context):
        await ctx.map("children", leaf, ["fail"])

    return service


async def make_every_situation(service):
    async def until(reason, task_id, *work):
        await service.submit(*work, id=task_id, meta={"made": "today"})
        await waiting(service, task_id, reason)

    await until("signal", "signal", "leaf", "listen")
    await until("time", "delay", "leaf", "sleep")
    await until("children", "children", call("parent", "listen", "pass"))
    await until("children", "queued child", call("parent", "pass", "pass", FOR_EVER))
    await until("undo", "failing", call("parent", "fail", "listen"))
    await until("time", "backing off", "again")
    await until("children", "unwinding", call("parent", "sleep", "listen"))
    await service.cancel("unwinding", wait=0)
    await waiting(service, "unwinding", "undo")
    await until("children", "cancelled", call("parent", "listen", "pass"))
    await service.cancel("cancelled")
    await run(service, call("parent", "fail", "fail"), id="undo failed")
    await run(service, call("parent", "pass", "pass"), id="succeeded")
    await service.poll(until_idle=True)
    assert (await children(service, "unwinding"))[-1].is_undo


async def test_the_released_client_reads_and_lists_every_task(address, shared_old_program):
    async with create_service(address) as service, listening(service.app) as http:
        await make_every_situation(service)
        tasks = (await service.list(limit=200)).tasks
        attempts = {task.id: await service.attempts(task.id) for task in tasks}
        url = str(http.base_url)
        read = await asyncio.to_thread(shared_old_program.call, "read_every_task", url)

    assert {(t.state, t.waiting and t.waiting.reason, t.undo, t.is_undo) for t in tasks} >= {
        ("Queued", "time", None, False),
        ("Running", "signal", None, False),
        ("Running", "time", None, False),
        ("Running", "children", None, False),
        ("Running", "undo", None, False),
        ("Cancelling", "undo", None, False),
        ("Cancelled", None, "finished", False),
        ("Failed", None, "failed", False),
        ("Running", "signal", None, True),
        ("Succeeded", None, None, True),
        ("Failed", None, None, True),
    }
    assert [*read] == [task.id for task in tasks]
    for task in tasks:
        today = {"views": [task] * 4, "attempts": attempts[task.id]}
        assert (
            as_known_to(read[task.id], msgspec.json.decode(msgspec.json.encode(today)))
            == read[task.id]
        )
