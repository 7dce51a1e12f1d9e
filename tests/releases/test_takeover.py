"""Code of an earlier format never works on a store beside today's.

These tests do in the store what a process of that format would.
"""

import asyncio
import fcntl
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import asyncpg
import pytest

from sluicegate import Service, StoreError
from sluicegate.store import create_store
from tests.releases.calls import end_leases
from tests.support import postgres

pytestmark = pytest.mark.parametrize("format", [1, 2])
on_postgres = pytest.mark.parametrize("dialect", ["postgres"])


@contextmanager
def living_node(old):
    """The fixture's killed node shows life again: a lease, or a lock on its file."""
    if old.dialect == "postgres":
        postgres.execute(old.address, "UPDATE sluicegate.nodes SET expires_at = 1e18")
        yield
        end_leases(old.address)
    else:
        with closing(sqlite3.connect(old.address)) as connection:
            [(node,)] = connection.execute("SELECT id FROM nodes")
        Path(f"{old.address}-locks").mkdir()
        with Path(f"{old.address}-locks", node).open("w") as presence:
            fcntl.flock(presence, fcntl.LOCK_SH)
            yield


@asynccontextmanager
async def connected(old):
    connection = await asyncpg.connect(old.address)
    try:
        yield connection
    finally:
        await connection.close()


async def stage(old, connection, id):
    """The release's own statement for a submit with `connection=`."""
    sql, submission, capacity = old.answers["staging"]
    await connection.fetchval(sql, submission.replace('"staged"', f'"{id}"'), capacity)


async def assert_must_wait(old, reason):
    with pytest.raises(StoreError, match=f"yet: {reason}"):
        await create_store(old.address, "new", None).open(patience=0)


async def test_a_new_node_waits_for_the_old_and_then_takes_over(restore, format, caplog):
    old = restore(format)
    with living_node(old):
        await assert_must_wait(old, "nodes of an earlier release are using it")
        upgrading = asyncio.create_task(old.upgrade())
        while "waiting for" not in caplog.text:
            assert not upgrading.done()
            await asyncio.sleep(0.01)
        assert "upgrading" not in caplog.text
    await upgrading
    assert "upgrading" in caplog.text


@on_postgres
async def test_the_upgrade_waits_for_a_transaction_that_has_staged_a_task(restore, format):
    old = restore(format)
    async with connected(old) as connection, connection.transaction():
        await stage(old, connection, "first")
        await assert_must_wait(old, "an open transaction")
        await stage(old, connection, "second")
    async with Service(await old.upgrade()).connect() as service:
        assert [(await service.get(id)).state for id in ("first", "second")] == ["Queued"] * 2


@on_postgres
async def test_an_old_process_that_is_left_fails_loudly_on_postgres(restore, format):
    old = restore(format)
    async with connected(old) as connection:
        await stage(old, connection, "before")  # Its statement is now prepared.
        name, arguments = await connection.fetchrow(
            "SELECT oid::regproc::text, cardinality(proargmodes) FROM pg_proc WHERE prokind = 'p'"
        )
        await old.upgrade()
        with pytest.raises(asyncpg.UndefinedFunctionError):
            await stage(old, connection, "after")
        with pytest.raises(asyncpg.RaiseError, match="too old for it: upgrade Sluicegate"):
            await connection.execute(f"CALL {name}({', '.join(['NULL'] * arguments)})")
        # An old node that starts now reads these, and refuses a format above its own.
        assert await connection.fetchval("SELECT max(version) FROM sluicegate.migrations") > format
        assert await connection.fetchval("SELECT oldest_code FROM sluicegate.store") > format


@pytest.mark.parametrize("dialect", ["sqlite"])
async def test_an_old_process_that_is_left_fails_loudly_on_sqlite(restore, format):
    old = restore(format)
    with closing(sqlite3.connect(old.address, isolation_level=None)) as connection:
        connection.execute("DELETE FROM nodes WHERE id = 'gone'")  # Every commit has such a step.
        await old.upgrade()
        with pytest.raises(sqlite3.OperationalError, match="upgrade_sluicegate"):
            connection.execute("DELETE FROM nodes WHERE id = 'gone'")
        # An old node that starts now reads these, and refuses a format above its own.
        [numbers] = connection.execute(
            "SELECT user_version, oldest_code FROM pragma_user_version, store"
        )
        assert min(numbers) > format
