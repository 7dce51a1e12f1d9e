"""Fills a store through its own commands, with no service running."""

import asyncio
import time

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft, TaskState
from sluicegate.store import create_store
from sluicegate.store.commands import (
    Admit,
    Claim,
    Leave,
    NodeKind,
    Renew,
    RollUp,
    Succeed,
    UnsuccessfulRun,
)

DAY = 86_400_000_000
CHUNK = 5000


def seed(store, count, *, kind="noop", kinds=1, ended=False, delayed=False, key=None, groups=0):
    """Writes tasks numbered from 0. With several `kinds`, they take turns, each with a suffix."""

    def task(number):
        scattered = 100_000_000 + number * 2_654_435_761 % 899_999_999  # UUIDs are scattered too.
        name = kind if kinds == 1 else f"{kind}{number % kinds}"
        draft = TaskDraft(name, f'"{number}"')
        group = f"group {number % groups}" if groups else None
        id = f"{scattered}-{kind}-{count}-{number}"
        return NewTask(id, draft, key=key, delay=DAY * delayed, group=group)

    async def write():
        node = await open_store(store.address, f"seeding-{time.time_ns()}")
        for first in range(0, count, CHUNK):
            await node.commit([Admit([*map(task, range(count)[first : first + CHUNK])], 10**9)])
            if ended:
                renew = Renew("seeding", CHUNK, DAY, [NodeKind(kind)])
                _, claimed = (await node.commit([renew, Claim(CHUNK)])).results
                results = [(each.seq, each.claim, "null") for each in claimed.tasks]
                await node.commit([Succeed(results), Leave()])
                await node.commit([RollUp(CHUNK)])
        await node.close()

    asyncio.run(write())
    store.settle()


def fail(claim, error_type):
    error = f'{{"type":"{error_type}","message":"no"}}'
    return UnsuccessfulRun(
        claim.seq, claim.claim, TaskState.FAILED, "failed", "finished", error, '"trace"'
    )


async def open_store(address, node="benchmark"):
    store = create_store(address, node, lambda: None)
    await store.open()
    return store
