"""Runs the rules and queries on SQLite, in threads, so that the loop never waits for the disk."""

import asyncio
import functools
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sluicegate.errors import OutcomeUnknown, StoreError, Unavailable
from sluicegate.models.time import system_clock
from sluicegate.runtime.threads import call_on_loop
from sluicegate.store import formats
from sluicegate.store.commands import ORDER, Admit, Claim, Command, NewRecord, Record, Renew, Tick
from sluicegate.store.interface import CommitRejected, DiskFull, Receipt, Store
from sluicegate.store.rows import Row
from sluicegate.store.sqlite import inherited
from sluicegate.store.sqlite.disk import explain
from sluicegate.store.sqlite.file import SqliteFile
from sluicegate.store.sqlite.thread import SqliteThread

POLL_INTERVAL = 0.04
POLL_INTERVAL_ALONE = 0.5
LOSS_INTERVAL = 2.0
LONG_VALUE = 16_384
HEAD_START = 0.001  # The longest that the loop waits for the writer to reach its statement.

# Every commit pays for the size of each trigger on `command`, even one that does not fire. So the
# triggers there are small, and only pass a command on to its rule's own view.
CALL_EACH_RULE = "".join(
    f"""CREATE TEMP VIEW {rule}_command (node, now, body) AS SELECT NULL, NULL, NULL;
    CREATE TEMP TRIGGER call_{rule} INSTEAD OF INSERT ON command WHEN new.rule = '{rule}'
    BEGIN INSERT INTO {rule}_command VALUES (new.node, new.now, new.body); END;"""
    for rule in (command.__struct_config__.tag for command in ORDER)
)
_RULES = formats.scripts("sqlite", "rules", CALL_EACH_RULE=CALL_EACH_RULE)
_SHARED_QUERIES = formats.shared_queries(
    JSON_OBJECT="json_object",
    JSON_OBJECT_AGG="json_group_object",
    VALUE_BYTES="length(CAST(value AS BLOB))",
    EACH_REQUEST="""SELECT key AS place, json_extract(value, '$[0]') AS task_id,
        json_extract(value, '$[1]') AS signal_id FROM json_each(:requests)""",
    IS_IN_RECORD="child.seq BETWEEN first_child AND last_child",
)
# SQLite has no schemas, and needs no hint to join by an index.
_QUERIES = formats.scripts("sqlite", "queries") | {
    name: re.sub(r"sluicegate\.|ANY \(ARRAY\[|\]\)", "", query.select)
    for name, query in _SHARED_QUERIES.items()
}
for _name in ("get", "page"):
    _QUERIES[_name] += _QUERIES["_snapshots"]
for _name in ("schedules", "schedules_named"):
    _QUERIES[_name] += _QUERIES["_schedule_rows"]

# A commit may wait for SQLite's lock, or be frozen, after it has read the clock. Its time would be
# before that of others' commits, and look like a step back. So it also reads SQLite's own clock,
# which has only milliseconds, once it has the lock. ?3 is 0 if the store was given a clock.
_NOW = "max(?2, ?3 * 1000 * CAST(round(86400000 * (julianday('now') - 2440587.5)) AS INTEGER))"
_RECORD = f"INSERT INTO only_records VALUES (?1, {_NOW}, ?4)"
_OUTCOME = "SELECT (SELECT now FROM this_commit), group_concat(result) FROM results"

# SQLite gives these the code of an error in a statement's text, so only the message tells.
_BAD_VALUE = re.compile(r"\bJSON\b|integer overflow|too big|too complex")

_encode = msgspec.json.Encoder().encode


class SqliteStore(Store):
    _writing: sqlite3.Connection
    _reading: sqlite3.Connection

    def __init__(
        self,
        address: str,
        node: str,
        on_change: Callable[[], None] | None,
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
        self._lost = asyncio.Event()
        self._data_version = 0
        self._last_news = time.monotonic()

    async def _open(self) -> None:
        inherited.close_all()
        shared = self._file.is_shared
        poll = self._notice_others if shared and self._on_change else None
        self._writer = SqliteThread("sluicegate-writer", poll)
        try:
            await self._writer.run(self._connect)
        except BaseException as error:
            closed = self._writer.run(self._file.close)
            self._writer.stop()
            if isinstance(error, formats.MustWait):  # The next try opens the same `SqliteFile`.
                await closed
            if isinstance(error, sqlite3.Error | OSError):
                cause = self._explain(error)
                raise StoreError(f"cannot open the store {self.description}: {cause}") from None
            raise
        # With a thread of their own, reads never wait for a commit or a lock.
        self._reader = SqliteThread("sluicegate-reader") if shared else self._writer
        self._is_open = True

    async def close(self, *, handlers_remain: bool = False) -> None:
        self._is_open = False
        try:
            if self._reader is not self._writer:
                await self._reader.run(self._reading.close)
            await self._writer.run(lambda: self._file.close(handlers_remain=handlers_remain))
        finally:
            self._reader.stop()
            self._writer.stop()

    async def raise_when_lost(self) -> None:
        # A node finds out at its next heartbeat. A process that only submits has to look, or it
        # would read a file that is gone, and keep new nodes waiting, until its next commit.
        interval = LOSS_INTERVAL if self._file.is_shared and not self._on_change else None
        while not self._file.lost_because:
            try:
                await asyncio.wait_for(self._lost.wait(), interval)
            except TimeoutError:
                await self._writer.run(self._file.look_for_loss)
        raise Unavailable(self._file.lost_because)

    def vouch_for_node(self, timeout: float) -> None:
        """The presence lock is held from the start."""

    def vouched_at(self) -> float:
        return time.monotonic()

    async def commit(self, commands: Sequence[Command[Any]]) -> Receipt:
        if not self._is_open:
            raise Unavailable("the service has stopped")
        # The thread does as little as it can, so that it needs the GIL as little as it can.
        types = tuple(map(type, commands))
        values: list[object] = []
        long_values: list[str] = []
        try:
            for command in commands:
                if isinstance(command, Record):
                    command = Record([_shortened(each, long_values) for each in command.records])
                values += command.__struct_config__.tag, _encode(command).decode()
        except (UnicodeError, OverflowError, RecursionError, msgspec.EncodeError) as error:
            raise CommitRejected(f"the store rejected a value: {error}") from None
        values += [None, None] * (len(ORDER) - len(commands))
        # The writer needs the GIL several times before its statement, and a busy loop keeps it for
        # 5 ms each time. A loop with tasks claimed ahead is about to be busy, so it lets the writer
        # go first. Otherwise the two would take turns, and never work side by side.
        is_ahead = any(isinstance(each, Claim) and each.ahead for each in commands)
        begun = threading.Event() if is_ahead and self._file.is_shared else None
        committed = self._writer.run(lambda: self._commit(types, values, long_values, begun))
        if begun:
            begun.wait(HEAD_START)
        try:
            now, results = await committed
        finally:
            if self._file.lost_because:
                self._lost.set()
        return Receipt.read(now, commands, f"[{results or ''}]")

    async def _query(self, name: str, **arguments: Any) -> Sequence[Row]:
        if not self._is_open:
            raise Unavailable("the service has stopped")
        if self._file.lost_because:
            raise Unavailable(f"the store cannot be read: {self._file.lost_because}")
        if "ids" in arguments:
            arguments["ids"] = _encode(arguments["ids"]).decode()
        arguments |= {"node": self._node, "now": self._clock()}
        try:
            return await self._reader.run(
                lambda: self._reading.execute(_QUERIES[name], arguments).fetchall()
            )
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"the store cannot be read: {error}") from None

    def _connect(self) -> None:
        self._writing = self._file.open()
        self._writing.executescript("".join(_RULES.values()))
        self._reading = self._connect_reader() if self._file.is_shared else self._writing

    def _connect_reader(self) -> sqlite3.Connection:
        connection = self._file.connect_until_closed()
        connection.executescript(_RULES["_views"] + _RULES["_views_findable"])
        return connection

    def _commit(
        self,
        types: tuple[type[Command[Any]], ...],
        values: list[object],
        long_values: list[str],
        begun: threading.Event | None,
    ) -> tuple[int, str]:
        try:
            for row in enumerate(long_values):
                self._writing.execute("REPLACE INTO long_values (rowid, value) VALUES (?, ?)", row)
            with self._file.writing(adds_tasks=Admit in types or Tick in types):
                if Renew in types:
                    self._find_departed()
                given = [self._node, self._clock(), self._clock is system_clock]
                if begun:
                    begun.set()
                if types == (Record,):  # Going through `command` would add half to its cost.
                    self._writing.execute(_RECORD, [*given, values[1]])
                else:
                    self._writing.execute(_statement(len(values) // 2), [*given, *values])
        except (sqlite3.DatabaseError, OSError, OverflowError, UnicodeError) as error:
            if _is_about_a_value(error):
                raise CommitRejected(f"the store rejected a value: {error}") from None
            cause = self._explain(error)
            raise _failure_for(error)(f"the store cannot be written: {cause}") from None
        finally:
            if long_values:
                with suppress(sqlite3.Error):  # The commit's own outcome is what its caller needs.
                    self._writing.execute("DELETE FROM long_values")
        [(now, results)] = self._writing.execute(_OUTCOME).fetchall()
        return now, results

    def _find_departed(self) -> None:
        """A callback from the commit would need the GIL while SQLite's write lock is held."""
        for (node,) in self._writing.execute("SELECT id FROM nodes").fetchall():
            if node != self._node and not self._file.is_alive(node):
                self._writing.execute("INSERT OR IGNORE INTO departed VALUES (?)", [node])

    def _explain(self, error: Exception) -> str:
        return explain(error, Path(self._file.name).parent)

    def _notice_others(self) -> float:
        if self._is_open and self._on_change:
            with suppress(sqlite3.Error):  # Only a hint is lost. The next commit reports a fault.
                (version,) = self._writing.execute("PRAGMA data_version").fetchone()
                if version != self._data_version:  # Only others' commits change it.
                    self._data_version, self._last_news = version, time.monotonic()
                    call_on_loop(self._loop, self._on_change)
        is_alone = time.monotonic() - self._last_news > 3  # Another node would have renewed.
        return POLL_INTERVAL_ALONE if is_alone else POLL_INTERVAL


@functools.cache
def _statement(slots: int) -> str:
    """Commits share one text, as SQLite compiles every rule again for each text that it sees."""
    rows = ", (?, ?)" * slots
    return (
        f"INSERT INTO command (rule, node, now, body) SELECT column1, ?1, {_NOW}, column2"
        f" FROM (VALUES ('begin', NULL){rows}) WHERE column1 IS NOT NULL"
    )


def _shortened(record: NewRecord, long_values: list[str]) -> NewRecord:
    """Moves a long value to the list, and leaves its position there. See rules/record.sql."""
    if record.value is None or len(record.value) < LONG_VALUE or record.action != "write":
        return record
    long_values.append(record.value)
    return msgspec.structs.replace(record, value=len(long_values) - 1)


def _is_about_a_value(error: Exception) -> bool:
    if getattr(error, "sqlite_errorname", "") == "SQLITE_ERROR":
        return _BAD_VALUE.search(str(error)) is not None
    return isinstance(
        error, sqlite3.IntegrityError | sqlite3.DataError | OverflowError | UnicodeError
    )


def _failure_for(error: Exception) -> type[Unavailable]:
    name = getattr(error, "sqlite_errorname", "")
    if name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
        return DiskFull
    # An I/O error after the last write leaves the commit in the log, for recovery to find.
    return OutcomeUnknown if name.startswith("SQLITE_IOERR") else Unavailable
