"""Tasks that are committed with the project's own rows, and then moved to the store.

A transaction cannot span two databases. So an enqueue writes a row here, and the process that
committed it moves it. Each worker also sweeps the table, for the rows that a crash, a failed
`on_commit` callback, an outage or a full queue has left.

A row is deleted only after its tasks are stored, and each task has its id from the start. So two
movers need no lock, and a crash between the two commits stores nothing twice. The SQL is written
out because the ORM would send signals, whose receivers may enqueue.
"""

import asyncio
import logging
import re
import threading
import time
import zlib
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from django.core.exceptions import ImproperlyConfigured, SynchronousOnlyOperation
from django.db import Error, connections, transaction
from django.tasks.backends.base import BaseTaskBackend

import sluicegate
from sluicegate import QueueFull, StoreError, Submission, TooLarge, prepared
from sluicegate.django import options, sites
from sluicegate.django.transactions import is_in_transaction
from sluicegate.models.submits import NewTask

log = logging.getLogger("sluicegate")

TABLE = "sluicegate_outbox"
SWEEP_EVERY = 1.0
STOPPING_PATIENCE = 5.0
BYTES_PER_MOVE = 150_000  # About a thousand of the smallest tasks.
VALUES_PER_QUERY = 500
NOT_MIGRATED = "the database is not ready for tasks: run `manage.py migrate`"

_ROW = "id, LENGTH(tasks)"
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[NewTask]).decode


class Row(NamedTuple):
    id: int
    size: int


class Outbox:
    """The rows of one backend."""

    def __init__(self, backend: BaseTaskBackend, service: "sluicegate.Service") -> None:
        self._service = service
        self._database = options.database(backend)
        self._alias, self._usual_store = backend.alias, service.settings.store

    @property
    def _backend(self) -> int:
        """The `backend` column: a hash of the alias, as a store's address may differ by machine."""
        settings = self._service.settings
        elsewhere = "" if settings.store == self._usual_store else settings.store  # `--store`
        return _hash(f"{self._alias} {settings.schema} {elsewhere}")

    def write(
        self, tasks: list[NewTask], *, ids_may_repeat: bool
    ) -> tuple[list[Row], list[prepared.Answer | None]]:
        """Returns the new rows, and an answer for each task whose id is taken. Raises `QueueFull`.

        It writes before it reads, because SQLite does not wait for its lock after a read.
        """
        runs = [[new] for new in tasks] if ids_may_repeat else _runs_of_one_key(tasks)
        with self._cursor() as cursor:
            rows = [self._insert(cursor, run) for run in runs]
        if self._has_more_rows_than(capacity := self._service.settings.capacity, rows[-1].id):
            self._delete([row.id for row in rows])
            raise QueueFull(f"the outbox is at its capacity of {capacity:,}")
        if not ids_may_repeat:
            return rows, [None] * len(tasks)
        first = self._first_with_each_id(new.id for new in tasks)
        earlier = [
            None if first[new.id][0] == row.id else first[new.id][1]
            for new, row in zip(tasks, rows, strict=True)
        ]
        answers = prepared.repeats(self._service, [*zip(tasks, earlier, strict=True)])
        self._delete([row.id for row, answer in zip(rows, answers, strict=True) if answer])
        return [row for row, answer in zip(rows, answers, strict=True) if not answer], answers

    def find(self, task_id: str) -> NewTask | None:
        with self._unless_unreadable():
            if found := self._first_with_each_id([task_id]).get(task_id):
                return found[1]
        return None

    def with_keys(self, keys: Iterable[str]) -> list[Row]:
        """The rows that a later task with one of these keys must not pass."""
        with self._unless_unreadable():
            return [*map(Row._make, self._select(_ROW, "key_hash", map(_hash, keys)))]
        return []

    def move(self, rows: Iterable[Row]) -> Iterator[tuple[NewTask, Submission]]:
        """Moves as much as the store has room for, and yields each task that it stores.

        Raises `Unavailable`, `StoreError` or an error of the database.
        """
        behind: dict[str, prepared.Answer] = {}
        for ids in _pages(rows):
            found = {row: _decode(data) for row, data in self._select("id, tasks", "id", ids)}
            tasks = [new for row in sorted(found) for new in found[row]]
            answers = prepared.store(self._service, tasks, behind)
            left: dict[int, prepared.Answer] = {}
            for new, answer in zip(tasks, answers, strict=True):
                if isinstance(answer, Submission):
                    yield new, answer
                elif prepared.is_temporary(answer):
                    left[id(new)] = answer
                elif not isinstance(answer, TooLarge):  # `TooLarge` answers a large duplicate.
                    log.error(
                        "dropped an enqueue of %s from the outbox: %s", new.draft.kind, answer
                    )
            self._keep_only(found, left)
            if any(isinstance(each, QueueFull) and not each.group for each in left.values()):
                return

    def sweep(self) -> None:
        """Moves every row that this thread's connection sees. Raises what `move` does."""
        for _ in self.move(self._every_row()):
            pass

    def empty_of_keys(self) -> None:
        """Returns once the rows that have a key are moved, and waits for room if it must."""
        with self._unless_unreadable():
            [(last,)] = self._fetch("MAX(id)", "key_hash IS NOT NULL")
            keyed = f"key_hash IS NOT NULL AND id <= {last} ORDER BY id"
            while rows := last and self._fetch(_ROW, keyed):
                if not [*self.move(map(Row._make, rows))]:
                    time.sleep(SWEEP_EVERY)

    @asynccontextmanager
    async def sweeping(self) -> AsyncIterator[None]:
        """Sweeps for as long as a worker runs. A test's worker sweeps once, before any task."""
        if options.is_testing():
            await asyncio.to_thread(self._sweep_for_a_test)
            yield
            return
        stopping = threading.Event()
        thread = threading.Thread(
            target=self._sweep_until, args=[stopping], name="sluicegate-outbox", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            await asyncio.to_thread(thread.join, STOPPING_PATIENCE)

    def _sweep_for_a_test(self) -> None:
        with self._unless_unreadable(), closing(connections[self._database]):
            self.sweep()

    def _sweep_until(self, stopping: threading.Event) -> None:
        if connections[self._database].vendor == "unknown":  # The project has no database.
            return
        said = None
        with sites.own_connection(self._database) as connection:
            pause = 0.0
            while not stopping.wait(pause):
                started = time.monotonic()
                try:
                    self.sweep()
                    said = None
                except Exception as error:
                    if str(error) != said and not stopping.is_set():
                        log.warning("cannot move tasks from the outbox: %s", said := str(error))
                    with suppress(Error):
                        connection.close()
                pause = max(SWEEP_EVERY, time.monotonic() - started)

    def _every_row(self) -> Iterator[Row]:
        page = connections[self._database].ops.limit_offset_sql(0, VALUES_PER_QUERY)
        after = 0
        while rows := self._fetch(_ROW, f"id > {after} ORDER BY id {page}"):
            yield from map(Row._make, rows)
            after = rows[-1][0]

    def _first_with_each_id(self, ids: Iterable[str]) -> dict[str, tuple[int, NewTask]]:
        found = dict(self._select("id, tasks", "id_hash", map(_hash, ids)))
        newest_first = sorted(found, reverse=True)
        return {new.id: (row, new) for row in newest_first for new in _decode(found[row])}

    def _has_more_rows_than(self, most: int, newest: int) -> bool:
        """Counting is slow, so it is skipped unless the rows' ids span more than `most`."""
        if newest <= most or not self._fetch("MIN(id)", f"id <= {newest - most}")[0][0]:
            return False
        return bool(self._fetch("COUNT(*)", "id > 0")[0][0] > most)

    def _insert(self, cursor: Any, tasks: list[NewTask]) -> Row:
        first, data = tasks[0], _encode(tasks)
        id_hash = _hash(first.id) if len(tasks) == 1 else None  # No caller knows a run's ids.
        values = [self._backend, id_hash, first.key and _hash(first.key), data]
        sql = f"INSERT INTO {TABLE} (backend, id_hash, key_hash, tasks) VALUES (%s, %s, %s, %s)"
        if cursor.db.vendor == "postgresql":
            cursor.execute(f"{sql} RETURNING id", values)
            return Row(cursor.fetchone()[0], len(data))
        cursor.execute(sql, values)
        return Row(cursor.db.ops.last_insert_id(cursor, TABLE, "id"), len(data))

    def _keep_only(self, rows: dict[int, list[NewTask]], left: Collection[int]) -> None:
        """Removes the moved tasks from their rows. `left` has the `id()` of each that stays."""
        done = []
        for row, tasks in rows.items():
            if not (rest := [new for new in tasks if id(new) in left] if left else []):
                done.append(row)
            elif len(rest) < len(tasks):
                with self._cursor() as cursor:
                    sql = f"UPDATE {TABLE} SET tasks = %s WHERE id = %s"
                    cursor.execute(sql, [_encode(rest), row])
        self._delete(done)

    def _delete(self, ids: list[int]) -> None:
        # For a list of ids, InnoDB may scan the table, and wait for others' uncommitted rows.
        if ids:
            with transaction.atomic(self._database, savepoint=False), self._cursor() as cursor:
                cursor.executemany(f"DELETE FROM {TABLE} WHERE id = %s", [[each] for each in ids])

    def _select(self, columns: str, column: str, values: Iterable[int]) -> Iterator[Any]:
        wanted = [*map(str, set(values))]
        for start in range(0, len(wanted), VALUES_PER_QUERY):
            listed = ", ".join(wanted[start : start + VALUES_PER_QUERY])
            yield from self._fetch(columns, f"{column} IN ({listed})")

    def _fetch(self, columns: str, condition: str) -> Sequence[Any]:
        with self._cursor() as cursor:
            cursor.execute(
                f"SELECT {columns} FROM {TABLE} WHERE backend = {self._backend} AND {condition}"
            )
            rows: Sequence[Any] = cursor.fetchall()
            return rows

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        try:
            with connections[self._database].cursor() as cursor:
                yield cursor
        except Error as error:
            if TABLE in str(error) and re.search("no such table|not exist|n't exist", str(error)):
                raise StoreError(NOT_MIGRATED) from error
            raise

    def _unless_unreadable(self) -> AbstractContextManager[None]:
        """Outside a transaction, an enqueue or a read works without the project's database."""
        if is_in_transaction(connections[self._database]):
            return nullcontext()
        if options.is_testing():  # Each test runner has its own error for a forbidden query.
            return suppress(Exception)
        return suppress(Error, ImproperlyConfigured, StoreError, SynchronousOnlyOperation)


def _runs_of_one_key(tasks: list[NewTask]) -> list[list[NewTask]]:
    return [[*run] for _, run in groupby(tasks, attrgetter("key"))]


def _pages(rows: Iterable[Row]) -> Iterator[list[int]]:
    page: list[int] = []
    size = 0
    for row in rows:
        if page and size + row.size > BYTES_PER_MOVE:
            yield page
            page, size = [], 0
        page.append(row.id)
        size += row.size
    if page:
        yield page


def _hash(text: str) -> int:
    """Ids and keys are indexed by hash, since a collation may ignore case or spaces in text.

    A collision only makes a query find an extra row.
    """
    return zlib.crc32(text.encode(errors="replace"))
