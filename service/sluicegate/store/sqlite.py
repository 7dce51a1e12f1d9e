"""The embedded store: one file, any number of processes on one machine."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from sluicegate._threads import tell
from sluicegate._time import system_clock
from sluicegate.errors import OutcomeUnknown, StoreError, Unavailable
from sluicegate.store import rows
from sluicegate.store.interface import Batch, Census, Receipt
from sluicegate.store.sqlite_batch import Transaction, as_json
from sluicegate.store.sqlite_file import SqliteFile
from sluicegate.store.sqlite_thread import SqliteThread
from sluicegate.tasks import Attempt, Task, TaskId, TaskPage, TaskState

POLL_INTERVAL = 0.04
POLL_INTERVAL_ALONE = 0.5

_CENSUS = """
    SELECT json_object(
        'now', :now,
        'counts', json((
            SELECT json_group_array(json_array(kind, state, tasks)) FROM counts WHERE tasks > 0
        )),
        'oldest_ready', json((
            SELECT json_group_object(kind, run_at) FROM tasks WHERE seq IN (
                SELECT (SELECT min(seq) FROM tasks INDEXED BY tasks_ready
                    WHERE state = 'Queued' AND hold = 0 AND kind = counts.kind)
                FROM counts WHERE state = 'Queued'
            )
        )),
        'nodes', json((
            SELECT json_group_array(json_object(
                'id', id, 'name', name, 'concurrency', concurrency,
                'started_at', started_at, 'seen_at', seen_at,
                'kinds', json((SELECT json_group_array(kind) FROM offers WHERE node = nodes.id)),
                'running', (SELECT count(*) FROM tasks
                    WHERE state IN ('Running', 'Cancelling') AND node = nodes.id)
            )) FROM nodes
        ))
    )
"""


class SqliteStore:
    _writing: sqlite3.Connection
    _reading: sqlite3.Connection

    def __init__(
        self,
        address: str,
        node: str,
        on_change: Callable[[], None],
        clock: Callable[[], int] = system_clock,
    ) -> None:
        self._file = SqliteFile(address, node)
        self.description = self._file.name
        self.presence = self._file.presence
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._on_change = on_change
        self._clock = clock
        self._is_open = False
        self._is_member = False
        self._data_version = 0
        self._last_news = time.monotonic()

    async def open(self) -> None:
        shared = self._file.is_shared
        self._writer = SqliteThread("sluicegate-writer", self._notice_others if shared else None)
        try:
            self._writing = self._reading = await self._writer.run(self._file.open)
        except BaseException as error:
            self._writer.run(self._file.close)
            self._writer.stop()
            if isinstance(error, sqlite3.Error | OSError):
                raise StoreError(f"cannot open the store {self.description}: {error}") from None
            raise
        self._reader = self._writer
        if shared:  # reads then never wait for a commit or a lock
            self._reader = SqliteThread("sluicegate-reader")
            self._reading = await self._reader.run(self._file.connect)
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        try:
            if self._reader is not self._writer:
                await self._reader.run(self._reading.close)
            await self._writer.run(self._close_file)
        finally:
            self._reader.stop()
            self._writer.stop()

    async def commit(self, batch: Batch) -> Receipt:
        return await self._writer.run(lambda: self._commit(batch))

    async def get(self, ids: Sequence[TaskId], *, payloads: bool = True) -> dict[TaskId, Task]:
        found = await self._query(
            f"""SELECT {rows.task_columns(payloads)} FROM snapshots
            WHERE id IN (SELECT value FROM json_each(:ids))""",
            ids=as_json(ids),
        )
        return {task.id: task for task in map(rows.read_task, found)}

    async def page(
        self, state: TaskState | None, kind: str | None, before: int, limit: int, *, payloads: bool
    ) -> TaskPage:
        # The newest few of each state and kind, merged: no filter scans the table.
        found = await self._query(
            f"""SELECT {rows.task_columns(payloads)} FROM snapshots WHERE seq IN (
                SELECT newest.seq FROM counts CROSS JOIN tasks AS newest
                WHERE counts.state = coalesce(:state, counts.state)
                    AND counts.kind = coalesce(:kind, counts.kind)
                    AND newest.seq IN (
                        SELECT seq FROM tasks
                        WHERE state = counts.state AND kind = counts.kind AND seq < :before
                        ORDER BY seq DESC LIMIT :limit
                    )
                ORDER BY newest.seq DESC LIMIT :limit
            ) ORDER BY seq DESC""",
            state=state,
            kind=kind,
            before=before,
            limit=limit + 1,
        )
        return rows.read_page(found, limit)

    async def attempts(self, task_id: TaskId) -> list[Attempt] | None:
        sql = f"SELECT {rows.ATTEMPT_COLUMNS} FROM attempt_history WHERE id = :id ORDER BY number"
        return rows.read_attempts(await self._query(sql, id=task_id))

    async def key_is_held(self, key: str) -> bool:
        sql = "SELECT 1 FROM tasks WHERE key = :key AND ended_at IS NULL LIMIT 1"
        return bool(await self._query(sql, key=key))

    async def census(self) -> Census:
        [(census,)] = await self._query(_CENSUS, now=self._clock())
        return msgspec.json.decode(census, type=Census)

    async def _query(self, sql: str, **parameters: object) -> list[rows.Row]:
        if not self._is_open:
            raise Unavailable("the service has stopped")
        try:
            return await self._reader.run(lambda: self._reading.execute(sql, parameters).fetchall())
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"the store cannot be read: {error}") from None

    def _commit(self, batch: Batch) -> Receipt:
        try:
            with self._file.turn():
                receipt = self._commit_in_turn(batch)
        except (sqlite3.DatabaseError, OSError) as error:
            failure = OutcomeUnknown if _may_have_committed(error) else Unavailable
            raise failure(f"the store cannot be written: {error}") from None
        self._is_member = (self._is_member or batch.heartbeat is not None) and not batch.leaving
        return receipt

    def _commit_in_turn(self, batch: Batch) -> Receipt:
        connection = self._writing
        connection.execute("BEGIN IMMEDIATE")
        try:
            with connection:
                transaction = Transaction(connection, self._node, self._clock())
                return transaction.apply(batch, self._file.is_alive)
        except sqlite3.OperationalError:
            # On a full disk, a log that has been folded in can be written over from its start.
            with suppress(sqlite3.Error):
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            raise

    def _notice_others(self) -> float:
        if self._is_open:
            with suppress(sqlite3.Error):  # only a hint: the next commit reports a real fault
                (version,) = self._writing.execute("PRAGMA data_version").fetchone()
                if version != self._data_version:  # this connection's own commits never change it
                    self._data_version, self._last_news = version, time.monotonic()
                    tell(self._loop, self._on_change)
        is_alone = time.monotonic() - self._last_news > 3  # another node would have sent heartbeats
        return POLL_INTERVAL_ALONE if is_alone else POLL_INTERVAL

    def _close_file(self) -> None:
        # Closing checkpoints only when no other connection is left, so it needs no turn.
        self._writing.close()
        self._file.close(handlers_remain=self._is_member)


def _may_have_committed(error: Exception) -> bool:
    """An I/O error after the last write leaves the commit in the log, for recovery to find."""
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith("SQLITE_IOERR") and name != "SQLITE_IOERR_WRITE"
