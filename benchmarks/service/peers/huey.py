"""huey on SQLite. It deletes a task before running it, so it has no end to record."""

import pickle
from contextlib import asynccontextmanager

from huey import SqliteHuey

from ..checks import check_synchronous_is_full
from ..tally import note_start

# One thread drains fastest, as each dequeue takes the whole file. The default poll starts at
# 100 ms and slows to 10 s.
CONSUMER = {"workers": 1, "initial_delay": 0.01, "max_delay": 0.1, "periodic": False}

SETTINGS = f"fsync=True, results=False; enqueued on the event loop; a consumer with {CONSUMER}"
HAS_SEPARATE_WORKER = True
BACKLOG_PER_SECOND = 1500


def _open(address):
    huey = SqliteHuey(filename=address, fsync=True, results=False, timeout=30)
    check_synchronous_is_full(huey.storage.conn)
    return huey, huey.task(name="noop")(note_start)


@asynccontextmanager
async def producer(address, runs):
    _, noop = _open(address)

    async def submit(text):
        noop(text)  # blocks the loop, which is faster than a thread: its writes share one lock

    yield submit


async def fill(address, texts):
    huey, noop = _open(address)
    huey.storage.conn.execute("PRAGMA synchronous = OFF")  # filling is not measured
    for text in texts:
        noop(text)


def work(address):
    huey, _ = _open(address)
    huey.create_consumer(**CONSUMER).run()


def queued(store):
    return {int(pickle.loads(data).args[0]) for data in store.column("SELECT data FROM task")}


def has_finished(store, count):
    return store.value("SELECT count(*) FROM task") == 0
