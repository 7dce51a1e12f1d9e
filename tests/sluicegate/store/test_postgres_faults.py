"""Each way in which a call to PostgreSQL can fail is reported as what it is."""

import asyncio
import time
from contextlib import asynccontextmanager

import asyncpg
import psycopg
import pytest

from sluicegate import InvalidRequest, OutcomeUnknown, Unavailable
from sluicegate.store import create_store
from sluicegate.store.interface import CommitRejected, DiskFull
from sluicegate.store.postgres import connection as postgres_connection
from sluicegate.store.postgres import connection as wire
from tests.support import postgres
from tests.support.stores import StoreNode, new

COMMIT_LOCK = "SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0)"


@asynccontextmanager
async def opened(address, name="one"):
    store = create_store(address, name, None)
    await store.open()
    try:
        yield StoreNode(store)
    finally:
        await store.close()


@pytest.fixture
async def node(postgres_address):
    async with opened(postgres_address) as node:
        await node.add(new("first"))
        yield node


@pytest.fixture
async def admin(postgres_address):
    connection = await asyncpg.connect(postgres_address)
    yield connection
    await connection.close()


async def session_of(pool):
    return (await pool.fetch("SELECT pg_backend_pid()"))[0][0]


async def waiting_session(admin, event):
    sql = "SELECT pid FROM pg_stat_activity WHERE wait_event = $1 AND datname = current_database()"
    while not (pid := await admin.fetchval(sql, event)):
        await admin.execute("SELECT pg_stat_clear_snapshot()")
    return pid


async def fail_inserts(admin, table, condition):
    await admin.execute(
        f"""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE {condition} USING MESSAGE = 'as planned'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON sluicegate.{table} EXECUTE FUNCTION refuse()"""
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (new("a\0b"), "Unicode escape"),
        (new("a\ud800"), "surrogates"),
        (new("x", priority=2**70), "out of range"),
        (new("".join(chr(0x4E00 + n * n % 20011) for n in range(9000))), "index row"),
    ],
    ids=["null", "surrogate", "number", "size"],
)
async def test_a_bad_value_rejects_its_commit_and_keeps_the_connection(node, bad, cause):
    session = await session_of(node.store._writer)
    with pytest.raises(CommitRejected, match=cause):
        await node.add(new("beside"), bad)
    assert (await node.add(new("beside"))).stored
    assert await session_of(node.store._writer) == session


@pytest.mark.parametrize(
    ("table", "condition", "failure", "is_stored"),
    [
        ("tasks", "raise_exception", CommitRejected, False),
        ("tasks", "check_violation", CommitRejected, False),
        ("tasks", "disk_full", DiskFull, False),
        ("tasks", "query_canceled", Unavailable, False),
        ("syncs", "check_violation", OutcomeUnknown, True),
        ("syncs", "lock_not_available", OutcomeUnknown, True),
        ("syncs", "insufficient_privilege", OutcomeUnknown, True),
    ],
)
async def test_an_outcome_is_unknown_only_after_the_writes(
    node, admin, table, condition, failure, is_stored
):
    await fail_inserts(admin, table, condition)
    with pytest.raises(Unavailable, match="as planned") as raised:
        await node.add(new("x"))
    assert raised.type is failure
    assert bool(await admin.fetch("SELECT FROM sluicegate.tasks WHERE id = 'x'")) is is_stored


async def test_a_lock_timeout_is_unavailable_with_its_cause(node, admin):
    await admin.execute(node.store.sql("ALTER FUNCTION rules.apply SET lock_timeout = '1ms'"))
    async with admin.transaction():
        await admin.execute(COMMIT_LOCK)
        with pytest.raises(Unavailable, match="lock timeout") as raised:
            await node.add(new("x"))
    assert raised.type is Unavailable


async def test_a_session_that_is_ended_before_its_writes_is_unavailable(node, admin):
    async with admin.transaction():
        await admin.execute(COMMIT_LOCK)
        adding = asyncio.create_task(node.add(new("x")))
        pid = await waiting_session(admin, "advisory")
        await admin.execute("SELECT pg_terminate_backend($1)", pid)
        with pytest.raises(Unavailable, match="administrator command") as raised:
            await adding
    assert raised.type is Unavailable
    assert (await node.add(new("x"))).stored


async def test_a_connection_that_was_closed_behind_a_blocked_loop_fails_no_commit(
    node, postgres_address
):
    pid = await session_of(node.store._writer)
    postgres.execute(postgres_address, f"SELECT pg_terminate_backend({pid}, 30000)")
    assert (await node.add(new("x"))).stored


@pytest.mark.parametrize(
    "read",
    [
        lambda store: store.get(["first\0"]),
        lambda store: store.steps("first\0"),
        lambda store: store.has_kind("\ud800"),
        lambda store: store.output(1, 2**40),
    ],
    ids=["null in a list", "null", "surrogate", "number"],
)
async def test_a_read_of_an_impossible_value_is_no_outage(node, read):
    session = await session_of(node.store._readers)
    with pytest.raises(InvalidRequest):
        await read(node.store)
    assert await session_of(node.store._readers) == session


async def test_a_cancelled_call_does_not_wait_for_the_server(node, admin):
    async with admin.transaction():
        await admin.execute(COMMIT_LOCK)
        adding = asyncio.create_task(node.add(new("x")))
        await waiting_session(admin, "advisory")
        adding.cancel()
        await asyncio.sleep(0)
        assert adding.cancelled()
    assert (await node.add(new("y"))).stored == {"y": 0}


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(postgres_connection, "TIMEOUT", 0.3)
    monkeypatch.setattr(wire, "TICK", 0.01)


async def test_a_silent_database_times_out(node, admin, short_timeout):
    async with admin.transaction():
        await admin.execute(COMMIT_LOCK)
        with pytest.raises(OutcomeUnknown, match="timed out"):
            await node.add(new("x"))


async def test_an_answer_that_came_while_the_loop_was_blocked_counts(
    node, postgres_address, short_timeout
):
    adding = asyncio.create_task(node.add(new("x")))
    await asyncio.sleep(0)
    with psycopg.connect(postgres_address, autocommit=True) as other:
        while not other.execute("SELECT FROM sluicegate.tasks WHERE id = 'x'").rowcount:
            pass
    time.sleep(2 * postgres_connection.TIMEOUT)
    assert (await adding).stored


async def test_many_slow_turns_fail_neither_a_connect_nor_a_large_commit(node, short_timeout):
    node.store._writer._idle.pop().close()
    adding = asyncio.create_task(node.add(*(new(str(n), input=" " * 10**6) for n in range(4))))
    while not adding.done():
        time.sleep(postgres_connection.TIMEOUT / 3)
        await asyncio.sleep(0)
    assert len(adding.result().stored) == 4


@pytest.mark.skipif(not postgres.find_binaries(), reason="PostgreSQL is not installed")
async def test_a_cancelled_wait_for_a_replica_is_an_unknown_outcome():
    settings = {"synchronous_standby_names": "absent", "client_min_messages": "error"}
    with postgres.ThrowawayPostgres(fsync="off", **settings) as server:
        async with (
            opened(f"{server.address}?synchronous_commit=local"),
            opened(server.address) as node,
        ):
            admin = await asyncpg.connect(server.address)
            # No read may count what it saw as durable, so the second has to wait as well.
            for call in (node.add(new("x")), node.get("x"), node.get("x")):
                calling = asyncio.create_task(call)
                pid = await waiting_session(admin, "SyncRep")
                await admin.execute("SELECT pg_cancel_backend($1)", pid)
                with pytest.raises(OutcomeUnknown, match="synchronous replica"):
                    await calling
            await admin.close()


async def test_a_database_that_publishes_all_its_tables_can_hold_the_store(postgres_address, admin):
    await admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    async with opened(postgres_address) as node:
        assert await node.claim(submissions=[new("x")])
    assert not await admin.fetch(
        """SELECT relname FROM pg_class WHERE relnamespace = 'sluicegate'::regnamespace
        AND relkind = 'r' AND relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"""
    )


@pytest.mark.skipif(not postgres.find_binaries(), reason="PostgreSQL is not installed")
async def test_calls_that_give_up_on_a_lost_replica_leave_no_session_behind(monkeypatch):
    sessions = """SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'node' AND state = 'active'"""
    with postgres.ThrowawayPostgres(fsync="off", synchronous_standby_names="absent") as server:
        admin = await asyncpg.connect(server.address)
        async with (
            opened(f"{server.address}?synchronous_commit=local"),
            opened(f"{server.address}?application_name=node") as node,
        ):
            monkeypatch.setattr(postgres_connection, "TIMEOUT", 0.3)
            for round in range(3):
                with pytest.raises(Unavailable):
                    await node.add(new(f"timed out {round}"))
                for call in (node.add(new(f"cancelled {round}")), node.get("x")):
                    calling = asyncio.create_task(call)
                    await asyncio.wait([calling], timeout=0.1)
                    calling.cancel()
                    await asyncio.gather(calling, return_exceptions=True)
                assert await admin.fetchval(sessions) <= 2  # The writer's, and the one reader's.
        assert await admin.fetchval(sessions) == 0
        await admin.close()
