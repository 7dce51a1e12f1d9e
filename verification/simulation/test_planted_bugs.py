"""The simulation can fail. Each bug is patched into the real node code or the real SQLite rules."""

import inspect
import textwrap
from typing import NamedTuple

import pytest

from sluicegate.durable import steps
from sluicegate.ownership.children import StoredChildren
from sluicegate.ownership.dispatch import Dispatcher
from sluicegate.ownership.journal import StoredJournal
from sluicegate.ownership.lease import Lease
from sluicegate.store.sqlite import driver
from verification.simulation.store import Database
from verification.simulation.world import simulate

WORLDS = 150


class Bug(NamedTuple):
    place: object  # It is a function, or the name of a rule.
    right: str
    wrong: str
    broken: str  # The violation begins with this.
    seed: int = 1  # The search begins here. Any change to a node's timing may move the find on.


MODEL = ("the answer to", "the tasks")

BUGS = {
    "a lost answer is called a refusal": Bug(
        driver._failure_for, "return OutcomeUnknown", "return Unavailable", "a refused submission"
    ),
    "a claim whose answer was lost is kept": Bug(
        Dispatcher._reconcile, "in stored - self._runs.keys()", "in ()", "everything ends", seed=2
    ),
    "a node that is cut off runs on": Bug(
        Lease.keep_beating, "on_lost()", "pass", "a handler runs only under its claim", seed=27
    ),
    "a step is seen before it is stored": Bug(
        steps.end, "await stored", "pass", "a step's result is stored"
    ),
    "a replay repeats a step": Bug(
        steps.begin,
        "not record.is_void",
        "False",
        "a stored step does not run again",
        seed=4,
    ),
    "a wake repeats output": Bug(
        StoredJournal._emit, "if anchor is not None", "if False", "no attempt repeats its output"
    ),
    "a map's results are reversed": Bug(
        StoredChildren.results, "(results.values())", "(results.values())[::-1]", "a parent gets"
    ),
    "a cancel misses the children": Bug("cancel", "record IS NOT NULL\n        )", "0)", MODEL),
    "a child keeps its undos": Bug("_tell_parent", "WHERE has_succeeded AND", "WHERE 0 AND", MODEL),
    "a signal is not delivered": Bug(
        "signal", "new.now FROM last_signal WHERE", "0 FROM last_signal WHERE 0 AND", MODEL
    ),
    "a park misses a wake-up": Bug(
        "park",
        "AND ended_at IS NOT NULL",
        "AND ended_at < 0",
        (*MODEL, "no wake-up is lost"),
        seed=11,
    ),
    "a retry by hand never gets its key": Bug(
        "requeue", "WHERE key IS NOT NULL", "WHERE 0", MODEL, seed=5
    ),
    "a debounce supersedes nothing": Bug("_insert_alone", "attempt = 0", "attempt < 0", MODEL),
    "unique ignores a running task": Bug(
        "_insert_alone", "NOT IN ('Cancelling', 'Unwinding')", "= 'Queued'", MODEL
    ),
    "a task expires late": Bug("admit", "run_at + expires", "run_at + 2 * expires", MODEL),
    "a paused kind starts": Bug("_views", "iif(is_paused, 0,", "iif(0, 0,", MODEL),
    "a group's rate is not counted": Bug(
        "_end_turns", "WHERE period IS NOT NULL", "WHERE 0", MODEL
    ),
    "a stale tick counts": Bug("tick", "settled_at = seen AND ", "", MODEL),
    "a bulk delete deletes nothing": Bug(
        "bulk",
        "INSERT INTO remove SELECT NULL WHERE EXISTS (SELECT 1 FROM removed)",
        "DELETE FROM removed",
        MODEL,
    ),
    "a prune leaves output behind": Bug(
        "prune", "DELETE FROM chunks WHERE seq = new.seq;", "", "a prune leaves nothing behind"
    ),
}

# These may take dozens of worlds, which is too long for `make test`.
RARE = {"a node that is cut off runs on", "a park misses a wake-up"}


def plant(bug, monkeypatch):
    is_rule = isinstance(bug.place, str)
    source = driver._RULES[bug.place] if is_rule else inspect.getsource(bug.place)
    assert source.count(bug.right) == 1
    source = source.replace(bug.right, bug.wrong)
    if is_rule:
        monkeypatch.setitem(driver._RULES, bug.place, source)
    else:
        exec(textwrap.dedent(source), bug.place.__globals__, made := {})
        monkeypatch.setattr(bug.place, "__code__", made[bug.place.__name__].__code__)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in BUGS]
)
def test_a_planted_bug_is_caught(name, monkeypatch):
    bug = BUGS[name]
    with monkeypatch.context() as patches:
        plant(bug, patches)
        with Database() as database:
            seeds = range(bug.seed, bug.seed + WORLDS)
            outcomes = (simulate(seed, database, is_gentle=True) for seed in seeds)
            caught = next((each for each in outcomes if each.violation), None)
    assert caught, f"{WORLDS} worlds did not catch it"
    assert caught.violation.startswith(bug.broken), (caught.seed, caught.violation)
