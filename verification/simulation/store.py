"""The real SQLite driver and rules, on one database in memory, with the world for threads and disk.

Installing the rules costs as much as several crashes do. So all worlds share one connection, and
each is a transaction that is rolled back.
"""

import asyncio
import sqlite3
from collections import deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from msgspec.structs import replace

from sluicegate.errors import Unavailable
from sluicegate.store.commands import Advance, Renew
from sluicegate.store.interface import Receipt
from sluicegate.store.sqlite import driver
from sluicegate.store.sqlite.file import MEMORY, SqliteFile


class Database:
    def __init__(self):
        self._world = None
        self.connection = connection = SqliteFile(MEMORY, "").open()
        connection.create_function("randomblob", 1, lambda size: self._world.random.randbytes(size))
        connection.executescript("".join(driver._RULES.values()))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.connection.close()

    @contextmanager
    def lent_to(self, world):
        self._world = world
        self.connection.execute("BEGIN")
        try:
            yield
        finally:
            self.connection.rollback()
            self._world = None


class InjectedError(sqlite3.OperationalError):
    def __init__(self, name):
        super().__init__(name)
        self.sqlite_errorname = name


class Thread:
    """Does its jobs in order. Each takes some time to begin, and some more to be answered."""

    def __init__(self, process, longest, before_job=lambda: None):
        self.stalled_until = 0
        self._loop, self._world = process.loop, process.world
        self._longest, self._before_job = longest, before_job
        self._jobs = deque()

    def run(self, work):
        future = self._loop.create_future()
        self._jobs.append((work, future))
        if len(self._jobs) == 1:
            self._later(self._perform)
        return future

    def _later(self, *step):
        self._world.timeline.after(0, self._longest, self._when_free, *step)

    def _when_free(self, step, *arguments):
        free_at = max(self.stalled_until, self._loop.frozen_until)
        if free_at > self._world.timeline.now:
            self._world.timeline.at(free_at, self._when_free, step, *arguments)
        elif not self._loop.is_dead:
            step(*arguments)

    def _perform(self):
        work, future = self._jobs[0]
        try:
            self._before_job()
            outcome = future.set_result, work()
        except (InjectedError, Unavailable) as error:
            outcome = future.set_exception, error
        self._later(self._answer, future, *outcome)

    def _answer(self, *answer):
        self._loop.call_soon(_resolve, *answer)
        self._jobs.popleft()
        if self._jobs:
            self._later(self._perform)


def _resolve(future, set_outcome, value):
    if not future.cancelled():
        set_outcome(value)


class SimulatedStore(driver.SqliteStore):
    def __init__(self, process, on_change):
        world = process.world
        super().__init__(MEMORY, process.name, on_change, world.wall_clock)
        self.description = "simulated"
        self.process = process
        self._file = SimpleNamespace(
            writing=self._surround_commit,
            is_alive=world.seems_alive,
            lost_because=None,
            is_shared=False,
            name=MEMORY,
        )
        self._writing = self._reading = world.database.connection
        self._writer = process.writer = Thread(process, world.setup.commit_time)
        self._reader = Thread(process, world.setup.read_time, world.faults.before_read)
        self._unsent = deque()
        process.on_hint = on_change

    async def _open(self):
        self._is_open = True

    async def close(self, **_):
        self._is_open = False
        await self._writer.run(nullcontext)

    def vouched_at(self):
        return self.process.loop.time()

    async def commit(self, commands):
        limit = self.process.world.setup.unwound_at_once
        commands = [
            replace(each, limit=limit) if isinstance(each, Advance | Renew) else each
            for each in commands
        ]
        self._unsent.append(commands)
        return await super().commit(commands)

    @contextmanager
    def _surround_commit(self, *, adds_tasks):
        process, commands = self.process, self._unsent.popleft()
        world = process.world
        world.faults.before_commit(process, commands, adds_tasks)
        try:
            yield
        except sqlite3.Error as error:  # The driver would take it for an outage.
            raise AssertionError(f"a rule failed on {commands}") from error
        [(results,)] = self._writing.execute("SELECT group_concat(result) FROM results")
        receipt = Receipt.read(self._clock(), commands, f"[{results or ''}]")
        world.committed(process, commands, receipt)
        world.faults.after_commit(process)


class Inspector(driver.SqliteStore):
    """Reads for the checker, at once and with no faults."""

    def __init__(self, world):
        self._node, self._clock, self._is_open = "", world.wall_clock, True
        self._file = SimpleNamespace(lost_because=None)
        self._reading = world.database.connection
        self._reader = SimpleNamespace(run=_at_once)

    def read_now(self, read):
        try:
            read.send(None)
        except StopIteration as stop:
            return stop.value
        raise asyncio.InvalidStateError("the read had to wait")


async def _at_once(work):
    return work()
