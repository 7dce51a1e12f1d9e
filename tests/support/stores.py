"""Drives a store directly, as one node."""

from sluicegate._time import to_micros
from sluicegate.store.interface import Batch, Heartbeat, NewTask, Offer, Outcome
from sluicegate.tasks import TaskDraft, TaskState

TIMEOUT = 12


def new(task_id, kind="a", input="null", delay=0, **fields):
    return NewTask(task_id, TaskDraft(kind, input), delay=to_micros(delay), **fields)


def succeeded(claim, result="null"):
    return Outcome(claim.seq, claim.token, TaskState.SUCCEEDED, "succeeded", "finished", result)


def failed(claim, retry_in=None):
    state = TaskState.FAILED if retry_in is None else TaskState.QUEUED
    error = '{"type":"Oops","message":"no"}'
    return Outcome(
        claim.seq, claim.token, state, "failed", "finished", None, error, '"trace"',
        to_micros(retry_in or 0),
    )  # fmt: skip


class StoreNode:
    def __init__(self, store, offers=None):
        self.store = store
        self._heartbeat = Heartbeat("test", 1, to_micros(TIMEOUT), list(offers or [Offer("a")]))

    async def commit(self, **fields):
        return await self.store.commit(Batch(**{"capacity": 10**6} | fields))

    async def beat(self, **fields):
        return await self.commit(heartbeat=self._heartbeat, **fields)

    async def add(self, *tasks, **fields):
        return await self.commit(submissions=list(tasks), **fields)

    async def claim(self, slots=100, **fields):
        return (await self.beat(slots=slots, **fields)).claims

    async def claim_ids(self, slots=100, **fields):
        return [claim.id for claim in await self.claim(slots, **fields)]

    async def settle(self, *outcomes):
        return await self.commit(outcomes=list(outcomes))

    async def get(self, task_id):
        return (await self.store.get([task_id])).get(task_id)
