"""How long `sluicegate migrate` takes on a large store of format 1."""

import asyncio
import tempfile
import time

from sluicegate.store import create_store
from tests.support.releases import FORMAT_1_COMMIT, TODAY, Release

from ..checks import check
from ..results import Measure, Target
from ..stores import POSTGRES, SQLITE

SECONDS = Measure("Upgrade from format 1", "s", charted=False)
GROWTH = Measure("Size of the store after the upgrade, over before", "times", charted=False)
PATIENCE = 600


def targets(size):
    for engine in (SQLITE, POSTGRES):
        title = f"Upgrade of {10 * size.stored:,} tasks, {engine}"
        yield Target(title, (SECONDS, engine), at_most=60)


def run(bench):
    count = 10 * bench.size.stored
    with tempfile.TemporaryDirectory(prefix="sluicegate-released-") as folder:
        released = Release.from_commit(FORMAT_1_COMMIT, folder)
        for engine in bench.turns(bench.engines, rounds=1):  # Seeding is slow.
            with bench.store(engine) as store:
                _migrate(released, store)
                _seed(store, count)
                size, began = _bytes(store), time.monotonic()
                _migrate(TODAY, store)
                bench.results.add(SECONDS, engine, time.monotonic() - began)
                bench.results.add(GROWTH, engine, _bytes(store) / size)
                check(asyncio.run(_count(store.address)) == count, "tasks were lost")


def _migrate(release, store):
    with release.python("-m", "sluicegate", "migrate", "--store", store.address) as process:
        check(process.wait(PATIENCE) == 0, process.output)


def _seed(store, count):
    """Half have succeeded and half are Queued, in ten kinds. One in a hundred has a key."""
    now = time.time_ns() // 1000
    common = {
        "id": "(100000000 + n * 2654435761 % 899999999) || '-0000-0000-0000-' || n",  # Scattered.
        "kind": "'kind-' || n % 10",
        "input": f"""'{{"order":' || n || ',"text":"{"x" * 80}"}}'""",
        "key": "CASE WHEN n % 100 = 0 THEN 'key-' || n END",
        "priority": 0,
        "hold": 0,
        "accepted_at": now,
        "run_at": now,
    }
    ended = {"state": "'Succeeded'", "cleanup": "'finished'", "result": """'"done"'"""}
    ended |= {"token": 1, "attempt": 1, "started_at": now, "ended_at": f"{now} + n"}
    for first, end, columns in [(0, count // 2, common | ended), (count // 2, count, common)]:
        store.execute(
            f"""WITH RECURSIVE numbers (n) AS (
                SELECT CAST({first} AS bigint)
                UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {end}
            )
            INSERT INTO tasks ({", ".join(columns)})
            SELECT {", ".join(map(str, columns.values()))} FROM numbers"""
        )
    store.settle()


def _bytes(store):
    """The log is left out."""
    if store.engine == SQLITE:
        return store.value("PRAGMA page_count") * store.value("PRAGMA page_size")
    return store.value("SELECT pg_database_size(current_database())")


async def _count(address):
    store = create_store(address, "benchmark", lambda: None)
    await store.open()
    try:
        return sum(tasks for _, _, tasks in (await store.summary()).counts)
    finally:
        await store.close()
