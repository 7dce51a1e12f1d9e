"""Bugs that other task systems have shipped, planted in a node to show that they are caught.

A class goes between the node and its store: see `verification.planting`. A function replaces a
public method, or the machine's clock.
"""

import asyncio
import contextlib
import dataclasses
import json
import math
import sqlite3
import time
from types import SimpleNamespace

from msgspec.structs import replace

from sluicegate import Context, Service, TaskState
from sluicegate.models import machine
from sluicegate.store import commands as c
from sluicegate.store import create_store
from sluicegate.store.interface import CommitRejected
from sluicegate.store.rows import read_task
from verification.campaign.work import NODE_TIMEOUT, POISON
from verification.planting import (
    AltersCommands,
    altering,
    dropping_records,
    each_with,
    hiding_records,
    with_bug,
)


def plant(name, service):
    if isinstance(bug := BUGS[name], type):
        service.configure(store_factory=lambda *given: with_bug(create_store(*given), bug))
    else:
        bug()


class AcceptsBeforeCommit(AltersCommands):
    """Answers 202 from memory, and writes when a hundred tasks have gathered."""

    unwritten = ()

    def alter(self, command):
        if not isinstance(command, c.Admit):
            return command
        self.unwritten, batch = [*self.unwritten, *command.tasks], []
        if len(self.unwritten) >= 100:
            self.unwritten, batch = [], self.unwritten
        return replace(command, tasks=batch)

    def answer(self, command, result):
        if not isinstance(command, c.Admit):
            return result
        return replace(result, stored={new.id: 0 for new in command.tasks})


class RecoversFromTheLiving:
    """Takes any other node in the store for an earlier start of itself, and so for dead."""

    async def open(self, *patience):
        await super().open(*patience)
        for node in (await self.summary()).nodes:
            await (impostor := create_store(self.description, node.id, None)).open()
            await impostor.commit([c.Leave()])
            await impostor.close(handlers_remain=True)


class CancelsWithoutWaiting:
    """Reports a cancel as complete once it has been stored."""

    async def read(self, *arguments):
        async for stored in super().read(*arguments):
            if stored.task.state is TaskState.CANCELLING:
                ending = {"state": TaskState.CANCELLED, "done": True, "cleanup": "finished"}
                stored.task = dataclasses.replace(stored.task, **ending)
            yield stored


class CountsAfterStoring(altering(c.Admit, capacity=lambda capacity: capacity + 1)):
    """Finds that the queue is over its capacity only after the commit, and refuses then."""

    async def commit(self, commands):
        receipt = await super().commit(commands)
        for command, admitted in _of_type(c.Admit, commands, receipt):
            if (await self.summary()).capacity_used > command.capacity:
                admitted.stored.clear()
        return receipt


class WritesWithoutFencing:
    """Stores a result against whichever claim its task has now."""

    async def open(self, *patience):
        self._ids = {}
        await super().open(*patience)

    async def commit(self, commands):
        receipt = await super().commit([await self._unfenced(each) for each in commands])
        for _, claimed in _of_type(c.Claim, commands, receipt):
            self._ids |= {task.seq: task.id for task in claimed.tasks}
        return receipt

    async def _unfenced(self, command):
        if not isinstance(command, c.Succeed):
            return command
        found = await self.get([self._ids[seq] for seq, _, _ in command.results])
        # A task that never waits is claimed once in each attempt.
        claims = {stored.seq: stored.task.attempt for stored in found.values()}
        return c.Succeed([(seq, claims[seq], result) for seq, _, result in command.results])


class EndsBeforeItsChildren:
    """Takes a parent's return for its end."""

    async def commit(self, commands):
        receipt = await super().commit(commands)
        for command, _ in _of_type(c.Record, commands, receipt):
            for new in command.records:
                if new.type == "result":
                    result = json.dumps(json.loads(new.value)[0])
                    await super().commit([c.Succeed([(new.seq, new.claim, result)])])
        return receipt


def step_without_its_lease():
    """Times its lease by a clock that stands still in a freeze, and so never doubts its claims."""
    machine.current.monotonic = time.process_time


class OnlyAnswersARetry(altering(c.Requeue, ids=lambda ids: [])):
    def answer(self, command, result):
        return set(command.ids) if isinstance(command, c.Requeue) else result


class CancelsMoreThanItIsAsked:
    """Loses the last character of a prefix."""

    def search(self, filter, *deadline):
        if filter.action == "cancel":
            filter = replace(filter, id_prefix=filter.id_prefix and filter.id_prefix[:-1])
        return super().search(filter, *deadline)


class UpgradesWithoutTheResults:
    """Carries a task that has ended over to the new format, but not its result."""

    async def open(self, *patience):
        await super().open(*patience)
        with contextlib.closing(sqlite3.connect(self.description)) as database, database:
            database.execute("UPDATE endings SET result = '0' WHERE state = 'Succeeded'")


class StartsNoKeeper:
    """Leaves the lease to the node's own threads, all of which need the GIL."""

    def vouch_for_node(self, timeout):
        pass


class GivesUpAfterAStall(AltersCommands):
    """Takes its tasks for lost once its heartbeat is late, though they are still its own."""

    listed_at = math.inf

    def answer(self, command, result):
        if not (isinstance(command, c.Poll) and command.lists_claims):
            return result
        earlier, self.listed_at = self.listed_at, time.monotonic()
        return replace(result, claims=[]) if self.listed_at > earlier + NODE_TIMEOUT / 2 else result


class AnnouncesOnlyWhatRan(AltersCommands):
    """Calls no `done` hook for a task that ended in the queue."""

    skipped = frozenset()

    def alter(self, command):
        if not isinstance(command, c.Announce):
            return command
        return replace(command, seen=[*self.skipped.union(command.seen)])

    def answer(self, command, result):
        if not isinstance(command, c.Announce):
            return result
        self.skipped = frozenset(n for n, row in result if not read_task(row).task.attempt)
        return [(number, row) for number, row in result if number not in self.skipped]


def blaming_neighbours(command_type, field):
    """Once the store has rejected one item of a command, all of that command's are rejected."""
    blamed = []

    class Bug:
        async def commit(self, commands):
            batches = [getattr(each, field) for each in commands if isinstance(each, command_type)]
            for items in batches:
                if POISON in repr(items):
                    blamed.extend(items)
                if any(item in blamed for item in items):
                    raise CommitRejected("the store rejected a value")
            return await super().commit(commands)

    return Bug


def cut_a_cleanup_short():
    """Interrupts a thread's sleep even in a shield, and then reports its cleanup as finished."""

    def sleep(ctx, seconds):
        time.sleep(seconds)
        if ctx.cancelled:
            raise asyncio.CancelledError

    Context.sleep = sleep


def spawn_anew_in_a_retry():
    """Gives a child's name a new meaning in each attempt of its parent."""

    def blocking(ctx):
        def spawn(name, *work):
            return calls.spawn(f"{name}-{ctx.attempt}", *work)

        calls = honest(ctx)
        return SimpleNamespace(spawn=spawn, step=calls.step)

    honest = Context.blocking.fget
    Context.blocking = property(blocking)


def submit_outside_the_transaction():
    honest = Service.submit
    Service.submit = lambda *arguments, connection, **options: honest(*arguments, **options)


def _only_delayed(tasks):
    """A debounced task waits, and leaves the earlier ones in the queue."""
    return [replace(new, debounce=None, delay=new.debounce or 0) for new in tasks]


def _of_type(command_type, commands, receipt):
    pairs = zip(commands, receipt.results, strict=True)
    return [(command, result) for command, result in pairs if isinstance(command, command_type)]


BUGS = {
    "accepts_before_commit": AcceptsBeforeCommit,
    "recovers_from_the_living": RecoversFromTheLiving,
    "cancels_without_waiting": CancelsWithoutWaiting,
    "cuts_a_cleanup_short": cut_a_cleanup_short,
    "counts_after_storing": CountsAfterStoring,
    "writes_without_fencing": WritesWithoutFencing,
    "ends_before_its_children": EndsBeforeItsChildren,
    "forgets_an_undo": dropping_records(lambda new: new.type == "undo" and new.name == "newer"),
    "misses_a_wake_up": altering(c.Park, parkings=each_with(awaited=[("none", 0)])),
    "repeats_a_step": hiding_records(lambda record: record.type == "step"),
    "steps_without_its_lease": step_without_its_lease,
    "spawns_anew_in_a_retry": spawn_anew_in_a_retry,
    "forgets_a_pause": altering(c.Steer, changes=each_with(is_paused=False)),
    "forgets_a_limit": altering(c.Steer, changes=each_with(max_running=None)),
    "forgets_a_capacity": altering(c.Steer, changes=each_with(capacity=None)),
    "forgets_a_rate": altering(c.Renew, kinds=each_with(max_starts=None, period=None)),
    "lets_a_group_take_all": altering(c.Renew, group_limit=lambda limit: None),
    "only_delays_a_debounce": altering(c.Admit, tasks=_only_delayed),
    "stores_a_unique_task_twice": altering(c.Admit, tasks=each_with(unique=False)),
    "runs_a_stale_task": altering(c.Admit, tasks=each_with(expires=None)),
    "skips_ticks_silently": altering(c.Tick, ticks=each_with(skipped=0)),
    "only_answers_a_retry": OnlyAnswersARetry,
    "stops_a_bulk_call_early": altering(c.Bulk, seqs=lambda seqs: seqs[:1]),
    "cancels_more_than_it_is_asked": CancelsMoreThanItIsAsked,
    "prunes_too_soon": altering(c.Renew, retention=lambda retention: 0),
    "submits_outside_the_transaction": submit_outside_the_transaction,
    "upgrades_without_the_results": UpgradesWithoutTheResults,
    "takes_silence_for_death": altering(c.Renew, hang_timeout=lambda timeout: 0),
    "starts_no_keeper": StartsNoKeeper,
    "gives_up_after_a_stall": GivesUpAfterAStall,
    "fails_the_neighbours_of_a_result": blaming_neighbours(c.Succeed, "results"),
    "refuses_the_neighbours_of_a_submit": blaming_neighbours(c.Admit, "tasks"),
    "announces_only_what_ran": AnnouncesOnlyWhatRan,
}
