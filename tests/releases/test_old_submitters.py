"""A released program that submits with `connection=` works before, during and after the upgrade."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest

from tests.releases.answers import timeless
from tests.support.releases import TODAY, eventually, task_when


@pytest.fixture
def program(shared_old_program, old_postgres):
    shared_old_program.call("connect", old_postgres)
    return shared_old_program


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


def test_when_they_wait_for_each_other_the_upgrade_gives_way(program, old_postgres):
    program.call("execute", "BEGIN")
    assert program.call("stage", "first")["accepted"]
    with frozen_upgrade(old_postgres, step=1) as migrator:
        program.call("execute", "CREATE TEMP TABLE orders ()")  # This renews its cached plans.
        program.send("stage", "second")
        wait_until_a_call_is_blocked(old_postgres)
        migrator.signal(signal.SIGCONT)
        answer = program.receive()
        assert answer != "DeadlockDetectedError"
        assert answer["accepted"]
        program.call("execute", "COMMIT")
        assert migrator.wait() == 0


def test_a_call_that_arrives_during_the_upgrade_waits_and_is_answered(program, old_postgres):
    assert program.call("stage", "before")["accepted"]  # Its statement is now prepared.
    with frozen_upgrade(old_postgres, step=3) as migrator:
        program.send("stage", "during", "its input")
        wait_until_a_call_is_blocked(old_postgres)
        migrator.signal(signal.SIGCONT)
        assert program.receive()["accepted"]
        assert migrator.wait() == 0
    with TODAY.serve(old_postgres) as node:
        task_when(node, "during", result="its input")


def test_a_snapshot_from_before_the_upgrade_is_told_to_try_again(program, old_postgres):
    program.call("execute", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    with migrate(old_postgres) as migrator:
        assert migrator.wait() == 0
    assert program.call("stage", "new")["accepted"]
    assert program.call("stage", "plain") == "SerializationError"
    program.call("execute", "ROLLBACK")
    assert not program.call("stage", "plain")["accepted"]
