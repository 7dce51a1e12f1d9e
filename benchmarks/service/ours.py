"""Sluicegate as a contender: its real commands, and its tables filled in bulk."""

import asyncio
import signal
import time
from contextlib import closing, contextmanager

from sluicegate.store import create_store
from sluicegate.store.commands import Hold
from sluicegate.store.sqlite.file import SqliteFile
from tests.support.servers import ROOT, Process, serve

from . import handlers
from .checks import check, check_synchronous_is_full
from .stores import SQLITE
from .tally import SLOTS, VARIABLE

DAY = 86_400_000_000


class Ours:
    backlog_per_second = 10_000

    def __init__(self, engine, concurrency=None):
        self.engine = engine
        self.name = f"Sluicegate, {engine}"
        self._flags = []
        if concurrency:
            self.name += f", concurrency {concurrency:,}"
            self._flags = ["--concurrency", concurrency]

    @contextmanager
    def serving(self, store, tally, *, runs, pause=0):
        """Gives the URL, and the processes that take part."""
        flags = self._flags if runs else ["--concurrency", 0, "--capacity", SLOTS]
        variables = {VARIABLE: tally.path, handlers.PAUSE_VARIABLE: str(pause)}
        arguments = [handlers.__name__, "--store", store.address, *flags]
        with serve(*arguments, cwd=ROOT, **variables) as server:
            yield server.url, [server]
            _stop(server)

    @contextmanager
    def draining(self, store, tally, count=0):
        """Queues `count` more tasks, then runs all that are queued."""
        if count:
            seed(store, count)
        command = ["-m", "sluicegate", "work", handlers.__name__, "--store", store.address]
        with Process(*command, *self._flags, cwd=ROOT, **{VARIABLE: tally.path}) as worker:
            worker.expect("is running")
            yield
            _stop(worker)

    def queued(self, store):
        inputs = store.column("SELECT input FROM tasks WHERE state = 'Queued' AND kind = 'noop'")
        return {int(each.strip('"')) for each in inputs}

    def has_finished(self, store, count):
        tasks = "SELECT count(*) FROM tasks WHERE kind = 'noop' AND state"
        return (
            store.value(f"{tasks} IN ('Queued', 'Running')") == 0
            and store.value(f"{tasks} = 'Succeeded'") >= count
        )


def seed(store, count, *, kind="noop", ended=False, delayed=False, key=None):
    """Writes tasks numbered from 0 in one statement, through the store's own triggers."""
    asyncio.run(_migrate(store.address))
    now = time.time_ns() // 1000
    columns = {
        # Scattered over the index, as UUIDs are.
        "id": f"(100000000 + n * 2654435761 % 899999999) || '-{kind}-{count}-' || n",
        "kind": f"'{kind}'",
        "input": """'"' || n || '"'""",
        "priority": 0,
        "hold": int(Hold.KEY if key else Hold.TIME if delayed else Hold.NONE),
        "key": f"'{key}'" if key else "NULL",
        "accepted_at": now,
        "run_at": now + DAY if delayed else now,
    }
    if ended:
        columns |= {"state": "'Succeeded'", "cleanup": "'finished'", "result": "'null'"}
        columns |= {"token": 1, "attempt": 1, "started_at": now, "ended_at": f"{now - count} + n"}
    store.execute(
        f"""WITH RECURSIVE numbers (n) AS (
            SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count}
        )
        INSERT INTO tasks ({", ".join(columns)})
        SELECT {", ".join(map(str, columns.values()))} FROM numbers"""
    )
    store.settle()


def check_durability(store):
    """On PostgreSQL the settings are the server's, which every store checks."""
    if store.engine == SQLITE:
        file = SqliteFile(store.address, "check")
        with closing(file.open()) as writer:
            check_synchronous_is_full(writer)
        file.close()


async def open_store(address):
    store = create_store(address, "benchmark", lambda: None)
    await store.open()
    return store


async def _migrate(address):
    store = await open_store(address)
    await store.close()


def _stop(process):
    process.signal(signal.SIGTERM)
    check(process.wait() == 0, f"Sluicegate did not stop cleanly:\n{process.output}")
