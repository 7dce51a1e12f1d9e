"""A connection to the store, which submits and reads tasks but holds no lease and runs none.

`service.connect()` and `service.blocking` use one where no node runs.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sluicegate.errors import StoreError
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.settings import Settings
from sluicegate.ownership.committer import Commit
from sluicegate.ownership.frontend import Frontend

FIRST_POLL, SLOWEST_POLL = 0.005, 0.2
OPEN_PATIENCE = 10.0  # A node waits for older nodes to stop, but a web request has to be answered.

_IN_MEMORY = (
    "a :memory: store can be reached only through its running node, in that node's own process:"
    " give the service a file or a PostgreSQL address"
)


class Connection(Frontend):
    """A frontend with no heartbeat, so it commits only when a caller asks."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        super().__init__(settings, catalog)
        self.committer.parts += self.admission, self.backfills, self, self.totals

    async def open(self) -> None:
        if self.store.description == ":memory:":
            raise StoreError(_IN_MEMORY)
        await self.store.open(OPEN_PATIENCE)
        self._start_answering()
        self._supervise(self._poll_for_watchers(), self.totals.keep_flushing())

    async def stop(self) -> None:
        self._stop_taking_work("the connection to the store was closed")
        try:
            await self.totals.flush()
        finally:
            await self._end_loops()
            await self.store.close(handlers_remain=False)

    def add_to(self, commit: Commit) -> None:
        """Advances trees, so that a cancelled one ends with no node."""
        self._advance(commit)

    async def _poll_for_watchers(self) -> None:
        """Only nodes get news. Polls back off: a short task is seen soon, a long one cheaply."""
        joined, interval = self.watchers.joined, FIRST_POLL
        while True:
            try:
                async with asyncio.timeout(interval if self.watchers else None):
                    await joined.wait()
                joined.clear()
                await asyncio.sleep(interval := FIRST_POLL)
            except TimeoutError:
                interval = min(1.5 * interval, SLOWEST_POLL)
            self.watchers.anything_changed()


@dataclass(slots=True)
class _Shared:
    connection: Connection
    opening: asyncio.Task[None]
    users: int = 0


class SharedConnections:
    """A service's connections. All callers on an event loop share one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._by_loop: dict[asyncio.AbstractEventLoop | None, _Shared] = {}

    def get(self, loop: asyncio.AbstractEventLoop | None) -> Connection | None:
        shared = self._by_loop.get(loop)
        return shared.connection if shared and shared.connection.has_started else None

    @asynccontextmanager
    async def use(self, settings: Settings) -> AsyncIterator[Connection]:
        loop = asyncio.get_running_loop()
        if (shared := self._by_loop.get(loop)) is None:
            connection = Connection(settings, self._catalog)
            opening = loop.create_task(connection.open(), context=contextvars.Context())
            shared = self._by_loop[loop] = _Shared(connection, opening)
        shared.users += 1
        try:
            await asyncio.shield(shared.opening)
            yield shared.connection
        finally:
            shared.users -= 1
            if not shared.users:
                del self._by_loop[loop]
                if shared.opening.cancel():
                    await asyncio.wait([shared.opening])
                if shared.connection.has_started:
                    await shared.connection.stop()
