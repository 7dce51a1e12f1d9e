"""One boot: it checks the store against the ledger, and then two nodes work until they are killed.

Each answer goes to `tell` as soon as it is given, so nothing that a caller has seen is forgotten.
"""

import asyncio
import itertools
import uuid
from contextlib import AsyncExitStack, suppress

from sluicegate import Context, Service, StoreError, TaskEnded, TaskNotFound, Unavailable
from verification.power.ledger import PAUSED, RESUMED, RESUMING, SIGNAL, ask, facts_of

CALLERS = 3
AWAITED = {"listen": "signal", "chat": "answer"}  # Without this fact, such a task may never end.


class Workload:
    def __init__(self, address, name, random, tell):
        self._address = address
        self._random = random
        self._tell = tell
        self._names = (f"{name}-{number}" for number in itertools.count())
        self._latest = name

    async def run(self, ledger):
        await self._check(ledger, ledger.due)
        await self.work(ledger)

    async def work(self, ledger):
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as callers:
            for node in [await _enter(stack, self._service) for _ in range(2)]:
                callers.create_task(self._repeat(self._read, node))
                callers.create_task(self._repeat(self._talk, node))
                for _ in range(CALLERS):
                    callers.create_task(self._repeat(self._write, node))

    async def finish(self, ledger):
        """Checks every fact of every boot, and that every task can still end."""
        await self._check(ledger, ledger.facts)
        async with self._service() as node:
            for state in ("Queued", "Running", "Cancelling"):
                while tasks := (await node.list(state=state)).tasks:
                    for task in tasks:
                        awaited = AWAITED.get(task.kind)
                        if awaited and (awaited, task.id) not in ledger.facts:
                            await node.cancel(task.id, wait=0)
                    for task in tasks:
                        self._show(await node.wait(task.id))

    def _service(self):
        service = Service(self._address, node_timeout=2)

        # Their values are new each time, so work that is done twice cannot pass for the same.
        @service.task
        async def draw(padding: str):
            return uuid.uuid4().hex

        @service.task
        async def listen(ctx: Context):
            self._tell("step", ctx.id, await ctx.step("draw", draw, ""))
            return await ctx.receive(SIGNAL)

        @service.task
        async def chat(life: str, ctx: Context):
            if life == "1":
                await (await ctx.request(SIGNAL, str)).reply(uuid.uuid4().hex)
                await ctx.restart("2")

        return service

    async def _check(self, ledger, keys):
        """It uses a connection, as a node would commit before anything was read."""
        async with AsyncExitStack() as stack:
            service = await _enter(stack, lambda: self._service().connect())
            await self._list(service)  # This shows what recovery made of the unanswered commits.
            async for loss in ledger.losses(service, keys):
                self._tell("violation", "", loss)
            self._tell("checked", "", len(keys))

    async def _repeat(self, act, node):
        while True:
            with suppress(Unavailable, TaskEnded, TaskNotFound):
                await act(node)
            await asyncio.sleep(0.005)

    async def _write(self, node):
        name, choice = next(self._names), self._random.random()
        if choice < 0.15:
            await node.pause(group=name)
            self._tell("pause", name, PAUSED)
            if self._random.random() < 0.7:
                self._tell("pause", name, RESUMING)
                await node.resume(group=name)
                self._tell("pause", name, RESUMED)
            return
        self._latest = name
        work = ("draw", "x" * self._random.choice([1, 100, 3000])) if choice < 0.55 else ("listen",)
        self._show((await node.submit(*work, id=name)).task)
        if choice < 0.4:
            self._show(await node.wait(name))
        elif choice < 0.7:
            self._show(await node.cancel(name, wait=0))
        else:
            await node.signal(name, SIGNAL, name, signal_id=name)
            self._tell("signal", name, name)

    async def _talk(self, node):
        self._show((await node.submit("chat", "1", id=(name := next(self._names)))).task)
        self._tell("answer", name, await ask(node, name))

    async def _read(self, node):
        if (choice := self._random.random()) < 0.5:
            self._show(await node.get(self._latest))
        elif choice < 0.9:
            await self._list(node)
        else:
            for each in (await node.limits(cursor=f"group:{self._latest}", limit=5)).limits:
                if each.paused:
                    self._tell("pause", each.group, PAUSED)

    async def _list(self, service):
        for task in (await service.list(limit=10)).tasks:
            self._show(task)

    def _show(self, task):
        for fact in facts_of(task):
            self._tell(*fact)


async def _enter(stack, create):
    """Tries until the database has recovered. If it never does, the machine's patience ends."""
    while True:
        try:
            return await stack.enter_async_context(create())
        except (StoreError, Unavailable) as error:
            if "postgresql://" not in str(error):
                raise
            await asyncio.sleep(0.03)
