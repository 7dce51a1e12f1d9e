"""Faults that the simulation has found. Seeds drift as the code changes, so these use none."""

import pytest

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft
from sluicegate.store.commands import (
    Admit,
    Claim,
    NewRecord,
    NewSignal,
    NodeKind,
    Record,
    Renew,
    Signal,
)
from sluicegate.store.constants import LONGEST_DEBOUNCE
from tests.support.clock import Clock
from verification.simulation.loop import SECOND

DRAFT = TaskDraft("kind", "0")


@pytest.fixture
async def clock(address):
    return await Clock(address).install()


@pytest.fixture
async def store(clock, address):
    await (store := clock.create_store(address, "node", None)).open()
    yield store
    await store.close()


async def test_a_debounce_keeps_its_bound_after_the_clock_steps_back(clock, store):
    async def submit(id):
        """Returns when the task is due."""
        new = NewTask(id, DRAFT, key="key", debounce=SECOND)
        [admitted] = (await store.commit([Admit([new], capacity=10)])).results
        return admitted.own_waits[id][2]

    await submit("before the step")
    clock.advance(-3600)
    await submit("after the step")
    latest = clock.now + LONGEST_DEBOUNCE * SECOND
    clock.advance(LONGEST_DEBOUNCE - 0.5)
    assert await submit("last") == latest


async def test_an_early_signal_is_received_after_the_clock_steps_back(clock, store):
    renew, admit = Renew("node", 1, SECOND, [NodeKind("kind")]), Admit([NewTask("a", DRAFT)], 1)
    signal = Signal([NewSignal("a", "approval", "first", "true")])
    [task] = (await store.commit([renew, admit, signal, Claim(1)])).results[-1].tasks
    clock.advance(-3600)
    receive = NewRecord(task.seq, task.claim, "approval", 1, "receive", timeout=SECOND)
    await store.commit([Record([receive])])
    _, [record] = await store.records(task.seq, 0)
    assert (record.value, record.ended_at) == ("true", clock.now)
