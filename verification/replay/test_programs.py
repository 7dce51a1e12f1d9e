"""A short run of the oracle. `make replay` makes a long one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from sluicegate import Context
from verification.replay import __main__ as command
from verification.replay.programs import BLOCKS, CALLS, generate
from verification.replay.trial import judge

PROGRAMS = 100


def test_no_rule_is_broken_by_random_handlers():
    result = CliRunner().invoke(command.main, f"--programs {PROGRAMS} --no-shrink")
    assert result.exit_code == 0, f"{result.output}\n{result.exception}"
    for reached in ("parks", "crashes", "shutdowns", "retries", "in memory", "on a real loop"):
        assert f" {reached}\n" in result.stdout


def test_those_handlers_have_every_kind_of_statement():
    programs = [generate(seed) for seed in range(1, PROGRAMS + 1)]
    kinds = {each.kind for program in programs for each in program.statements()}
    assert kinds == {*CALLS, *BLOCKS}
    assert any("ctx.blocking" in program.source() for program in programs)


def test_a_seed_gives_one_history_whatever_the_hash_seed_and_the_programs_before(database):
    judge(generate(1), 1, database)
    told = "\n".join(judge(generate(9), 9, database).history)
    assert "(again)" in told
    other = subprocess.run(
        [sys.executable, "-m", "verification.replay", "--seed=9", "--programs=1", "--history"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert told in other.stdout


def test_a_violation_exits_with_a_small_program_its_history_and_its_seed(monkeypatch):
    right = Context.map

    async def reversed_map(*arguments, **options):
        return (await right(*arguments, **options))[::-1]

    monkeypatch.setattr(Context, "map", reversed_map)
    result = CliRunner().invoke(command.main, "--programs 40")
    assert result.exit_code == 1
    assert result.stdout.count("await ") == 1
    assert "BREAKS the rule that each result of a map belongs to its input" in result.stdout
    assert 'make replay ARGS="--seed ' in str(result.exception)


FOUND = {
    2756: "a block ends while its timeout is being stored",
    6115: "another block does",
    3657: "a sleep ends while a replay reads a map's results",
    9449: "a sleep ends just as a step's failure is handed over",
    5003: "patched follows an outcome that was logged just before a crash",
    7979: "patched follows such a timeout",
    3525: "an attempt fails before a call that it gave up has had its turn",
    21021: "a retry waits behind an old entry, just after a new one",
    135: "a submit is given up, and another is made in its place",
    31686: "a receive is given up before its record is written",
    33702: "another is, behind a marker",
    43491: "a third is, before other outcomes",
    31739: "an attempt fails before a receive has given back its signal",
    6002885: "patched is reached while a sibling waits for a call to be redone",
    106955: "a replay starts a step just after a sleep has won a race",
    4004339: "patched follows an outcome that was logged while an attempt failed",
    2004172: "a timeout falls due just before a call on one run, and just after it on another",
    2005890: "should_restart is first read after the call that turns it true",
    5009270: "a receive comes to another branch's, which has run out",
    5013998: "patched follows a submit that was given up on two runs",
    31957: "a timeout and a sleep nearly tie before the first durable call",
}


@pytest.mark.parametrize("seed", FOUND, ids=FOUND.values())
def test_a_handler_that_once_broke_a_rule_keeps_it(seed, database):
    assert judge(generate(seed, ()), seed, database).violation is None
