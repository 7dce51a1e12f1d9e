"""Work that a node must not do: needless commits, and reading or decoding payloads again."""

import asyncio
import tracemalloc
from contextlib import AsyncExitStack

import msgspec
import pytest

from sluicegate import Context, Progress, Service, Submission, TaskRequest, TooLarge
from sluicegate.ownership import admission
from sluicegate.store.commands import Park, Renew
from sluicegate.store.constants import BYTE_BUDGET
from tests.support import gated
from tests.support.gates import Gate, until
from tests.support.servers import listening
from tests.support.stores import commands_of

NO_HEARTBEATS = 43_200
SMALL_OBJECTS = [{}] * 60_000  # This is under 0.2 MB as JSON, and over 4 MB in Python.


def record_commits(service):
    store, commits = service._node.store, []
    commit = store.commit
    store.commit = lambda commands: commits.append(commands) or commit(commands)
    return commits


@pytest.mark.parametrize("concurrency", [0, 100], ids=["no workers", "other kinds"])
async def test_a_node_with_nothing_to_do_commits_only_heartbeats(address, concurrency):
    async with AsyncExitStack() as stack:
        idle = Service(address, concurrency=concurrency, node_timeout=NO_HEARTBEATS)
        idle.task(name="other")(lambda: None)
        busy = await stack.enter_async_context(gated.create_service(address))
        commits = record_commits(await stack.enter_async_context(idle))
        for number in range(5):
            await busy.submit("echo", "x", id=str(number), delay=0.02 * (number % 2))
            await idle.wait(str(number))
        assert [each for each in commits if not commands_of(Renew, each)] == []


async def test_a_key_costs_one_commit_for_each_task(address):
    async with gated.create_service(address, node_timeout=NO_HEARTBEATS) as service:
        commits = record_commits(service)
        await service.submit_many([TaskRequest("echo", "x", str(n), key="k") for n in range(50)])
        await service.wait("49")
        assert len(commits) == 51


async def test_a_large_result_of_a_step_is_written_without_the_lock(postgres_store):
    service, takes_lock = Service(postgres_store), []

    @service.task
    async def download(ctx: Context):
        return len(await ctx.step("large", asyncio.sleep, 0, "x" * BYTE_BUDGET))

    async def noting_fetch(sql, me, commands):
        node.lease.renew_early()  # So every commit has more to write than records.
        [(_, number, _)] = answer = await fetch(sql, me, commands)
        if len(commands) > BYTE_BUDGET:
            takes_lock.append(number is not None)
        return answer

    async with service:
        node = service._node
        fetch, node.store._writer.fetch = node.store._writer.fetch, noting_fetch
        assert await service.result(await service.submit(download)) == BYTE_BUDGET
    assert takes_lock == [False]


async def test_restarts_share_a_commit_only_while_their_journals_are_small(address):
    service, all_have_said = Service(address), asyncio.Barrier(4)

    @service.task
    async def chat(size: int, ctx: Context):
        if size:
            await ctx.step("said", asyncio.sleep, 0, "x" * size)
            await all_have_said.wait()
            await ctx.restart(0)

    async with service:
        commits = record_commits(service)
        for each in await service.submit_many([TaskRequest(chat, BYTE_BUDGET // 2)] * 4):
            await service.result(each)
    assert max(len(park.parkings) for each in commits for park in commands_of(Park, each)) <= 2


async def test_pages_and_tasks_are_sent_without_being_decoded(address):
    service = Service(address)
    service.task(name="same")(lambda value: msgspec.Raw(msgspec.json.encode(value)))
    async with service, listening(service.app) as http:
        for number in range(3):
            await service.submit("same", SMALL_OBJECTS, id=str(number))
        await service.poll(until_idle=True)
        await http.get("/healthz")  # A first request imports modules.
        tracemalloc.start()
        try:
            page, one = await http.get("/tasks?limit=1"), await http.get("/tasks/0?wait=1")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 4_000_000
    assert page.json()["tasks"][0]["result"] == one.json()["input"] == SMALL_OBJECTS


async def test_progress_reads_no_input_again(address):
    service, gate, asked = Service(address), Gate(), []

    @service.task
    async def work(text: str, ctx: Context):
        service.state.context = ctx
        await gate.hold()
        return text.upper()

    async with service:
        await service.submit(work, "large", id="x")
        await gate.reached()
        store = service._node.store
        query = store._query
        store._query = lambda name, **given: (
            asked.append(given.get("payloads")) or query(name, **given)
        )
        waiting = asyncio.create_task(service.wait("x"))
        for step in range(1, 4):
            service.state.context.progress(step / 4)
            assert (await until(service, "x", progress=Progress(step / 4))).input == "large"
        gate.open()
        assert (await waiting).result == "LARGE"
    assert asked.count("all") == 1


async def test_the_duplicates_in_one_answer_have_a_byte_budget(monkeypatch):
    monkeypatch.setattr(admission, "MAX_REPEATED_BYTES", 2500)
    async with gated.create_service(concurrency=0) as service:
        await service.submit("echo", "x" * 1000, id="x")
        answers = await service.submit_many([TaskRequest("echo", "x" * 1000, id="x")] * 3)
    assert list(map(type, answers)) == [Submission, Submission, TooLarge]
