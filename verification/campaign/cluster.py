"""The nodes of a set-up, with their store and their ledger."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import msgspec

from tests.support import postgres
from tests.support.releases import FORMAT_1_COMMIT, FORMAT_2_COMMIT, Release
from verification.campaign import ledger, poison
from verification.campaign.calls import Calls, Unanswered
from verification.campaign.forks import Forks
from verification.campaign.history import History
from verification.campaign.nodes import Node
from verification.campaign.proxy import Proxy
from verification.campaign.replicas import ReplicatedPostgres
from verification.campaign.work import RETENTION

SETUPS = {
    "sqlite": "a",
    "sqlite-shared": "abc",
    "postgres": "abc",
    "failover": "abc",
    "sqlite-upgrade": "abc",
    "postgres-upgrade": "abc",
    "sqlite-upgrade-from-1": "abc",
    "postgres-upgrade-from-1": "abc",
}
CAPACITY = 200
STALL = 30.0  # seconds without progress, after which unfinished tasks count as stuck
ASYNCHRONOUS_REPLICA = "has_an_asynchronous_replica"  # This bug is in the set-up, and in no node.


@dataclass
class Cluster:
    nodes: list[Node]
    database: postgres.ThrowawayPostgres | ReplicatedPostgres | None
    ledger: ledger.Reader
    calls: Calls
    history: History
    todays_code: Forks
    file: Path  # The store, where there is no `database`.
    rejects_poison: bool = False
    database_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    due_for_a_kill: set[Node] = field(default_factory=set)
    _random: Random = field(default_factory=lambda: Random(0))

    @property
    def is_current(self):
        """Whether the store has today's format, so that every feature can be used."""
        return any(node.has_served_todays_code for node in self.nodes)

    def any_node(self):
        listening = [node for node in self.nodes if node.is_listening.is_set()]
        return self._random.choice(listening or self.nodes)

    async def insist(self, call, *arguments, until=lambda answer: True, **options):
        """Makes a call on one node after another, until its answer will do."""
        async with asyncio.timeout(4 * STALL):
            while True:
                try:
                    if until(answer := await call(self.any_node(), *arguments, **options)):
                        return answer
                except Unanswered:
                    pass
                await asyncio.sleep(0.05)

    async def list(self, **filters):
        tasks, cursor = [], ""
        while cursor is not None:
            page, cursor = await self.insist(self.calls.page, cursor, filters)
            tasks += page
        return tasks

    async def reject_poison(self):
        """Makes the store, which must have today's format, reject any value with POISON in it."""
        if self.rejects_poison:
            return
        if self.database:
            async with self.database_turn:
                await asyncio.to_thread(poison.reject_in_postgres, self.database.address)
        else:
            await asyncio.to_thread(poison.reject_in_sqlite, self.file)
        self.rejects_poison = True

    def deploy(self):
        for node in self.nodes:
            node.forks, node.dies_in_upgrade = self.todays_code, True

    async def fail_over(self, meanwhile):
        await self.database.fail_over(meanwhile)
        for node in self.nodes:
            node.proxy.target_port = self.database.port


@asynccontextmanager
async def cluster(setup, folder, forks, *, bug="", capacity=CAPACITY, declares=False):
    """Gives a `Cluster` whose nodes have not been started.

    However it ends, it leaves the history, the store and the logs in `folder`.
    """
    is_upgrade = "-upgrade" in setup
    # Format 1 cannot list tasks by their time, so they must be kept until the audit.
    retention = 86_400 if is_upgrade else RETENTION
    history = History(retention=retention, clock_offset=time.time() - time.monotonic())
    async with AsyncExitStack() as stack:
        stack.callback(lambda: (folder / "history.json").write_bytes(msgspec.json.encode(history)))
        reader = stack.enter_context(
            ledger.Reader(folder / "ledger", history.attempts, history.facts)
        )
        first_code = forks
        if is_upgrade:
            commit = FORMAT_1_COMMIT if setup.endswith("-from-1") else FORMAT_2_COMMIT
            Release.from_commit(commit, folder / "release")
            released = Forks("verification.campaign.released_app", folder / "release")
            first_code = stack.enter_context(released)
        database = None
        if setup == "failover":
            replicated = ReplicatedPostgres(is_synchronous=bug != ASYNCHRONOUS_REPLICA)
            database = await stack.enter_async_context(replicated)
        elif setup.startswith("postgres"):
            database = stack.enter_context(postgres.ThrowawayPostgres())
        if database:
            stack.callback(database.save, folder)
            tables = "CREATE TABLE orders (id text PRIMARY KEY); CREATE TABLE charges (id text)"
            await asyncio.to_thread(postgres.execute, database.address, tables)
        variables = {
            "CAMPAIGN_LEDGER": str(reader.path),
            "CAMPAIGN_BUG": "" if bug == ASYNCHRONOUS_REPLICA else bug,
            "CAMPAIGN_RETENTION": str(retention),
            "CAMPAIGN_DECLARES": "yes" * declares,
        }
        nodes, file = [], folder / "tasks.db"
        for place in SETUPS[setup]:
            store, proxy = file, None
            if database:
                proxy = await stack.enter_async_context(Proxy(database.port))
                store = f"postgresql://postgres@127.0.0.1:{proxy.port}/postgres"
            arguments = ("--store", store, "--capacity", capacity)
            nodes.append(Node(place, history, folder, first_code, arguments, variables, proxy))
            stack.push_async_callback(nodes[-1].kill)
        yield Cluster(nodes, database, reader, Calls(history), history, forks, file)
