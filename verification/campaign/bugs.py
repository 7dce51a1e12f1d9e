"""Bugs that other task systems have shipped, patched into a node to show that they are caught."""

import contextlib
import dataclasses

from msgspec.structs import replace

from sluicegate import Context, QueueFull, Submission, TaskState
from sluicegate.common.time import system_clock
from sluicegate.execution.replay import Replay
from sluicegate.ownership import dispatch
from sluicegate.ownership.journal import StoredJournal
from sluicegate.ownership.operations import Operations
from sluicegate.store import rows
from sluicegate.store.commands import Admit, Succeed
from sluicegate.store.sqlite.driver import SqliteStore
from sluicegate.store.sqlite.file import SqliteFile


def accepts_before_commit():
    """Answers 202 from memory, and writes when a hundred tasks have gathered."""
    unwritten = []

    async def submit(operations, new):
        unwritten.append(new)
        if len(unwritten) == 100:
            batch, unwritten[:] = unwritten[:], []
            await operations.submit_many(batch)
        return Submission(True, rows.admitted_task(new, system_clock(), "worker"))

    Operations.submit = submit


def recovers_from_the_living():
    """Takes any other node in the store for an earlier start of itself, and so for dead."""
    SqliteFile.is_alive = lambda file, node: False


def cancels_without_waiting():
    """Reports a cancel as complete once it has been stored."""
    honest_cancel = Operations.cancel

    async def cancel(operations, task_id, seconds):
        task = await honest_cancel(operations, task_id, 0)
        if task.done:
            return task
        return dataclasses.replace(task, state=TaskState.CANCELLED, done=True, cleanup="finished")

    Operations.cancel = cancel


def cuts_a_cleanup_short():
    """Interrupts a handler wherever it is, and then reports its cleanup as finished."""
    Context.shield = lambda context: contextlib.nullcontext()


def counts_after_storing():
    """Finds that the queue is over its capacity only after the commit, and refuses then."""
    honest_commit, honest_submit = SqliteStore.commit, Operations.submit

    async def commit(store, commands):
        for command in _of_type(Admit, commands):
            command.capacity += 1
        return await honest_commit(store, commands)

    async def submit(operations, new):
        submission = await honest_submit(operations, new)
        counts = (await operations._store.summary()).counts
        if (
            sum(tasks for _, state, tasks in counts if state == "Queued")
            > operations._admission._settings.capacity
        ):
            raise QueueFull("the queue is full")
        return submission

    SqliteStore.commit, Operations.submit = commit, submit


def writes_without_fencing():
    """Stores an outcome against whichever claim its task has now."""
    from sluicegate.store.postgres.driver import PostgresStore

    honest_commit = PostgresStore.commit

    async def commit(store, commands):
        for command in _of_type(Succeed, commands):
            for index, (seq, _, result) in enumerate(command.results):
                sql = "SELECT claim FROM sluicegate.live WHERE seq = $1"
                for (claim,) in await store._readers.fetch(sql, seq):
                    command.results[index] = seq, claim, result
        return await honest_commit(store, commands)

    PostgresStore.commit = commit


def ends_before_its_children():
    """Takes a parent's return for its end."""

    async def join(replay, ending, is_cancelled):
        return ending

    Replay._join = join


def forgets_an_undo():
    """Says that an undo is registered, and stores only a task's first."""
    honest_add_undo = StoredJournal.add_undo

    async def add_undo(journal, *arguments):
        if not journal.records:
            await honest_add_undo(journal, *arguments)

    StoredJournal.add_undo = add_undo


def misses_a_wake_up():
    """Parks a task without saying which records it waits for."""
    honest_parking = dispatch.parking_for
    dispatch.parking_for = lambda *given: replace(honest_parking(*given), awaited=[("none", 0)])


def repeats_a_step():
    """Loads a journal without its steps."""
    honest_keep = StoredJournal._keep

    def keep(journal, record):
        if record.type != "step":
            honest_keep(journal, record)

    StoredJournal._keep = keep


def _of_type(kind, commands):
    return [command for command in commands if isinstance(command, kind)]


BUGS = {
    bug.__name__: bug
    for bug in (
        accepts_before_commit,
        recovers_from_the_living,
        cancels_without_waiting,
        cuts_a_cleanup_short,
        counts_after_storing,
        writes_without_fencing,
        ends_before_its_children,
        forgets_an_undo,
        misses_a_wake_up,
        repeats_a_step,
    )
}
