"""The store for several machines. The work of a batch is in its migrations, as SQL functions."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import asyncpg
import msgspec

from sluicegate.errors import OutcomeUnknown, StoreError, Unavailable
from sluicegate.store import migrations, rows
from sluicegate.store.interface import Batch, Census, Receipt
from sluicegate.store.postgres_address import PostgresAddress
from sluicegate.tasks import Attempt, Task, TaskId, TaskPage, TaskState

TIMEOUT = 4.0  # short enough for a second try before a node gives up its tasks
POLL_INTERVAL = 0.1
READERS = 4

_FAULTS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_MIGRATION_LOCK = int.from_bytes(b"sluicega")
_decode_receipt = msgspec.json.Decoder(Receipt).decode

_CENSUS = """
    SELECT json_build_object(
        'now', sluicegate.clock(),
        'counts', array(
            SELECT json_build_array(kind, state, tasks) FROM sluicegate.counts WHERE tasks > 0
        ),
        'oldest_ready', (
            SELECT coalesce(json_object_agg(kind, run_at), '{}') FROM sluicegate.counts, LATERAL (
                SELECT run_at FROM sluicegate.tasks
                WHERE state = counts.state AND kind = counts.kind AND hold = 0
                ORDER BY -seq DESC LIMIT 1
            ) oldest
            WHERE state = 'Queued' AND tasks > 0
        ),
        'nodes', array(
            SELECT json_build_object(
                'id', id, 'name', name, 'concurrency', concurrency,
                'started_at', started_at, 'seen_at', seen_at,
                'kinds', array(SELECT kind FROM sluicegate.offers WHERE node = nodes.id ORDER BY 1),
                'running', (SELECT count(*) FROM sluicegate.tasks
                    WHERE state IN ('Running', 'Cancelling') AND node = nodes.id)
            ) FROM sluicegate.nodes ORDER BY id
        )
    )
"""


class PostgresStore:
    presence: Path | None = None

    def __init__(self, address: str, node: str, on_change: Callable[[], None]) -> None:
        self._address = PostgresAddress(address)
        self.description = self._address.description
        self._node = node
        self._on_change = on_change
        self._options: dict[str, Any] = {
            "dsn": self._address.dsn,
            "timeout": TIMEOUT,
            "server_settings": {"application_name": "sluicegate"},
            "statement_cache_size": 0 if self._address.behind_pooler else 100,
        }

    async def open(self) -> None:
        try:
            connection = await asyncpg.connect(**self._options)
            try:
                await self._migrate(connection)
            finally:
                await connection.close(timeout=TIMEOUT)
        except (*_FAULTS, ValueError) as error:
            raise StoreError(f"cannot open the store {self.description}: {_why(error)}") from None
        # Apart, so that no number of reads delays a commit.
        self._writer = await self._pool(1)
        self._readers = await self._pool(READERS)
        self._hints = asyncio.create_task(self._watch_for_changes(), name="sluicegate-hints")

    async def close(self) -> None:
        self._hints.cancel()
        await asyncio.wait([self._hints])
        for pool in (self._writer, self._readers):
            with suppress(*_FAULTS):  # on a timeout, the pool drops its connections
                await asyncio.wait_for(pool.close(), 1)

    async def commit(self, batch: Batch) -> Receipt:
        encoded = msgspec.json.encode(batch).decode()
        async with self._connection(self._writer, OutcomeUnknown) as connection:
            sql = "CALL sluicegate.commit_batch($1, $2, NULL)"
            return _decode_receipt(await connection.fetchval(sql, self._node, encoded))

    async def get(self, ids: Sequence[TaskId], *, payloads: bool = True) -> dict[TaskId, Task]:
        found = await self._query(
            f"SELECT {rows.task_columns(payloads)} FROM sluicegate.snapshots WHERE id = ANY ($1)",
            ids,
        )
        return {task.id: task for task in map(rows.read_task, found)}

    async def page(
        self, state: TaskState | None, kind: str | None, before: int, limit: int, *, payloads: bool
    ) -> TaskPage:
        # The newest few of each state and kind, merged: no filter scans the table.
        found = await self._query(
            f"""SELECT {rows.task_columns(payloads)} FROM sluicegate.snapshots
            WHERE seq = ANY (array(
                SELECT seq FROM sluicegate.counts, LATERAL (
                    SELECT seq FROM sluicegate.tasks
                    WHERE (state, kind) = (counts.state, counts.kind) AND -seq > -$3::bigint
                    ORDER BY -seq LIMIT $4
                ) newest
                WHERE state = coalesce($1, state) AND kind = coalesce($2, kind) AND tasks > 0
                ORDER BY seq DESC LIMIT $4
            )) ORDER BY seq DESC""",
            state,
            kind,
            before,
            limit + 1,
        )
        return rows.read_page(found, limit)

    async def attempts(self, task_id: TaskId) -> list[Attempt] | None:
        sql = f"""SELECT {rows.ATTEMPT_COLUMNS} FROM sluicegate.attempt_history
            WHERE id = $1 ORDER BY number"""
        return rows.read_attempts(await self._query(sql, task_id))

    async def key_is_held(self, key: str) -> bool:
        sql = "SELECT 1 FROM sluicegate.tasks WHERE key = $1 AND ended_at IS NULL LIMIT 1"
        return bool(await self._query(sql, key))

    async def census(self) -> Census:
        [(census,)] = await self._query(_CENSUS)
        return msgspec.json.decode(census, type=Census)

    async def _query(self, sql: str, *arguments: object) -> list[rows.Row]:
        async with self._connection(self._readers, Unavailable) as connection:
            found: list[rows.Row] = await connection.fetch(sql, *arguments)
            return found

    @asynccontextmanager
    async def _connection(self, pool: Any, failure: type[Unavailable]) -> AsyncIterator[Any]:
        """Raises `failure` for a fault after the statement may have been sent."""
        connection = None
        try:
            async with asyncio.timeout(TIMEOUT):
                connection = await pool.acquire()
                yield connection
        except _FAULTS as error:
            if connection is None:
                raise Unavailable(f"the store cannot be reached: {_why(error)}") from None
            with suppress(asyncpg.InterfaceError):  # it was closed already
                connection.terminate()
            raise failure(f"the store did not answer: {_why(error)}") from None
        finally:
            if connection is not None:
                with suppress(*_FAULTS):
                    await pool.release(connection, timeout=1)

    async def _pool(self, size: int) -> Any:
        async def prefer_indexes(connection: Any) -> None:
            if not self._address.behind_pooler:  # where no plan is kept, and sessions are shared
                await connection.execute("SET enable_seqscan = off; SET jit = off")

        async def keep_as_it_is(_: object) -> None:
            """In place of the pool's reset, which costs a round trip after every query."""

        return await asyncpg.create_pool(
            min_size=0, max_size=size, init=prefer_indexes, reset=keep_as_it_is, **self._options
        )

    async def _migrate(self, connection: Any) -> None:
        if connection.get_server_version().major < 14:
            raise StoreError(f"{self.description} is older than PostgreSQL 14")
        if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.description} cannot hold every id: its encoding must be UTF8")
        if not await self._pending_migrations(connection):
            return  # and so a role that may not create anything can still run the service
        async with connection.transaction(isolation="read_committed"):
            await connection.execute(
                "SET LOCAL idle_in_transaction_session_timeout = '10s';"
                f" SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            )
            for version, script in await self._pending_migrations(connection):
                if version == 1:
                    await self._create_schema(connection)
                await connection.execute(script)
                await connection.execute("INSERT INTO sluicegate.migrations VALUES ($1)", version)

    async def _create_schema(self, connection: Any) -> None:
        # IF NOT EXISTS would need the right to create schemas even where one was made for us.
        if not await connection.fetch("SELECT FROM pg_namespace WHERE nspname = 'sluicegate'"):
            await connection.execute("CREATE SCHEMA sluicegate")
        await connection.execute("CREATE TABLE sluicegate.migrations (version integer PRIMARY KEY)")

    async def _pending_migrations(self, connection: Any) -> list[tuple[int, str]]:
        tables = await connection.fetchval(
            "SELECT array(SELECT tablename::text FROM pg_tables WHERE schemaname = 'sluicegate')"
        )
        version = 0
        if "migrations" in tables:
            version = await connection.fetchval("SELECT max(version) FROM sluicegate.migrations")
        elif tables:
            raise StoreError(f"the schema sluicegate in {self.description} is another program's")
        return migrations.pending("postgres", version, self.description)

    async def _watch_for_changes(self) -> None:
        """Listens where it can, and polls where it cannot. Heartbeats poll behind both."""
        while True:
            if not self._address.behind_pooler:
                with suppress(*_FAULTS):
                    await self._listen()
            await asyncio.sleep(POLL_INTERVAL if self._address.behind_pooler else 0.5)
            self._on_change()

    async def _listen(self) -> None:
        def on_notification(_connection: object, _pid: int, _channel: str, sender: object) -> None:
            if sender != self._node:
                self._on_change()

        connection = await asyncpg.connect(**self._options)
        try:
            closed = asyncio.Event()
            connection.add_termination_listener(lambda _: closed.set())
            async with asyncio.timeout(TIMEOUT):
                await connection.add_listener("sluicegate", on_notification)
            self._on_change()  # for whatever was written while nobody listened
            while not closed.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(30):
                        await closed.wait()
                async with asyncio.timeout(TIMEOUT):
                    await connection.execute("SELECT")  # finds a silent cut
        finally:
            connection.terminate()


def _why(error: BaseException) -> str:
    return "timed out" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]
