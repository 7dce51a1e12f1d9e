"""Bugs that other task systems have shipped, patched into a node to show that they are caught."""

import dataclasses

from msgspec.structs import replace

from sluicegate import QueueFull, Submission, TaskState
from sluicegate._time import system_clock
from sluicegate.ownership.desk import Desk
from sluicegate.store import rows
from sluicegate.store.sqlite import SqliteStore
from sluicegate.store.sqlite_file import SqliteFile


def accepts_before_commit():
    """Answers 202 from memory, and writes when a hundred tasks have gathered."""
    unwritten = []

    async def submit(desk, new):
        unwritten.append(new)
        if len(unwritten) == 100:
            batch, unwritten[:] = unwritten[:], []
            await desk.submit_many(batch)
        return Submission(True, rows.registered_task(new, system_clock(), "worker"))

    Desk.submit = submit


def recovers_from_the_living():
    """Takes any other node in the store for an earlier start of itself, and so for dead."""
    SqliteFile.is_alive = lambda file, node: False


def cancels_without_waiting():
    """Reports a cancel as complete once it has been stored."""
    honest_cancel = Desk.cancel

    async def cancel(desk, task_id, seconds):
        task = await honest_cancel(desk, task_id, 0)
        if task.done:
            return task
        return dataclasses.replace(task, state=TaskState.CANCELLED, done=True, cleanup="finished")

    Desk.cancel = cancel


def counts_after_storing():
    """Finds that the queue is over its capacity only after the commit, and refuses then."""
    honest_commit, honest_submit = SqliteStore.commit, Desk.submit

    async def commit(store, batch):
        batch.capacity += 1
        return await honest_commit(store, batch)

    async def submit(desk, new):
        submission = await honest_submit(desk, new)
        counts = (await desk._store.census()).counts
        if sum(tasks for _, state, tasks in counts if state == "Queued") > desk._capacity:
            raise QueueFull("the queue is full")
        return submission

    SqliteStore.commit, Desk.submit = commit, submit


def writes_without_fencing():
    """Stores an outcome against whichever claim its task has now."""
    from sluicegate.store.postgres import PostgresStore

    honest_commit = PostgresStore.commit

    async def commit(store, batch):
        unfenced = []
        for outcome in batch.outcomes:
            sql = "SELECT token FROM sluicegate.tasks WHERE seq = $1"
            [(token,)] = await store._query(sql, outcome.seq)
            unfenced.append(replace(outcome, token=token))
        return await honest_commit(store, replace(batch, outcomes=unfenced))

    PostgresStore.commit = commit


BUGS = {
    bug.__name__: bug
    for bug in (
        accepts_before_commit,
        recovers_from_the_living,
        cancels_without_waiting,
        counts_after_storing,
        writes_without_fencing,
    )
}
