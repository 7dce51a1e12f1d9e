"""PgQueuer, set up by the checklist in its performance guide."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from ..checks import check_synchronous_commit
from ..tally import note_start

TUNING = {"connections": 4, "batch_size": 100}
SETTINGS = (
    "durable tables, its autovacuum settings, asyncpg; a producers' pool with no reset query;"
    " a worker on one connection, with no limit on concurrency"
)
HAS_SEPARATE_WORKER = True
BACKLOG_PER_SECOND = 7000


@asynccontextmanager
async def _installed(address):
    async def keep_as_it_is(connection):
        """Saves a round trip for each enqueue, as Sluicegate's own pool does."""

    size = dict.fromkeys(("min_size", "max_size"), TUNING["connections"])
    async with asyncpg.create_pool(address, reset=keep_as_it_is, **size) as pool:
        check_synchronous_commit(await pool.fetchval("SHOW synchronous_commit"))
        queries = Queries(AsyncpgPoolDriver(pool))
        await queries.install()
        await queries.optimize_autovacuum()
        yield queries


@asynccontextmanager
async def producer(address, runs):
    async with _installed(address) as queries:
        yield lambda text: queries.enqueue("noop", text.encode())


async def fill(address, texts):
    async with _installed(address) as queries:
        count = len(texts)
        await queries.enqueue(["noop"] * count, [text.encode() for text in texts], [0] * count)


@asynccontextmanager
async def running(address, note_run):
    """A producer and a worker in this process. Gives a function that enqueues so many jobs."""
    async with _installed(address) as queries:
        worker = asyncio.create_task(work(address, lambda payload: note_run()))
        yield lambda count: queries.enqueue(["noop"] * count, [None] * count, [0] * count)
        worker.cancel()
        await asyncio.wait([worker])


async def work(address, note_start=note_start):
    connection = await asyncpg.connect(address)
    check_synchronous_commit(await connection.fetchval("SHOW synchronous_commit"))
    manager = QueueManager(Queries(AsyncpgDriver(connection)))

    @manager.entrypoint("noop")
    async def noop(job):
        note_start(job.payload)

    await manager.run(batch_size=TUNING["batch_size"])


def queued(store):
    return set(map(int, store.column("SELECT payload FROM pgqueuer WHERE status = 'queued'")))


def has_finished(store, count):
    return (
        store.value("SELECT count(*) FROM pgqueuer") == 0
        and store.value("SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'") >= count
    )
