"""A PostgreSQL primary with a synchronous replica, which can take its place."""

import asyncio
from contextlib import AsyncExitStack

from tests.support.postgres import ThrowawayPostgres
from verification.campaign.proxy import Proxy


class ReplicatedPostgres:
    """Use as an async context manager. An asynchronous replica is a bug to plant."""

    def __init__(self, *, is_synchronous=True):
        self._settings = {"synchronous_standby_names": "'*'"} if is_synchronous else {}
        self._settings["wal_keep_size"] = "256MB"

    @property
    def port(self):
        return self._primary.port

    @property
    def address(self):
        return self._primary.address

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self._servers = []
            stack.callback(self._remove_servers)
            self._primary = await self._add(ThrowawayPostgres(**self._settings))
            self._link = await stack.enter_async_context(Proxy(self.port))
            await self._add_replica()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception):
        await self._stack.aclose()

    def save(self, folder):
        self._primary.save(folder)

    async def fail_over(self, meanwhile):
        """What the primary writes during `meanwhile` never reaches the replica."""
        with self._link.holding("replies"):
            await meanwhile
            await asyncio.to_thread(self._primary.stop, "immediate")
            self._link.reset()
        self._servers.remove(self._primary)
        await asyncio.to_thread(self._primary.__exit__)
        await asyncio.to_thread(self._replica.promote)
        self._primary = self._replica
        self._link.target_port = self.port
        await self._add_replica()

    async def _add_replica(self):
        source = f"'host=127.0.0.1 port={self._link.port} user=postgres'"
        replica = _Replica(self._primary, primary_conninfo=source, **self._settings)
        self._replica = await self._add(replica)

    async def _add(self, server):
        self._servers.append(await asyncio.to_thread(server.__enter__))
        return server

    def _remove_servers(self):
        for server in self._servers:
            server.__exit__()


class _Replica(ThrowawayPostgres):
    def __init__(self, primary, **settings):
        super().__init__(**settings)
        self._source = primary.address

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def _create(self):
        self._run("pg_basebackup", "-d", self._source, "-R", "-N", "--checkpoint=fast")
