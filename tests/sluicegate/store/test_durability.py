"""On PostgreSQL, nothing that has been shown is undone by a crash, and no sync holds the lock.

Each test also runs with the code that it checks taken out, to show that it can fail.
"""

import asyncio
import re
from contextlib import AsyncExitStack

import asyncpg
import pytest

from sluicegate import Service
from sluicegate.models.filters import Filter
from sluicegate.store import create_store
from sluicegate.store.commands import Admit, Blocker, Record
from sluicegate.store.constants import FORMAT
from sluicegate.store.postgres import connection as postgres_connection
from sluicegate.store.postgres import staging
from sluicegate.store.postgres.routines import versioned
from tests.support import postgres
from tests.support.stores import StoreNode, new, record

STAGE = f"sluicegate.stage_tasks_{FORMAT}"
SYNC = re.escape(versioned("PERFORM rules.sync();"))
ROUNDS = 5


@pytest.fixture(scope="module")
def server():
    """What no commit has asked for stays in its memory for ten seconds, and a crash loses it."""
    if not postgres.find_binaries():
        pytest.skip("PostgreSQL is not installed")
    settings = {"wal_writer_delay": "10s", "full_page_writes": "off", "autovacuum": "off"}
    with postgres.ThrowawayPostgres(fsync="off", synchronous_commit="off", **settings) as server:
        yield server


class Database(AsyncExitStack):
    def __init__(self, address):
        super().__init__()
        self.address = address

    async def node(self, name):
        store = create_store(self.address, name, lambda: None)
        await store.open()
        self.push_async_callback(store.close)
        return StoreNode(store)

    async def connect(self):
        connection = await asyncpg.connect(self.address)
        self.callback(connection.terminate)
        return connection

    async def take_out(self, routine, pattern):
        await self.change(routine, pattern, "NULL;")

    async def change(self, routine, pattern, replacement):
        connection = await self.connect()
        sql = await connection.fetchval(
            "SELECT pg_get_functiondef($1::text::regproc)", versioned(routine)
        )
        changed, changes = re.subn(pattern, replacement, sql)
        assert changes, f"{routine} no longer has {pattern}"
        await connection.execute(changed)


@pytest.fixture
async def database(server, monkeypatch):
    monkeypatch.setattr(postgres_connection, "TIMEOUT", 60)
    with postgres.fresh_database(server.address) as address:
        async with Database(address) as database:
            await database.node("migrator")
            yield database


# Each of these shows a task in one way.


async def by_its_commit(database, id):
    assert id in (await (await database.node("writer")).add(new(id))).stored


async def by_a_read(database, id):
    reader = await database.node("reader")
    await reader.get(id)  # So it has seen the commits before, and knows them to be durable.
    await by_its_commit(database, id)
    assert await reader.get(id)


async def by_a_page(database, id):
    await by_its_commit(database, id)
    page = await (await database.node("reader")).store.page(Filter(), 2**62, 1, "none")
    assert page.tasks[0].id == id


async def by_a_duplicate(database, id):
    await by_its_commit(database, id)
    [staged] = await staging.stage(await database.connect(), [new(id)], Service().settings)
    assert staged.stored and not staged.is_new


async def by_a_callers_commit(database, id):
    await staging.stage(await database.connect(), [new(id)], Service().settings)


async def by_a_submit_without_the_lock(database, id):
    writer = await database.node("writer")
    [admitted] = (await writer.store.commit([Admit([new(id)], 10_000, may_stage=True)])).results
    assert admitted.stored[id] == Blocker.STAGED


async def by_a_read_of_a_submit_without_the_lock(database, id):
    reader = await database.node("reader")
    await reader.get(id)
    await by_a_submit_without_the_lock(database, id)
    assert await reader.get(id)


async def by_a_record(database, id):
    node = await database.node("writer")
    [claim] = await node.claim(submissions=[new(id)])
    for name in ("first", "shown"):  # Only the first takes the lock.
        assert await node.send(Record, record(claim, name)) == [True]


# A writer that never syncs stands for one whose sync has not ended yet.
WAYS = {
    by_its_commit: (False, "rules.commit", SYNC),
    by_a_record: (False, "rules.commit", re.escape(versioned("PERFORM rules.sync_writes();"))),
    by_a_read: (True, "rules.sync_after", SYNC),
    by_a_page: (True, "rules.sync_after", SYNC),
    by_a_duplicate: (True, STAGE, SYNC),
    by_a_callers_commit: (False, STAGE, "SET LOCAL synchronous_commit.*"),
    by_a_submit_without_the_lock: (False, "rules.commit", SYNC),
    by_a_read_of_a_submit_without_the_lock: (True, "rules.sync_after", SYNC),
}


async def survives_a_crash(server, database, show, id):
    # With the log at the start of a page, nothing but a sync writes the next few commits out.
    await (await database.connect()).execute("CHECKPOINT; SELECT pg_switch_wal()")
    await show(database, id)
    await asyncio.to_thread(server.stop, "immediate")
    await database.aclose()
    await asyncio.to_thread(server.start)
    after = await database.node("after")
    if show is by_a_record:
        return len(await after.store.steps(id)) == 2
    return await after.get(id) is not None


@pytest.mark.parametrize("show", WAYS, ids=lambda show: show.__name__)
async def test_what_was_shown_survives_a_crash_thanks_to_a_sync(server, database, show):
    is_writer_slow, routine, its_sync = WAYS[show]
    if is_writer_slow:
        await database.take_out("rules.commit", SYNC)
    assert await survives_a_crash(server, database, show, "synced")

    await database.take_out(routine, its_sync)
    for round in range(ROUNDS):  # The server may happen to write its log out anyway.
        if not await survives_a_crash(server, database, show, f"unsynced {round}"):
            return
    pytest.fail("nothing was lost without the sync, so this test proves nothing")


async def require_standby(connection, name):
    await connection.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    await connection.execute("SELECT pg_reload_conf()")


async def waits_of(connection, calls):
    """What each call waits for in the server, once all of them wait."""
    while not any(call.done() for call in calls):
        waits = await connection.fetch(
            """SELECT wait_event FROM pg_stat_activity WHERE datname = current_database()
            AND (wait_event = 'SyncRep' OR wait_event_type = 'Lock') ORDER BY query_start"""
        )
        if len(waits) == len(calls):
            return [event for (event,) in waits]
    pytest.fail("a call was answered, although no standby has its commit")


@pytest.mark.parametrize("syncs_under_the_lock", [False, True])
async def test_no_lock_is_held_while_a_sync_is_waited_for(server, database, syncs_under_the_lock):
    observer = await database.connect()
    if syncs_under_the_lock:
        await database.change("rules.commit", "synchronous_commit = off", "synchronous_commit = on")
    for name in ("first", "second"):  # With two members, a commit also sends news.
        await (await database.node(name)).beat()

    # A standby that never comes makes every sync wait. A restart puts the setting in force at once.
    await require_standby(observer, "nobody")
    await database.aclose()
    await asyncio.to_thread(server.stop, "fast")
    await asyncio.to_thread(server.start)
    observer = await database.connect()
    first, second, reader = [await database.node(name) for name in ("first", "second", "reader")]
    calls = []
    try:
        for node, id in [(first, "a"), (second, "b")]:
            calls.append(asyncio.create_task(node.add(new(id))))
            waits = await waits_of(observer, calls)
        if syncs_under_the_lock:
            assert waits == ["SyncRep", "advisory"]
        else:
            assert waits == ["SyncRep", "SyncRep"]
            calls.append(asyncio.create_task(reader.get("b")))
            assert await waits_of(observer, calls) == ["SyncRep"] * 3
    finally:
        await require_standby(observer, "")
        answers = await asyncio.gather(*calls)
    assert all(answers)
