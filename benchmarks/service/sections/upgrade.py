"""How long `sluicegate migrate` takes on a large store of format 2."""

import asyncio
import tempfile
import time

from sluicegate.store import create_store
from tests.support.releases import FORMAT_2_COMMIT, TODAY, Release

from ..checks import check
from ..results import Measure, Target
from ..stores import POSTGRES, SQLITE

SECONDS = Measure("Upgrade from format 2", "s", charted=False)
GROWTH = Measure("Size of the store after the upgrade, over before", "times", charted=False)
PATIENCE = 600


def targets(size):
    for engine in (SQLITE, POSTGRES):
        title = f"Upgrade of {10 * size.stored:,} tasks, {engine}"
        yield Target(title, (SECONDS, engine), at_most=60)


def run(bench):
    count = 10 * bench.size.stored
    with tempfile.TemporaryDirectory(prefix="sluicegate-released-") as folder:
        released = Release.from_commit(FORMAT_2_COMMIT, folder)
        for engine in bench.turns(bench.engines, rounds=1):  # Seeding is slow.
            with bench.store(engine) as store:
                _migrate(released, store)
                _seed(store, count)
                size, began = _bytes(store), time.monotonic()
                _migrate(TODAY, store)
                bench.results.add(SECONDS, engine, time.monotonic() - began)
                bench.results.add(GROWTH, engine, _bytes(store) / size)
                check(asyncio.run(_count(store.address)) == count, "the counts have changed")
                rows = "SELECT (SELECT count(*) FROM live) + (SELECT count(*) FROM endings)"
                check(store.value(rows) == count, "tasks were lost")


def _migrate(release, store):
    with release.python("-m", "sluicegate", "migrate", "--store", store.address) as process:
        check(process.wait(PATIENCE) == 0, process.output)


def _seed(store, count):
    """Half have succeeded and half are Queued, in ten kinds. One in a hundred has a key."""
    now, half = time.time_ns() // 1000, count // 2
    scattered = "(100000000 + n * 2654435761 % 899999999) || '-0000-0000-0000-' || n"
    task = {"seq": "n", "kind": "'kind-' || n % 10"}
    key = {"key": "CASE WHEN n % 100 = 0 THEN 'key-' || n END"}
    stored = task | key | {"id": scattered, "priority": 0, "accepted_at": now}
    stored["input"] = f"""'{{"order":' || n || ',"text":"{"x" * 80}"}}'"""
    timed = task | {"size": 110, "run_at": now}
    ended = timed | {"state": "'Succeeded'", "cleanup": "'finished'", "result": """'"done"'"""}
    ended |= {"claim": 1, "attempt": 1, "started_at": now, "ended_at": f"{now} + n"}
    overriding = "OVERRIDING SYSTEM VALUE" if store.engine == POSTGRES else ""
    for table, first, last, columns in [
        ("tasks", 1, count, stored),
        ("endings", 1, half, ended),
        ("live", half + 1, count, timed | key | {"blockers": 0, "rank": 0}),
    ]:
        store.execute(
            f"""WITH RECURSIVE numbers (n) AS (
                SELECT CAST({first} AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < {last}
            )
            INSERT INTO {table} ({", ".join(columns)}) {overriding}
            SELECT {", ".join(map(str, columns.values()))} FROM numbers"""
        )
    store.execute(
        """INSERT INTO lanes (kind, head_rank, head_seq, queued, succeeded)
        SELECT kind, 0, min(seq), count(*), count(*) FROM live GROUP BY kind"""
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
