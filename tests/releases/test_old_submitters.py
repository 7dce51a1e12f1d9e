"""An earlier release's program that only submits gets a true answer or an error, never a loss."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest

from tests.releases.answers import timeless
from tests.support.releases import TODAY, eventually, task_when


@pytest.fixture
def format():
    return 2


@pytest.fixture
def program(format, shared_old_program, program_2, old_postgres):
    program = {1: shared_old_program, 2: program_2}[format]
    program.call("connect", old_postgres)
    yield program
    program.call("disconnect")


def migrate(address):
    return TODAY.python("-m", "sluicegate", "migrate", "--store", address)


@contextmanager
def frozen_upgrade(address, step):
    with TODAY.python("-m", "tests.releases.migrator", address, step, "SIGSTOP") as migrator:
        assert os.WIFSTOPPED(os.waitpid(migrator.pid, os.WUNTRACED)[1]), migrator.output
        yield migrator


def wait_until_a_call_is_blocked(address):
    def look():
        assert connection.execute(
            """SELECT FROM pg_stat_activity WHERE datname = current_database()
            AND wait_event_type = 'Lock' AND query LIKE 'SELECT sluicegate.stage%'"""
        ).rowcount

    with psycopg.connect(address, autocommit=True) as connection:
        eventually(look)


def answers_of(program):
    """The answers to every sort of submit, in a transaction that is then rolled back."""
    program.call("execute", "BEGIN")
    answers = {
        "new": program.call("stage", "new", {"é": 1}, note="n", priority=2),
        "new with a delay": program.call("stage", "new_later", delay=60),
        "new with a key": program.call("stage", "new_keyed", key="k"),
        "own duplicate": program.call("stage", "new", {"é": 1}),
        "conflict": program.call("stage", "plain", "another input"),
        "full": program.call("stage", "refused", capacity=1),
        "duplicate when full": program.call("stage", "plain", capacity=1),
    }
    kinds = {"failed": "fail_twice", "running": "hold", "cancelling": "hold", "rated_1": "rated"}
    kinds |= {"rated_3": "rated", "backing_off": "back_off"}
    kinds |= dict.fromkeys(["staged", "staged_behind", "staged_later"], "confirm")
    for id in (*kinds, "cancelled", "behind", "delayed"):
        answers[id] = program.call("stage", id, kind=kinds.get(id, "echo"))
    program.call("execute", "ROLLBACK")
    return answers


def test_its_answers_are_the_same_after_the_upgrade(program, old_postgres):
    before = answers_of(program)
    assert (before["new"]["accepted"], before["running"]["accepted"]) == (True, False)
    assert (before["conflict"], before["full"]) == ("TaskConflict", "QueueFull")
    with migrate(old_postgres) as migrator:
        assert migrator.wait() == 0
    assert timeless(answers_of(program)) == timeless(before)


@pytest.mark.parametrize("format", [1, 2])
def test_the_upgrade_waits_for_its_open_transaction(program, old_postgres):
    program.call("execute", "BEGIN")
    assert program.call("stage", "first")["accepted"]
    with migrate(old_postgres) as migrator:
        migrator.expect("waiting for .*an open transaction")
        assert program.call("stage", "second")["accepted"]
        program.call("execute", "COMMIT")
        assert migrator.wait() == 0
    with TODAY.serve(old_postgres) as node:
        task_when(node, "first", state="Succeeded")
        task_when(node, "second", state="Succeeded")


@pytest.mark.parametrize(("format", "is_stored"), [(1, True), (2, False)])
def test_a_call_that_arrives_during_the_upgrade_gets_a_true_answer(
    program, old_postgres, is_stored
):
    """A call of format 1 holds a table that the upgrade needs, so the upgrade gives way to it."""
    assert program.call("stage", "before")["accepted"]  # Its statement is now prepared.
    with frozen_upgrade(old_postgres, step=1) as migrator:
        program.send("stage", "during")
        wait_until_a_call_is_blocked(old_postgres)
        migrator.signal(signal.SIGCONT)
        answer = program.receive()
        assert answer["accepted"] if is_stored else answer == "StoreError"
        assert migrator.wait() == 0
    with TODAY.serve(old_postgres) as node:
        task_when(node, "before", state="Succeeded")
        assert node.http.get("/tasks/during").status_code == (200 if is_stored else 404)


@pytest.mark.parametrize("format", [1])
def test_a_program_of_format_1_fails_after_the_upgrade(program, old_postgres):
    with migrate(old_postgres) as migrator:
        assert migrator.wait() == 0
    assert program.call("stage", "late").endswith("Error")


def test_a_connected_program_is_told_to_upgrade(program, old_postgres):
    assert program.call("submit_as_a_connected_program", "before")["accepted"]
    with migrate(old_postgres) as migrator:
        assert migrator.wait() == 0
    assert "upgrade Sluicegate" in program.call("submit_as_a_connected_program", "after")
