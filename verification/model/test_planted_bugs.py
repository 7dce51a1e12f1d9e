"""The check can fail, and its short runs reach the rare rules.

A bug is planted in the model, and not in a store's SQL, so that the SQL is free to change. The
check only compares the two, so it would find the same bug on either side.
"""

import inspect
from contextlib import nullcontext
from typing import NamedTuple

import pytest

from sluicegate.store.sqlite.driver import SqliteStore
from tests.support.postgres import fresh_database
from verification.model import (
    bulk,
    journals,
    reads,
    rules,
    schedules,
    sharing,
    state,
    statistics,
    tree_reads,
    trees,
)
from verification.model.check import Disagreement, check
from verification.model.workload import MIXES

SEEDS = range(8)  # One is usually enough, but which one changes with the workload.


class Bug(NamedTuple):
    mix: str
    right: str
    wrong: str
    store: str = "sqlite"


BUGS = {
    "priority is ignored": Bug("many_kinds", "-task.new.priority, task", "task"),
    "one task too many fits": Bug("everything", ")) < capacity", ")) <= capacity"),
    "a stale claim counts": Bug("retries", "where(seq=seq, claim=claim)", "where(seq=seq)"),
    "the newest gets the key": Bug("keys", "line[0].has_key", "line[-1].has_key"),
    "a delay ends late": Bug("everything", "&= task.run_at > self", "&= task.run_at >= self"),
    "a limit is passed": Bug("limits", ">= options.max_running", "> options.max_running"),
    "a rate is passed": Bug("limits", ">= options.max_starts", "> options.max_starts"),
    "process slots are passed": Bug(
        "limits", ">= process_slots)\n            and", "> process_slots) and"
    ),
    "a lease never runs out": Bug("leases", "node.expires_at + patience < self.now or", ""),
    "an outage costs leases": Bug("leases", "timeout // 3 < self.now", "timeout < 0"),
    "a lapsed node claims": Bug("leases", "node.expires_at <= self.now or", ""),
    "a lone culprit lives on": Bug("deaths", "if len(tasks) == 1", "if False"),
    "suspects weigh nothing": Bug("suspects", "sum(weights) <=", "0 <="),
    "no suspect runs alone": Bug("suspects", " or runs_one_alone", ""),
    "every attempt is kept": Bug("retries", "[-constants.KEPT_ATTEMPTS :]", ""),
    "a claim has no budget": Bug("large", "within_budget(chosen)", "chosen"),
    "a page has no budget": Bug("large", "within_budget(found[:limit])", "found[:limit]"),
    "a prune has no budget": Bug("large", "command.limit], bytes_of", "command.limit], bool"),
    "a new group goes first": Bug("groups", "task.kind] = self.last_turn", "task.kind] = 0"),
    "a group keeps its turn": Bug("groups", "self.turns[lane] = self.last_turn", "pass"),
    "a scarce kind loses its turn": Bug("steering", "or had_room(lane[1])", "or True"),
    "a group ignores its pause": Bug("steering", "(not limits.is_paused) * min(", "min("),
    "the highest group limit holds": Bug("steering", "usual = min(", "usual = max("),
    "a group's capacity is passed": Bug("groups", "group)) >= capacity", "group)) > capacity"),
    "a debounce ends too soon": Bug(
        "repeats",
        "task.first_sent, task.run_at = since,",
        "task.first_sent, task.run_at = since - 3 * 10**6,",
    ),
    "a started task expires": Bug(
        "repeats", "where(ended_at=None, attempt=0)", "where(ended_at=None)"
    ),
    "until is inclusive": Bug("bulk", "date < asked.until", "date <= asked.until"),
    "a bulk call takes later tasks": Bug("bulk", "date <= asked.began and ", ""),
    "superseded tasks are retried": Bug("bulk", " and not is_superseded", ""),
    "a cancel takes what has moved on": Bug("bulk", " and is_unchanged", ""),
    "staged tasks take no room": Bug(
        "keys", '"capacity")) <', '"capacity", is_staged=0)) <', "postgres"
    ),
}


def empty_store(request, store, seed):
    if store == "postgres":
        return fresh_database(request.getfixturevalue("postgres_server"))
    return nullcontext(str(request.getfixturevalue("tmp_path") / f"{seed}.db"))


def model_with(bug):
    parts = (state, journals, trees, sharing, rules, bulk, statistics, schedules, tree_reads, reads)
    source = "".join(map(inspect.getsource, parts))
    assert source.count(bug.right) == 1
    lines = source.replace(bug.right, bug.wrong).splitlines()
    names = {"__name__": state.__name__}
    exec("\n".join(line for line in lines if not line.startswith("from .")), names)
    return names["Model"]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
async def test_a_planted_bug_is_found(request, name):
    bug = BUGS[name]
    with pytest.raises(Disagreement):
        for seed in SEEDS:
            with empty_store(request, bug.store, seed) as address:
                await check(address, MIXES[bug.mix], seed, model_with(bug))


async def test_a_peek_that_misses_work_is_found(tmp_path, monkeypatch):
    async def peek(store, slots, process_slots):
        return await true_peek(store, slots, 0)

    true_peek = SqliteStore.peek
    monkeypatch.setattr(SqliteStore, "peek", peek)
    with pytest.raises(Disagreement, match=r"^peek"):
        for seed in SEEDS:
            await check(str(tmp_path / f"{seed}.db"), MIXES["limits"], seed)
