"""A release runs beside another of its format, and can be rolled back."""

import signal
import sqlite3
from contextlib import ExitStack, closing

import pytest

from sluicegate.store import is_postgres
from tests.releases import next_version
from tests.releases.calls import HELD, end_leases
from tests.releases.next_version import NEEDS_APPROVAL
from tests.support import postgres
from tests.support.releases import TODAY, submit, task_when

AT_LIMIT = {"reason": "limit", "detail": None}


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return next_version.build(tmp_path_factory.mktemp("next"))


def approve_all(address):
    if is_postgres(address):
        postgres.execute(address, "UPDATE sluicegate.tasks SET note = NULL")
    else:
        with closing(sqlite3.connect(address, timeout=30, isolation_level=None)) as connection:
            connection.execute("UPDATE tasks SET note = NULL")


def stop(node):
    node.signal(signal.SIGTERM)
    assert node.wait() == 0
    assert "ERROR" not in node.output


def test_the_next_release_runs_beside_this_one_and_is_rolled_back(later, address):
    with ExitStack() as nodes:
        # Today's node has its one worker in a task while the next release installs its rules.
        today = nodes.enter_context(TODAY.serve(address, "--concurrency=1"))
        submit(today, "held", "limited", key="k")
        task_when(today, "held", progress=HELD)
        newer = nodes.enter_context(later.serve(address))

        # They share tasks, keys and limits, and each admits by its own rule.
        submit(today, "for_newer", "pid", note=NEEDS_APPROVAL)
        assert task_when(today, "for_newer", done=True)["result"] == newer.pid
        submit(newer, "behind", "echo", key="k")
        submit(newer, "unapproved", "pid", note=NEEDS_APPROVAL, key="other", delay=0.001)
        submit(newer, "withdrawn", "pid", note=NEEDS_APPROVAL)
        submit(newer, "over_limit", "limited")
        for node in (today, newer):
            task_when(node, "held", state="Running", attempt=1)
            task_when(node, "behind", waiting={"reason": "key", "detail": "held"})
            task_when(node, "over_limit", waiting=AT_LIMIT)
            task_when(node, "unapproved", waiting=AT_LIMIT)
            assert len(node.http.get("/tasks").json()["tasks"]) == 6
        assert today.http.post("/tasks/over_limit/cancel").json()["state"] == "Cancelled"

        # The rollback starts today's code afresh, and it recovers what the killed nodes had.
        submit(newer, "left_running", "hold")
        task_when(today, "left_running", progress=HELD)
        newer.kill()
        today.kill()
        assert "ERROR" not in today.output + newer.output
        if is_postgres(address):
            postgres.execute(address, "UPDATE sluicegate.nodes SET timeout = -1")
            end_leases(address)
        again = nodes.enter_context(TODAY.serve(address))
        for id in ("held", "left_running", "behind"):
            task_when(again, id, state="Succeeded")
        submit(again, "after", "pid", note=NEEDS_APPROVAL, priority=-1)
        assert task_when(again, "after", done=True)["result"] == again.pid

        # It leaves alone a wait that it does not know, but can still cancel the task.
        task_when(again, "unapproved", waiting=AT_LIMIT, attempt=0)
        assert again.http.post("/tasks/withdrawn/cancel").json()["state"] == "Cancelled"

        # When the next release is back and ends that wait, today's node runs the task.
        approve_all(address)
        newer = nodes.enter_context(later.serve(address, "--concurrency=0"))
        assert task_when(newer, "unapproved", done=True)["result"] == again.pid
        stop(newer)
        stop(again)
