"""Procrastinate, with its async connector and an async task."""

from contextlib import asynccontextmanager

from procrastinate import App, PsycopgConnector

from ..checks import check_synchronous_commit
from ..tally import note_start

TUNING = {"connections": 10, "concurrency": 100}
SETTINGS = "the async connector on psycopg's C build, an async task, LISTEN/NOTIFY"
HAS_SEPARATE_WORKER = True
BACKLOG_PER_SECOND = 500


@asynccontextmanager
async def _open(address):
    connector = PsycopgConnector(conninfo=address, min_size=TUNING["connections"])
    app = App(connector=connector)

    @app.task(name="noop")
    async def noop(text):
        note_start(text)

    async with app.open_async():
        settings = await connector.execute_query_one_async("SHOW synchronous_commit")
        check_synchronous_commit(settings["synchronous_commit"])
        yield app, noop


@asynccontextmanager
async def producer(address, runs):
    async with _open(address) as (app, noop):
        await app.schema_manager.apply_schema_async()
        yield lambda text: noop.defer_async(text=text)


async def fill(address, texts):
    async with _open(address) as (app, noop):
        await app.schema_manager.apply_schema_async()
        await noop.batch_defer_async(*({"text": text} for text in texts))


async def work(address):
    async with _open(address) as (app, _):
        await app.run_worker_async(concurrency=TUNING["concurrency"])


def queued(store):
    texts = store.column("SELECT args ->> 'text' FROM procrastinate_jobs WHERE status = 'todo'")
    return set(map(int, texts))


def has_finished(store, count):
    jobs = "SELECT count(*) FROM procrastinate_jobs WHERE status"
    return (
        store.value(f"{jobs} <> 'succeeded'") == 0 and store.value(f"{jobs} = 'succeeded'") >= count
    )
