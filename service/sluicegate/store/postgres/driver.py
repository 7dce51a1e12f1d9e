"""Calls the rules and queries, which are installed in PostgreSQL as functions."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, NoReturn

import msgspec
import psycopg

from sluicegate.errors import InvalidRequest, OutcomeUnknown, StoreError, Unavailable
from sluicegate.store.commands import Command, NewRecord
from sluicegate.store.interface import CommitRejected, DiskFull, Receipt, Store
from sluicegate.store.postgres.address import PostgresAddress
from sluicegate.store.postgres.connection import (
    FAULTS,
    TIMEOUT,
    Connection,
    NotReplicated,
    Pool,
    SilenceLimit,
    why,
)
from sluicegate.store.postgres.fence import PostgresFence
from sluicegate.store.postgres.keeper import Keeper
from sluicegate.store.postgres.routines import VERSION, versioned
from sluicegate.store.postgres.upgrade import upgrade
from sluicegate.store.rows import Row

POLL_INTERVAL = 0.1
READERS = 4

# Classes of SQLSTATE: what a value, a constraint or a trigger can cause, and what the
# server can find wrong with a call before it begins.
_CAUSED_BY_DATA = ("20", "21", "22", "23", "27", "2F", "38", "39", "44", "54", "P0")
_BAD_CALL = ("22", "3F", "42", "54")


class PostgresStore(Store):
    def __init__(
        self, address: str, node: str, on_change: Callable[[], None] | None, schema: str
    ) -> None:
        parsed = PostgresAddress(address)
        self.description = parsed.description
        self.conninfo = parsed.conninfo  # May hold the password.
        self._schema = schema
        self._node = node
        self._on_change = on_change
        # Reads have a pool of their own, so that they never delay a commit.
        self._writer = Pool(1, self.conninfo)
        self._readers = Pool(READERS if on_change else 1, self.conninfo)
        self._commit = self.sql("CALL rules.commit($1, $2, NULL, NULL, NULL)")
        self._peek = self.sql("SELECT * FROM rules.peek($1, $2, $3)")
        self._keeper = Keeper(self.conninfo, self.sql("SELECT rules.vouch_for(%s)"), node)
        self._durable_commits = 0
        self._hints: asyncio.Task[None] | None = None

    def sql(self, text: str) -> str:
        """Gives each `rules.NAME` and `sluicegate.NAME` the name that it has in this store."""
        return versioned(text, self._schema)

    async def _open(self) -> None:
        try:
            with closing(await Connection.open(self.conninfo, TIMEOUT)) as connection:
                await upgrade(connection, self._schema, self.description)
        except (*FAULTS, UnicodeError) as error:  # A host's name may have no IDNA form.
            raise StoreError(f"cannot open the store {self.description}: {why(error)}") from None
        if self._on_change:
            watching = self._watch_for_changes(self._on_change)
            self._hints = asyncio.create_task(watching, name="sluicegate-hints")

    async def close(self, *, handlers_remain: bool = False) -> None:
        self._keeper.leave_running() if handlers_remain else self._keeper.stop()
        if self._hints:
            self._hints.cancel()
        await asyncio.gather(self._writer.close(), self._readers.close())
        if self._hints:
            await asyncio.wait([self._hints])

    def vouch_for_node(self, timeout: float) -> None:
        self._keeper.note_heartbeat(timeout)

    def vouched_at(self) -> float:
        return self._keeper.vouched_at()

    def fence(self, record: NewRecord) -> PostgresFence:
        begin, end = self.sql("rules.begin_step rules.end_step").split()
        return PostgresFence(begin, end, self._node, record)

    async def commit(self, commands: Sequence[Command[Any]]) -> Receipt:
        try:
            encoded = msgspec.json.encode(commands).decode()
        except UnicodeError as error:
            raise CommitRejected(f"the store rejected a commit: {error}") from None
        try:
            [(now, commits, results)] = await self._writer.fetch(self._commit, self._node, encoded)
        except FAULTS as error:
            raise _failed_commit(error) from None
        self._durable_commits = commits or self._durable_commits  # None if it took no lock.
        return Receipt.read(now, commands, results)

    async def _query(self, name: str, **arguments: Any) -> Sequence[Row]:
        if "ids" in arguments:  # psycopg would send a tuple as a record.
            arguments["ids"] = list(arguments["ids"])
        try:
            if name == "peek":  # A peek is only a hint, so it need not wait for a sync.
                return await self._readers.fetch(self._peek, self._node, *arguments.values())
            sql = _statement(self._schema, name, *arguments)
            found = await self._readers.fetch(sql, self._durable_commits, *arguments.values())
        except FAULTS as error:
            raise _failed_read(error) from None
        self._durable_commits = max(self._durable_commits, found[0][0])
        return [row[1:-1] for row in found if row[-1] is not None]

    async def _watch_for_changes(self, on_change: Callable[[], None]) -> None:
        """Listens where it can, and polls where it cannot. Heartbeats poll behind both."""
        while True:
            with suppress(*FAULTS):
                with closing(await Connection.open(self.conninfo, TIMEOUT)) as connection:
                    # Through a pooler, LISTEN would stay on a session that other clients get next.
                    if not connection.is_pooled:
                        await self._listen(connection, on_change)
                break
            await asyncio.sleep(0.5)
            on_change()
        while True:
            on_change()
            await asyncio.sleep(POLL_INTERVAL)

    async def _listen(self, connection: Connection, on_change: Callable[[], None]) -> NoReturn:
        connection.on_notification = lambda sender: None if sender == self._node else on_change()
        async with SilenceLimit(TIMEOUT):
            await connection.fetch(f'LISTEN "{self._schema}"')
        on_change()  # Something may have been written while nobody listened.
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(30):
                    await connection.closed.wait()
            async with SilenceLimit(TIMEOUT):
                await connection.fetch("SELECT")  # Finds a connection that was cut silently.


def _failed_commit(error: Exception) -> Unavailable:
    """`rules.commit` goes on after its writes are committed, so what counts is where it failed."""
    if isinstance(error, psycopg.Error) and (code := error.sqlstate):
        stack = error.diag.context or ""
        had_begun = f"commit_{VERSION}" in stack
        if f"apply_{VERSION}" in stack or (code.startswith(_BAD_CALL) and not had_begun):
            if code.startswith(_CAUSED_BY_DATA):
                return CommitRejected(f"the store rejected a commit: {why(error)}")
            failure = DiskFull if isinstance(error, psycopg.errors.DiskFull) else Unavailable
            return failure(f"the store could not commit: {why(error)}")
    return OutcomeUnknown(f"the store did not confirm a commit: {why(error)}")


def _failed_read(error: Exception) -> Exception:
    if isinstance(error, NotReplicated):
        return OutcomeUnknown(f"the store did not confirm what it read: {why(error)}")
    # A failure inside the query is not the caller's doing.
    if isinstance(error, psycopg.DataError) and VERSION not in (error.diag.context or ""):
        return InvalidRequest(f"the store cannot look for such a value: {why(error)}")
    return Unavailable(f"the store did not answer: {why(error)}")


@functools.cache
def _statement(schema: str, query: str, *parameters: str) -> str:
    """The read and its sync are one transaction, so the answer cannot outlive a crash between them.

    Each row is the number of commits seen, the query's columns, and its place, if it has any.
    """
    arguments = ", ".join(f"{name} => ${number}" for number, name in enumerate(parameters, start=2))
    return versioned(
        f"""SELECT * FROM rules.sync_after($1)
        LEFT JOIN rules.{query}({arguments}) WITH ORDINALITY ON true""",
        schema,
    )
