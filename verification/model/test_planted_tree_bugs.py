"""The check of trees can fail.

The invariants never look at the model, so their bugs are planted in a SQLite store: in its
commands, or in its tables. Each must be caught by the promise that it breaks.
"""

import sqlite3
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

from sluicegate.store.commands import Park, Record, Signal, Spawn
from verification.model import bugs
from verification.model.check import Disagreement
from verification.model.invariants import BrokenInvariant
from verification.model.tree_check import check_trees
from verification.model.tree_workload import TREE_MIXES

SEEDS = range(12)  # One is usually enough, but which one changes with the workload.


def execute(store, sql, *values):
    with closing(sqlite3.connect(store.description)) as database, database:
        database.execute(sql, values)


def with_trigger(definition):
    class Bug:
        async def open(self):
            await super().open()
            execute(self, f"CREATE TRIGGER IF NOT EXISTS bug {definition}")

    return Bug


class EndsBeforeItsChildren:
    async def commit(self, commands):
        receipt = await super().commit(commands)
        is_unwinding = "verdict IN ('Failed', 'Cancelled') AND node IS NULL"
        execute(self, f"DELETE FROM live WHERE {is_unwinding} AND seq IN (SELECT parent FROM live)")
        return receipt


class ParksPastWhatIsDone:
    async def commit(self, commands):
        return await super().commit([await self._altered(each) for each in commands])

    async def _altered(self, command):
        if not isinstance(command, Park):
            return command
        return Park([await self._without_what_is_done(each) for each in command.parkings])

    async def _without_what_is_done(self, parking):
        _, records = await self.records(parking.seq, 0)
        done = {(each.name, each.number) for each in records if each.ended_at}
        return replace(parking, awaited=[("", -1) if k in done else k for k in parking.awaited])


class LeavesEarlySignals:
    """A new receive does not see the signals that are in the mailbox already."""

    async def commit(self, commands):
        types = set(map(type, commands))
        if Record in types and Signal not in types:
            execute(self, "UPDATE signals SET name = '~' || name WHERE NOT is_read")
        receipt = await super().commit(commands)
        execute(self, "UPDATE signals SET name = ltrim(name, '~')")
        return receipt


class MiscountsChildrenThatRunAgain:
    async def commit(self, commands):
        receipt = await super().commit(commands)
        groups = [group for each in commands if isinstance(each, Spawn) for group in each.groups]
        for group in groups:
            fewer = "UPDATE journals SET children = max(children - ?, 0) WHERE seq = ?"
            execute(self, fewer, len(group.again), group.seq)
        return receipt


REVERSES_UNDOS = """AFTER INSERT ON undos BEGIN
    UPDATE undos SET number = (SELECT min(min(number), 0) - 1 FROM undos) WHERE number = new.number;
END"""
SKIPS_UNDOS = "BEFORE INSERT ON undos BEGIN SELECT RAISE(IGNORE); END"
KEEPS_SIGNALS = """BEFORE DELETE ON signals WHEN old.seq NOT IN (SELECT seq FROM live) BEGIN
    SELECT RAISE(IGNORE);
END"""

# Each has a mix, and the start of the promise that it breaks.
BUGS = {
    "a parent does not wait": (EndsBeforeItsChildren, "maps", "no child outlives"),
    "the oldest undo runs first": (with_trigger(REVERSES_UNDOS), "undos", "the newest undo"),
    "undos are skipped": (with_trigger(SKIPS_UNDOS), "undos", "every undo"),
    "a park misses a record that is done": (ParksPastWhatIsDone, "waits", "no wake-up"),
    "an early signal stays in the mailbox": (LeavesEarlySignals, "waits", "no wake-up"),
    "a child that runs again is not counted": (MiscountsChildrenThatRunAgain, "maps", "counts are"),
    "a prune keeps signals": (with_trigger(KEEPS_SIGNALS), "waits", "a prune leaves"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
async def test_a_bug_in_a_store_breaks_its_promise(tmp_path, name):
    bug, mix, promise = BUGS[name]
    with pytest.raises(BrokenInvariant, match=promise):
        for seed in SEEDS:
            address = str(tmp_path / f"{seed}.db")
            with suppress(Disagreement):  # A difference may end a run before the promise breaks.
                await check_trees(address, TREE_MIXES[mix], seed, store_bug=bug)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug",
    [bugs.a_cancelled_task_can_spawn, bugs.a_failed_map_goes_on, bugs.a_claim_outruns_a_cancel],
)
async def test_a_bug_in_the_model_is_found(tmp_path, bug):
    with pytest.raises(Disagreement):
        for seed in SEEDS:
            address = str(tmp_path / f"{seed}.db")
            await check_trees(address, TREE_MIXES["maps"], seed, bugs.planted(bug))


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug",
    [
        bugs.small_steps_starve_a_large_one,
        bugs.a_lost_claim_keeps_its_slot,
        bugs.an_estimate_is_never_refunded,
    ],
)
async def test_a_bug_in_the_models_quotas_is_found(tmp_path, bug):
    with pytest.raises(Disagreement):
        for seed in SEEDS:
            address = str(tmp_path / f"{seed}.db")
            await check_trees(address, TREE_MIXES["quotas"], seed, bugs.planted(bug))
