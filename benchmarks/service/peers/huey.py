"""huey on SQLite. It deletes a task before running it, so it has no end to record."""

import asyncio
import pickle
from contextlib import asynccontextmanager
from functools import partial

from huey import SqliteHuey

from ..checks import check_synchronous_is_full
from ..tally import note_start

POLL = {"initial_delay": 0.01, "max_delay": 0.1}  # by default it starts at 0.1 s and slows to 10

TUNING = {"workers": 1, "enqueue_in_thread": False}
SETTINGS = "fsync=True, results=False, no periodic tasks; polls every 10 ms, slowing to 100 ms"
HAS_SEPARATE_WORKER = True
BACKLOG_PER_SECOND = 1500


def _open(address):
    huey = SqliteHuey(filename=address, fsync=True, results=False, timeout=30)
    check_synchronous_is_full(huey.storage.conn)
    return huey, huey.task(name="noop")(note_start)


@asynccontextmanager
async def producer(address, runs):
    _, noop = _open(address)

    async def on_the_loop(text):
        noop(text)  # blocks it, but the writes would take turns anyway

    yield partial(asyncio.to_thread, noop) if TUNING["enqueue_in_thread"] else on_the_loop


async def fill(address, texts):
    huey, noop = _open(address)
    huey.storage.conn.execute("PRAGMA synchronous = OFF")  # filling is not measured
    for text in texts:
        noop(text)


def work(address):
    huey, _ = _open(address)
    huey.create_consumer(workers=TUNING["workers"], periodic=False, **POLL).run()


def queued(store):
    return {int(pickle.loads(data).args[0]) for data in store.column("SELECT data FROM task")}


def has_finished(store, count):
    return store.value("SELECT count(*) FROM task") == 0
