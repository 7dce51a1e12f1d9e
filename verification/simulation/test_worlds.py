"""A short simulation. `make simulate` runs a long one."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from sluicegate.store.commands import Renewed
from verification.simulation import __main__ as command
from verification.simulation import history
from verification.simulation.postgres import replay
from verification.simulation.test_planted_bugs import BUGS
from verification.simulation.world import simulate


def test_no_promise_is_broken_by_some_hundreds_of_crashes():
    result = CliRunner().invoke(command.main, "--crashes 300")
    assert result.exit_code == 0, result.output
    assert "No violation" in result.stdout


def test_a_seed_gives_one_history_whatever_the_hash_seed_and_the_worlds_before(database):
    simulate(1, database)
    told = "\n".join(history.lines(simulate(2, database, is_gentle=True).events))
    assert "crash" in told
    other = subprocess.run(
        [sys.executable, "-m", "verification.simulation", "--seed", "2", "--gentle"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.partition("\nFaults\n")[0] == told


def test_postgres_takes_the_same_commits(database, postgres_address):
    def recovers_a_node_in_parts(outcome):
        commits = [what for *_, what in outcome.events if isinstance(what, history.Commit)]
        results = [result for each in commits if each.found_dead for result in each.results]
        return any(isinstance(each, Renewed) and each.is_recovering for each in results)

    worlds = (simulate(seed, database, is_gentle=True) for seed in range(200))
    outcome = next(filter(recovers_a_node_in_parts, worlds))
    assert outcome.violation is None
    asyncio.run(replay(postgres_address, outcome.events))


def test_a_violation_exits_with_its_history_and_its_seed(monkeypatch):
    BUGS["a step is seen before it is stored"].plant(monkeypatch, None)
    result = CliRunner().invoke(command.main, "--gentle --worlds 50")
    assert result.exit_code == 1
    assert " commits " in result.stdout
    assert "broke a promise: a step's result is stored" in str(result.exception)
    assert '--gentle"' in str(result.exception)


def test_a_long_run_fails_if_it_never_reached_a_feature(monkeypatch):
    monkeypatch.setattr(command, "WORLDS_TO_REACH_ALL", 1)
    monkeypatch.setattr(command, "FEATURES", ["a pruned task", "a miracle"])
    monkeypatch.setattr(command, "FAULTS", [])
    result = CliRunner().invoke(command.main, "--worlds 1")
    assert result.exit_code == 1
    assert "should have had a miracle." in str(result.exception)
