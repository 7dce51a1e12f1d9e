"""On PostgreSQL, a web process's submit takes no lock, and keeps every promise of one that does."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from sluicegate import QueueFull, Submission, TaskRequest
from sluicegate.store.constants import MOST_STAGED, SEATS, TASKS_PER_SEAT
from tests.support import gated

MARGIN = SEATS * TASKS_PER_SEAT
COMMIT_LOCK = "SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0)"
STAGED = "SELECT count(*) FROM sluicegate.live WHERE blockers & 4 <> 0"


@pytest.fixture
async def connect(postgres_address):
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(
            gated.create_service(postgres_address, **settings).connect()
        )


@pytest.fixture
async def admin(postgres_address):
    connection = await asyncpg.connect(postgres_address)
    yield connection
    await connection.close()


async def until_one_waits_for(admin, lock):
    while not await admin.fetch("SELECT FROM pg_locks WHERE NOT granted AND objid = $1", lock):
        pass


def several(count):
    return [TaskRequest("echo", "x")] * count


async def test_it_passes_a_held_lock_and_shows_at_once_with_no_node(connect, admin):
    web, other = await connect(), await connect()
    async with admin.transaction():
        await admin.execute(COMMIT_LOCK)
        task = (await web.submit("echo", "x")).task
        assert (await other.list(kind="echo", state="Queued")).tasks == [task]
        assert await other.count(waiting="node") == 1
    assert await other.cancel_many(kind="echo") == 1


async def test_a_node_that_runs_nothing_stages_too(postgres_address):
    async with gated.create_service(postgres_address, concurrency=0) as web:
        store, numbered = web._node.store, 0
        for _ in range(20):
            before = store._durable_commits
            await web.submit("echo", "x")
            numbered += store._durable_commits != before
    assert numbered < 10, "only a heartbeat's commit needs the lock"


async def test_a_node_is_told_at_once(postgres_address, connect, admin):
    web, told = await connect(), asyncio.Queue()
    async with gated.create_service(postgres_address) as worker:
        await admin.add_listener("sluicegate", lambda *news: told.put_nowait(news[-1]))
        submission = await web.submit("echo", "x")
        while await told.get() != web._frontend().store._node:
            pass
        assert await worker.result(submission) == "x"


async def test_few_tasks_stay_staged_with_no_node(connect, admin):
    web = await connect()
    for _ in range(MOST_STAGED // 10 + 2):
        await web.submit_many(several(10))
    assert await admin.fetchval(STAGED) == 10


async def test_racing_submits_fill_the_capacity_exactly(connect):
    capacity = MARGIN + 100
    webs = [await connect(capacity=capacity) for _ in range(6)]

    async def fill(web, size):
        accepted = 0
        while True:
            answers = await web.submit_many(several(size))
            accepted += sum(isinstance(each, Submission) for each in answers)
            if isinstance(answers[-1], QueueFull):
                return accepted

    accepted = await asyncio.gather(*map(fill, webs, [3, 7, 16, 16, 16, 40]))
    assert sum(accepted) == await webs[0].count() == capacity


async def test_a_submit_under_the_lock_counts_one_that_is_still_in_its_seat(connect, admin):
    capacity = MARGIN + 1
    slow, other = await connect(capacity=capacity), await connect(capacity=capacity)
    await admin.execute(
        """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS $$ BEGIN PERFORM pg_advisory_xact_lock(777); RETURN new; END $$;
        CREATE TRIGGER stall BEFORE INSERT ON sluicegate.tasks FOR EACH ROW
        WHEN (new.id = 'slow') EXECUTE FUNCTION stall()"""
    )
    async with admin.transaction():
        await admin.execute("SELECT pg_advisory_xact_lock(777)")
        seated = asyncio.create_task(slow.submit("echo", "x", id="slow"))
        await until_one_waits_for(admin, 777)
        filling = asyncio.create_task(other.submit_many(several(capacity)))
        await until_one_waits_for(admin, 2**32 - 1)
    assert (await seated).accepted
    assert [type(each) for each in (await filling)[-2:]] == [Submission, QueueFull]


async def test_one_of_several_racing_sends_of_an_id_is_accepted(connect):
    webs = [await connect() for _ in range(4)]
    for round in range(15):
        sends = [web.submit("echo", "x", id=str(round)) for web in webs[1:]]
        sends.append(webs[0].submit("echo", "x", id=str(round), key="takes the lock"))
        assert sum(each.accepted for each in await asyncio.gather(*sends)) == 1
