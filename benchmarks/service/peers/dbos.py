"""DBOS on SQLite: a workflow with no steps, on a queue. It runs them in the serving process."""

import asyncio
from contextlib import asynccontextmanager

import sqlalchemy
from dbos import DBOS, SetWorkflowID

from ..checks import check_synchronous_is_full
from ..tally import note_start

TUNING = {"connections": 1, "worker_concurrency": None}
SETTINGS = "WAL, which it does not set itself; its queue woken at each enqueue, and every 100 ms"
HAS_SEPARATE_WORKER = False
BACKLOG_PER_SECOND = 200


@DBOS.workflow()
def noop(text):
    note_start(text)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _check_each_connection(connection, _):
    check_synchronous_is_full(connection)


def _launch(address, runs):
    DBOS(
        config={
            "name": "benchmark",
            "application_version": "1",
            "system_database_url": f"sqlite:///{address}",
            "sys_db_pool_size": TUNING["connections"],
            "log_level": "WARNING",
        }
    )
    DBOS.listen_queues(["tasks"] if runs else [])
    DBOS.launch()
    DBOS.register_queue(
        "tasks", polling_interval_sec=0.1, worker_concurrency=TUNING["worker_concurrency"]
    )


def _enqueue(text, runs):
    with SetWorkflowID(text):
        DBOS.enqueue_workflow("tasks", noop, text)
    if runs:
        DBOS.wake_queue("tasks")


@asynccontextmanager
async def producer(address, runs):
    await asyncio.to_thread(_launch, address, runs)
    yield lambda text: asyncio.to_thread(_enqueue, text, runs)


async def fill(address, texts):
    async with producer(address, runs=False) as submit:
        for text in texts:
            await submit(text)


async def work(address):
    async with producer(address, runs=True):
        await asyncio.Future()


def queued(store):
    ids = store.column("SELECT workflow_uuid FROM workflow_status WHERE status = 'ENQUEUED'")
    return set(map(int, ids))


def has_finished(store, count):
    statuses = store.column("SELECT status FROM workflow_status")
    return len(statuses) >= count and set(statuses) == {"SUCCESS"}
