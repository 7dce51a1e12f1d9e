"""Counts what a store's commits and reads cost, in SQLite's steps or PostgreSQL's rows."""

from contextlib import asynccontextmanager

import asyncpg
import msgspec

from sluicegate.store import create_store, is_postgres
from sluicegate.store.interface import Receipt
from sluicegate.store.postgres.routines import versioned
from tests.support.stores import StoreNode

# An index entry whose row is dead is left out, since only a vacuum decides how many there are.
ROWS_READ = """
    SELECT sum(CASE relkind WHEN 'r' THEN pg_stat_get_xact_tuples_returned(oid) ELSE 0 END
        + pg_stat_get_xact_tuples_fetched(oid))::bigint
    FROM pg_class WHERE relnamespace = 'sluicegate'::regnamespace"""


@asynccontextmanager
async def counting(address):
    """A node, and a function that gives the cost of its commits and reads so far."""
    store = create_store(address if is_postgres(address) else ":memory:", "one", lambda: None)
    await store.open()
    try:
        if is_postgres(address):
            async with counting_rows(address, store) as cost:
                yield StoreNode(store), cost
        else:
            steps = []

            async def cost():
                return len(steps)

            count = store._writing.set_progress_handler
            await store._writer.run(lambda: count(lambda: steps.append(1), 100))
            yield StoreNode(store), cost
    finally:
        await store.close()


@asynccontextmanager
async def counting_rows(address, store):
    """Everything goes through one transaction, as its statistics can be read at once."""

    async def commit(commands):
        sql = versioned("SELECT now, results FROM rules.apply('one', $1)")
        now, results = await connection.fetchrow(sql, msgspec.json.encode(commands).decode())
        return Receipt.read(now, commands, results)

    connection = await asyncpg.connect(address)
    try:
        await connection.execute("ANALYZE")
        await connection.execute("BEGIN")
        store.commit, store._readers.fetch = commit, connection.fetch
        yield lambda: connection.fetchval(ROWS_READ)
    finally:
        await connection.close()
