"""The nodes of a set-up with their store and ledger, and the audit that closes a history."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from tests.support.postgres import ThrowawayPostgres
from verification.campaign import ledger
from verification.campaign.calls import Calls
from verification.campaign.history import History, Waiting
from verification.campaign.nodes import Node
from verification.campaign.proxy import Proxy

SETUPS = {"sqlite": "a", "sqlite-shared": "abc", "postgres": "abc"}
CAPACITY = 200
STALL = 30.0  # seconds without progress, after which unfinished tasks count as stuck


@dataclass
class Cluster:
    nodes: list[Node]
    database: ThrowawayPostgres | None
    ledger: ledger.Reader
    calls: Calls
    history: History
    database_turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def audit(self):
        """Stops every node, lets a new one finish the work, and reads the whole store from it."""
        await asyncio.gather(*(node.terminate() for node in self.nodes))
        history, node = self.history, self.nodes[0]
        await node.start()
        await self._wait_until_settled(node)
        history.stored = {task.id: task for task in await self.calls.list(node)}
        self.ledger.catch_up()
        for task_id in self._tasks_caught_in_a_freeze() & history.stored.keys():
            history.written_off |= await self.calls.crashed_attempts(node, task_id)
        await node.terminate()

    async def _wait_until_settled(self, node):
        before, deadline = None, float("inf")
        settled_looks = 0  # two in a row, as a task can slip from one list to another
        while settled_looks < 2 and time.monotonic() < deadline:
            signalled = self.history.signalled
            unfinished = {
                task
                for state in ("Queued", "Running", "Cancelling")
                for task in await self.calls.list(node, state)
            }
            for task in [each for each in unfinished if each.waiting == Waiting("signal")]:
                if task.id in signalled:  # Its wake-up was lost, so it will not end.
                    unfinished.remove(task)
                else:
                    await self.calls.signal(node, task.id)
            if unfinished != before:
                before, deadline = unfinished, time.monotonic() + STALL
            settled_looks = 0 if unfinished else settled_looks + 1
            if unfinished:
                await self.calls.get(node, min(task.id for task in unfinished), wait=1)

    def _tasks_caught_in_a_freeze(self):
        freezes = [fault for fault in self.history.faults if fault.name == "freeze"]
        return {
            attempt.id
            for fault in freezes
            for attempt in self.history.attempts
            if attempt.node == fault.node
            and attempt.last > fault.began
            and attempt.first < fault.ended + 1
        }


@asynccontextmanager
async def cluster(setup, folder, *, bug="", capacity=CAPACITY):
    """Gives a `Cluster` whose nodes have not been started. Their logs go into `folder`."""
    history = History()
    async with AsyncExitStack() as stack:
        reader = stack.enter_context(
            ledger.Reader(folder / "ledger", history.attempts, history.facts)
        )
        database = stack.enter_context(ThrowawayPostgres()) if setup == "postgres" else None
        nodes = []
        for place in SETUPS[setup]:
            store, proxy = folder / "tasks.db", None
            if database:
                proxy = await stack.enter_async_context(Proxy(database.port))
                store = f"postgresql://postgres@127.0.0.1:{proxy.port}/postgres"
            arguments = ("--store", store, "--capacity", capacity)
            variables = {"CAMPAIGN_LEDGER": str(reader.path), "CAMPAIGN_BUG": bug}
            nodes.append(Node(place, history, folder, arguments, variables, proxy))
            stack.push_async_callback(nodes[-1].kill)
        yield Cluster(nodes, database, reader, Calls(history), history)
