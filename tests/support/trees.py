"""Waking a tree and reading it back, for tests."""

import asyncio
from contextlib import aclosing

from sluicegate import Suspended


async def run(service, kind, *input, **options):
    return await service.wait((await service.submit(kind, *input, **options)).task.id)


async def children(service, task_id):
    """Oldest first."""
    return (await service.list(parent=task_id, limit=200)).tasks[::-1]


def is_claimed(service, task_id):
    return task_id in service._node.dispatcher.claimed_ids()


async def waiting(service, task_id, reason):
    """On a service with no `linger`, it also waits for the handler to leave memory."""
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if task.waiting and task.waiting.reason == reason:
                while not service.settings.linger and is_claimed(service, task_id):
                    await service.poll()
                return task
    raise AssertionError(f"{task_id} ended as {task}")


async def outcomes(service, task_id):
    return [each.outcome for each in await service.attempts(task_id)]


class Nap:
    """A wait that the test ends only after the handler has left memory, so a replay is certain."""

    def __init__(self, service):
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._left = asyncio.Queue()

    async def take(self, ctx, name="wake"):
        try:
            return await ctx.receive(name)
        except Suspended:
            self._left.put_nowait(name)
            raise

    def take_blocking(self, ctx, name="wake"):
        try:
            return ctx.blocking.receive(name)
        except Suspended:
            self._loop.call_soon_threadsafe(self._left.put_nowait, name)
            raise

    async def begun(self):
        return await self._left.get()

    async def end(self, value=None):
        await self._service.signal("x", await self.begun(), value)

    async def through(self, handler, times=1):
        """The handler's result, after it has been woken so many times."""
        async with self._service as service:
            await service.submit(handler, id="x")
            for _ in range(times):
                await self.end()
            return await service.result("x")
