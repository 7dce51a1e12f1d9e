"""A few connections, for which callers queue for as long as the database keeps answering."""

import asyncio

from sluicegate.errors import Unavailable
from sluicegate.store.postgres.connection import FAULTS, Connection, Rows, SilenceLimit, why

TIMEOUT = 4.0  # This leaves time for a second try before a node gives up its tasks.


class Connections:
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

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().close()

    async def _take(self) -> Connection:
        while self._idle:
            if (connection := self._idle.pop()).is_open():
                return connection
        try:
            return await Connection.open(self._conninfo, TIMEOUT)
        except FAULTS as error:
            self._note_outage(error)
            raise Unavailable(f"the store cannot be reached: {why(error)}") from None

    def _note_outage(self, error: Exception) -> None:
        self._outages, self._last_outage = self._outages + 1, why(error)
