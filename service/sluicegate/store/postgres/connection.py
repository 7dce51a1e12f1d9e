"""Connections to PostgreSQL, driven by the event loop through psycopg's libpq wrapper.

psycopg's cursors are not used, for three reasons. A cancelled call there waits for the server,
which may be the reason for the cancel. Nothing there watches an idle connection, so the next commit
would be the first to learn that it was closed, and could not tell whether it had been applied. And
they do not show when bytes arrive, which is what tells a long answer from silence.

Behind a pooler, each transaction may get another session, so nothing is prepared there. No setting
outlasts its transaction anywhere.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, Self, TypeVarTuple

import psycopg
from psycopg import pq
from psycopg.adapt import AdaptersMap, PyFormat, Transformer
from psycopg.pq.abc import PGresult
from psycopg.types.string import TextLoader

from sluicegate.errors import Unavailable
from sluicegate.runtime import forks

TICK = 0.1
TIMEOUT = 4.0  # Short enough for a second try before a node gives up its tasks.
CANCEL_TIMEOUT, CANCEL_INTERVAL = 1.0, 0.01

FAULTS = (OSError, psycopg.Error)

Rows = list[tuple[Any, ...]]
_Message = TypeVarTuple("_Message")

_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_loader("json", TextLoader)
_ADAPTERS.register_loader("jsonb", TextLoader)


class NotReplicated(psycopg.OperationalError):
    """The server committed, but stopped waiting for its synchronous replica."""


class SilenceLimit:
    """Like `asyncio.timeout`, but counts only the time in which this process could have heard.

    The time is counted in ticks. However late a blocked loop or a held GIL makes a tick, it counts
    as one, and the loop looks at its sockets before the next.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._silence = 0.0
        self._timeout = asyncio.timeout(None)

    def reset(self) -> None:
        self._silence = 0.0

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*exception)

    def _tick(self) -> None:
        self._silence += TICK
        if self._silence >= self._seconds:
            self._timeout.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)


class Connection:
    """Runs one statement at a time. No forked child keeps it open."""

    def __init__(self, opened: psycopg.AsyncConnection[Any]) -> None:
        self.info = opened.info
        self.is_pooled = True
        self.on_traffic: Callable[[], object] = lambda: None
        self.on_notification: Callable[[str], object] = lambda _payload: None
        self.closed = asyncio.Event()
        self._opened = opened  # psycopg warns if this is collected while it is open.
        self._libpq = opened.pgconn
        self._libpq.notice_handler = self._on_notice
        self._socket = self._libpq.socket
        self._release = forks.withhold(self._socket)
        self._values = Transformer(_ADAPTERS)
        self._prepared: dict[str, bytes] = {}
        self._answered: asyncio.Future[None] | None = None
        self._result: PGresult | None = None
        self._error: psycopg.Error | None = None
        self._cancelling: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive)

    @classmethod
    async def open(cls, conninfo: str, timeout: float) -> Self:
        async with SilenceLimit(timeout):
            self = cls(await psycopg.AsyncConnection.connect(conninfo))
            # A pooler makes up the process id that it greets a client with.
            greeted_with = self.info.backend_pid
            try:
                self.is_pooled = await self.fetch("SELECT pg_backend_pid()") != [(greeted_with,)]
            except psycopg.Error:
                self.close()
                raise
        return self

    async def fetch(self, sql: str, *arguments: object) -> Rows:
        """The rows of the last statement. Only `sql` with no arguments may hold several.

        An error that the server reports leaves the connection usable. A cancel closes it, once
        the server has been asked to stop.
        """
        if not arguments:
            return await self._exchange(self._libpq.send_query, sql.encode())
        values = self._dump(arguments)
        if self.is_pooled:
            return await self._exchange(self._libpq.send_query_params, sql.encode(), values)
        if (name := self._prepared.get(sql)) is None:
            name = b"sluicegate_%d" % len(self._prepared)
            await self._exchange(self._libpq.send_prepare, name, sql.encode())
            self._prepared[sql] = name
        return await self._exchange(self._libpq.send_query_prepared, name, values)

    def is_open(self) -> bool:
        """Looks at the socket, since a blocked loop may not have seen the server hang up."""
        if self._cancelling:
            return False
        for _ in range(2):  # The server's last message comes before the end of the stream.
            if not self.closed.is_set():
                self._receive()
        return not self.closed.is_set()

    def close(self) -> None:
        """Never waits for the server. `closed` is set later if a statement is being cancelled."""
        if self.closed.is_set() or self._cancelling:
            return
        self.closed.set()
        for stop_watching in (self._loop.remove_writer, self._loop.remove_reader):
            with suppress(OSError):  # libpq closes a socket as soon as it fails.
                stop_watching(self._socket)
        self._libpq.finish()
        self._release()

    async def _exchange(self, send: Callable[[*_Message], None], *message: *_Message) -> Rows:
        self._result = self._error = None
        try:
            send(*message)
            self._answered = self._loop.create_future()
            if self._libpq.flush():
                self._loop.add_writer(self._socket, self._send_more)
            await self._answered
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._answered:
                self._cancelling = self._loop.create_task(self._cancel(), context=Context())
                self._cancelling.add_done_callback(self._close_after_cancel)
            self.close()
            raise
        return self._rows()

    async def _cancel(self) -> None:
        """A session that waits for a replica or a lock does not notice that its client has gone.

        Left alone, it would keep its place among the server's connections for as long as it waits.
        """
        with suppress(*FAULTS):
            async with SilenceLimit(CANCEL_TIMEOUT):
                while self._answered:  # A cancel is lost if it arrives before its statement.
                    await self._opened.cancel_safe()
                    await asyncio.sleep(CANCEL_INTERVAL if self._answered else 0)

    def _close_after_cancel(self, _: object = None) -> None:
        self._cancelling = None
        self.close()

    def _dump(self, arguments: Sequence[object]) -> Sequence[Any]:
        try:
            return self._values.dump_sequence(arguments, [PyFormat.TEXT] * len(arguments))
        except UnicodeEncodeError as error:
            raise psycopg.DataError(str(error)) from None

    def _rows(self) -> Rows:
        result, self._result = self._result, None
        if self._error:
            raise self._error
        if result is None or not result.ntuples:
            return []
        self._values.set_pgresult(result)
        rows = self._values.load_rows(0, result.ntuples, tuple)
        self._values.set_pgresult(None)  # Otherwise an idle connection would keep a large answer.
        return rows

    def _send_more(self) -> None:
        self.on_traffic()
        try:
            if not self._libpq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self._fail(error)

    def _receive(self) -> None:
        self.on_traffic()
        try:
            self._libpq.consume_input()
        except psycopg.Error as error:
            return self._fail(error)
        while self._answered and not self._libpq.is_busy():
            if (result := self._libpq.get_result()) is None:
                self._wake()
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                self._error = self._error or psycopg.errors.error_from_result(result)
            else:
                self._result = result
        while notification := self._libpq.notifies():
            self.on_notification(notification.extra.decode())

    def _on_notice(self, notice: PGresult) -> None:
        # The warning has no code of its own, and its text depends on lc_messages.
        if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN":
            self._error = NotReplicated("the wait for a synchronous replica was cancelled")

    def _fail(self, error: psycopg.Error) -> None:
        self._error = self._error or error  # The server may have said why it would hang up.
        self._close_after_cancel()
        self._wake()

    def _wake(self) -> None:
        answered, self._answered = self._answered, None
        if answered and not answered.done():
            answered.set_result(None)


def why(error: BaseException) -> str:
    """One line. The server's later lines may quote a task's data."""
    return "timed out" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]


class Pool:
    """A few connections, for which callers queue for as long as the database keeps answering."""

    def __init__(self, size: int, conninfo: str) -> None:
        self._conninfo = conninfo
        self._turns = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._outages = 0
        self._last_outage = ""
        self._is_closed = False

    async def fetch(self, sql: str, *arguments: object) -> Rows:
        """Raises `Unavailable` if nothing was sent, and one of `FAULTS` if the statement failed."""
        outages_before = self._outages
        async with self._turns:
            if self._is_closed:
                raise Unavailable("the service has stopped")
            if self._outages > outages_before:  # Otherwise each would wait out a timeout in turn.
                raise Unavailable(f"the store cannot be reached: {self._last_outage}")
            connection = await self._take()
            try:
                async with SilenceLimit(TIMEOUT) as silence:
                    connection.on_traffic = silence.reset
                    return await connection.fetch(sql, *arguments)
            except TimeoutError as error:
                self._note_outage(error)
                raise
            finally:
                connection.close() if self._is_closed else self._idle.append(connection)

    async def close(self) -> None:
        """Waits only for the cancels of statements that were given up."""
        self._is_closed = True
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()
        for connection in idle:
            await connection.closed.wait()

    async def _take(self) -> Connection:
        while self._idle:
            if (connection := self._idle.pop()).is_open():
                return connection
            await connection.closed.wait()  # Its session ends before another takes its place.
        try:
            return await Connection.open(self._conninfo, TIMEOUT)
        except FAULTS as error:
            self._note_outage(error)
            raise Unavailable(f"the store cannot be reached: {why(error)}") from None

    def _note_outage(self, error: Exception) -> None:
        self._outages, self._last_outage = self._outages + 1, why(error)
