"""The simulation can fail.

A node's bug is planted between the node and its store, or in a public method. A rule's bug is
planted in the model, which the checker compares with the real rules.
"""

from typing import NamedTuple

import pytest
from msgspec.structs import replace

from sluicegate import Context, OutcomeUnknown, Service, Unavailable
from sluicegate.ownership.workers import Workers
from sluicegate.store.commands import Claimed, Polled, Renew
from verification.model import bugs
from verification.planting import AltersCommands, dropping_records, hiding_records, with_bug
from verification.simulation import checker, process
from verification.simulation.loop import SECOND
from verification.simulation.world import simulate

WORLDS = 150


def in_the_store(bug):
    def plant(monkeypatch, database):
        honest = process.SimulatedStore
        monkeypatch.setattr(process, "SimulatedStore", lambda *given: with_bug(honest(*given), bug))

    return plant


def in_the_model(bug):
    def plant(monkeypatch, database):
        monkeypatch.setattr(checker, "QuickModel", bugs.planted(bug, checker.QuickModel))

    return plant


class CallsALostAnswerARefusal:
    async def commit(self, commands):
        try:
            return await super().commit(commands)
        except OutcomeUnknown as error:
            raise Unavailable(str(error)) from None


class ListsOnlyKnownClaims(AltersCommands):
    known = frozenset()

    def answer(self, command, result):
        if isinstance(result, Claimed):
            self.known |= {(each.seq, each.claim) for each in result.tasks}
        if isinstance(result, Polled):
            return replace(result, claims=[each for each in result.claims if each in self.known])
        return result


class ForgetsEarlierEmits:
    async def emits(self, seq, attempt):
        chunks, size, earlier, _ = await super().emits(seq, attempt)
        return chunks, size, earlier, {}


def overrate_the_lease(monkeypatch, database):
    """The node believes that its lease lasts for an hour, and the store is told the truth."""

    class TellsTheTruth(AltersCommands):
        def alter(self, command):
            if not isinstance(command, Renew):
                return command
            hang_timeout = self.process.world.setup.settings["hang_timeout"] * SECOND
            return replace(command, hang_timeout=max(hang_timeout, command.timeout))

    honest = Service.configure
    monkeypatch.setattr(
        Service, "configure", lambda service, **given: honest(service, **given, hang_timeout=3600)
    )
    in_the_store(TellsTheTruth)(monkeypatch, database)


def overrate_the_workers(monkeypatch, database):
    monkeypatch.setattr(Workers, "free_now", lambda _: 100)


def reverse_a_map(monkeypatch, database):
    async def reversed_map(*arguments, **options):
        return (await honest(*arguments, **options))[::-1]

    honest = Context.map
    monkeypatch.setattr(Context, "map", reversed_map)


def keep_output(monkeypatch, database):
    database.connection.execute(
        "CREATE TEMP TRIGGER bug BEFORE DELETE ON chunks BEGIN SELECT RAISE(IGNORE); END"
    )


class Bug(NamedTuple):
    plant: object
    broken: str | tuple = ("the answer to", "the tasks")  # The violation begins with this.
    seed: int = 1  # The search begins here. Any change to a node's timing may move the find on.


BUGS = {
    "a lost answer is called a refusal": Bug(
        in_the_store(CallsALostAnswerARefusal), "a refused submission", seed=9
    ),
    "a claim whose answer was lost is kept": Bug(
        in_the_store(ListsOnlyKnownClaims), "everything ends", seed=2
    ),
    "a node that is cut off runs on": Bug(
        overrate_the_lease, "a handler runs only under its claim", seed=152
    ),
    "tasks claimed ahead need no worker": Bug(overrate_the_workers, "a node keeps to its"),
    "a task claimed ahead counts as crashed": Bug(in_the_model(bugs.a_task_ahead_crashes)),
    "a step is seen before it is stored": Bug(
        in_the_store(dropping_records(lambda new: new.type == "step")), "a step's result is stored"
    ),
    "a replay repeats a step": Bug(
        in_the_store(hiding_records(lambda record: record.type == "step")),
        "a stored step does not run again",
        seed=6,
    ),
    "a wake repeats output": Bug(
        in_the_store(ForgetsEarlierEmits), "no attempt repeats its output", seed=6
    ),
    "a map's results are reversed": Bug(reverse_a_map, "a parent gets", seed=3),
    "a prune leaves output behind": Bug(keep_output, "a prune leaves nothing behind"),
    "a cancel misses the children": Bug(in_the_model(bugs.a_cancel_misses_the_children), seed=6),
    "a child keeps its undos": Bug(in_the_model(bugs.a_child_keeps_its_undos), seed=3),
    "a signal is not delivered": Bug(in_the_model(bugs.a_signal_is_not_delivered), seed=3),
    "a park misses a wake-up": Bug(in_the_model(bugs.a_park_misses_a_wake_up), seed=3),
    "a retry by hand never gets its key": Bug(
        in_the_model(bugs.a_retry_by_hand_never_gets_its_key), seed=3
    ),
    "a debounce supersedes nothing": Bug(in_the_model(bugs.a_debounce_supersedes_nothing), seed=2),
    "unique ignores a running task": Bug(in_the_model(bugs.unique_ignores_a_running_task)),
    "a task expires late": Bug(in_the_model(bugs.a_task_expires_late), seed=6),
    "a paused kind starts": Bug(in_the_model(bugs.a_paused_kind_starts), seed=3),
    "a group's rate is not counted": Bug(in_the_model(bugs.a_groups_rate_is_not_counted), seed=2),
    "a stale tick counts": Bug(in_the_model(bugs.a_stale_tick_counts), seed=2),
    "a bulk delete deletes nothing": Bug(in_the_model(bugs.a_bulk_delete_deletes_nothing), seed=2),
}

# This may take dozens of worlds, which is too long for `make test`.
RARE = {"a node that is cut off runs on"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in BUGS]
)
def test_a_planted_bug_is_caught(name, monkeypatch, database):
    bug = BUGS[name]
    bug.plant(monkeypatch, database)
    try:
        seeds = range(bug.seed, bug.seed + WORLDS)
        outcomes = (simulate(seed, database, is_gentle=True) for seed in seeds)
        # In some worlds the bug breaks another promise first.
        is_caught = any((each.violation or "").startswith(bug.broken) for each in outcomes)
    finally:
        database.connection.execute("DROP TRIGGER IF EXISTS bug")
    assert is_caught, f"{WORLDS} worlds did not catch it"
