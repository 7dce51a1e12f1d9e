"""Bugs that other task systems have shipped, patched into a node to show that they are caught."""

import contextlib
import dataclasses
import math
import sqlite3
from functools import wraps

from msgspec.structs import replace

from sluicegate import Context, InvalidRequest, QueueFull, Service, Submission, TaskState
from sluicegate.durable import children as child_calls
from sluicegate.durable.replay import Replay
from sluicegate.models.time import system_clock
from sluicegate.ownership import committer, dispatch, lease
from sluicegate.ownership.admission import Admission
from sluicegate.ownership.bulk import BulkCalls
from sluicegate.ownership.children import StoredChildren
from sluicegate.ownership.hook_calls import DoneHooks
from sluicegate.ownership.journal import StoredJournal
from sluicegate.ownership.operations import Operations
from sluicegate.runtime import interpreter
from sluicegate.store import rows
from sluicegate.store.commands import Admit, Admitted, Bulk, Renew, Steer, Succeed, Tick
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
        admitted = Admitted({new.id: 0}, {}, set())
        return Submission(True, rows.admitted_task(new, system_clock(), admitted))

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
    interpreter.is_cleaning_up = lambda frames: False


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

    child_calls.join = join


def forgets_an_undo():
    """Says that an undo is registered, and stores only a task's first."""
    honest_add_undo = StoredChildren.add_undo

    async def add_undo(children, *arguments):
        if not children._journal.records:
            await honest_add_undo(children, *arguments)

    StoredChildren.add_undo = add_undo


def misses_a_wake_up():
    """Parks a task without saying which records it waits for."""
    honest_parking = dispatch.parking_for
    dispatch.parking_for = lambda *given: replace(honest_parking(*given), awaited=[("none", 0)])


def repeats_a_step():
    """Loads a journal without its steps."""
    honest_load = Replay.load

    async def load(replay):
        await honest_load(replay)
        records = replay.journal.records
        for key in [key for key, record in records.items() if record.type == "step"]:
            del records[key]

    Replay.load = load


def steps_without_its_lease():
    """Begins a step without asking whether the task is still the node's."""

    async def confirm_claim(journal):
        pass

    StoredJournal.confirm_claim = confirm_claim


def spawns_anew_in_a_retry():
    """Gives a child's name a new meaning in each attempt of its parent."""

    def renaming(honest):
        @wraps(honest)
        def answer(replay, caller, name, *arguments):
            return honest(replay, caller, f"{name}-{replay.journal.task.attempt}", *arguments)

        return answer

    child_calls.spawn = renaming(child_calls.spawn)
    child_calls.result = renaming(child_calls.result)


def forgets_a_pause():
    """Answers a pause, and stores none."""
    _rewrite(Steer, "changes", lambda change: replace(change, is_paused=False))


def forgets_a_limit():
    _rewrite(Steer, "changes", lambda change: replace(change, max_running=None))


def forgets_a_capacity():
    _rewrite(Steer, "changes", lambda change: replace(change, capacity=None))


def forgets_a_rate():
    _rewrite(Renew, "kinds", lambda kind: replace(kind, max_starts=None, period=None))


def lets_a_group_take_all():
    _before_commit(Renew, lambda command: setattr(command, "group_limit", None))


def only_delays_a_debounce():
    """Makes a debounced task wait, and leaves the earlier ones in the queue."""
    _rewrite(Admit, "tasks", lambda new: replace(new, debounce=None, delay=new.debounce or 0))


def stores_a_unique_task_twice():
    _rewrite(Admit, "tasks", lambda new: replace(new, unique=False))


def runs_a_stale_task():
    _rewrite(Admit, "tasks", lambda new: replace(new, expires=None))


def skips_ticks_silently():
    _rewrite(Tick, "ticks", lambda tick: replace(tick, skipped=0))


def only_answers_a_retry():
    Operations.retry = Operations.get


def stops_a_bulk_call_early():
    """Acts on the first task of a batch, and counts the batch as done."""
    _before_commit(Bulk, lambda command: setattr(command, "seqs", command.seqs[:1]))


def cancels_more_than_it_is_asked():
    """Loses the last character of a prefix."""
    honest_act = BulkCalls.act

    def act(calls, action, filter, *arguments):
        if action == "cancel":
            filter = replace(filter, id_prefix=filter.id_prefix and filter.id_prefix[:-1])
        return honest_act(calls, action, filter, *arguments)

    BulkCalls.act = act


def prunes_too_soon():
    """Declares a retention of nothing."""
    honest_renew = lease.Renew
    lease.Renew = lambda *fields: replace(honest_renew(*fields), retention=0)


def submits_outside_the_transaction():
    honest_submit = Service.submit
    Service.submit = lambda *arguments, connection, **options: honest_submit(*arguments, **options)


def upgrades_without_the_results():
    """Carries a task that has ended over to the new format, but not its result."""
    honest_open = SqliteStore.open

    async def open(store, *patience):
        await honest_open(store, *patience)
        with contextlib.closing(sqlite3.connect(store.description)) as database, database:
            database.execute("UPDATE endings SET result = '0' WHERE state = 'Succeeded'")

    SqliteStore.open = open


def takes_silence_for_death():
    """Lets other nodes take a node's tasks after `node_timeout`, though it holds its lock."""
    _before_commit(Renew, lambda command: setattr(command, "hang_timeout", 0))


def starts_no_keeper():
    """Leaves the lease to the node's own threads, all of which need the GIL."""
    from sluicegate.store.postgres.keeper import Keeper

    Keeper.note_heartbeat = lambda keeper, timeout: None


def gives_up_after_a_stall():
    """Interrupts its tasks once its heartbeat is late, without asking whether they are its own."""
    lease.BEATS_AFTER_A_STALL = 0
    SqliteStore.vouched_at = lambda store: -math.inf


def fails_the_neighbours_of_a_result():
    """Fails every task whose result shared a command with one that was rejected."""
    honest_entry_for = committer._entry_for

    def entry_for(items, command, on_result, on_rejected):
        def split(rejection):
            for item in items:
                on_rejected(item, rejection)
            return []

        entry = honest_entry_for(items, command, on_result, on_rejected)
        return entry._replace(split=split) if isinstance(entry.command, Succeed) else entry

    committer._entry_for = entry_for


def refuses_the_neighbours_of_a_submit():
    """Refuses a whole batch for one of its tasks."""

    async def refuse_all(admission, tasks):
        return [InvalidRequest("the store rejected a value") for _ in tasks]

    Admission._submit_halves = refuse_all


def announces_only_what_ran():
    """Calls no `done` hook for a task that ended in the queue."""
    honest_call_hooks = DoneHooks._call_hooks

    def call_hooks(announcements, batch):
        ran = [each for each in batch if rows.read_task(each[1]).task.attempt]
        honest_call_hooks(announcements, ran)
        return [number for number, _ in batch]

    DoneHooks._call_hooks = call_hooks


def _before_commit(kind, change):
    honest_commit = SqliteStore.commit

    def commit(store, commands):
        for command in _of_type(kind, commands):
            change(command)
        return honest_commit(store, commands)

    SqliteStore.commit = commit


def _rewrite(kind, field, change):
    _before_commit(kind, lambda each: setattr(each, field, [*map(change, getattr(each, field))]))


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
        steps_without_its_lease,
        spawns_anew_in_a_retry,
        forgets_a_pause,
        forgets_a_limit,
        forgets_a_capacity,
        forgets_a_rate,
        lets_a_group_take_all,
        only_delays_a_debounce,
        stores_a_unique_task_twice,
        runs_a_stale_task,
        skips_ticks_silently,
        only_answers_a_retry,
        stops_a_bulk_call_early,
        cancels_more_than_it_is_asked,
        prunes_too_soon,
        submits_outside_the_transaction,
        upgrades_without_the_results,
        takes_silence_for_death,
        starts_no_keeper,
        gives_up_after_a_stall,
        fails_the_neighbours_of_a_result,
        refuses_the_neighbours_of_a_submit,
        announces_only_what_ran,
    )
}
