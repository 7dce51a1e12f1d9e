"""Nodes of an earlier format and of today never work on one store at the same time."""

import signal

import pytest

from tests.releases.format_1 import HELD, end_leases
from tests.support.releases import TODAY, eventually, ready, submit, task_when

WAITING = "waiting for .*nodes of an earlier release are using it"


@pytest.fixture(params=["released", "released_2"])
def earlier(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_new_node_waits_for_the_old_and_then_takes_over(earlier, address, ending):
    with earlier.serve(address) as old, TODAY.node(address) as new:
        new.expect(WAITING)
        submit(old, "before", "pid")
        assert task_when(old, "before", done=True)["result"] == old.pid
        if ending == signal.SIGKILL:
            submit(old, "held", "hold")
            task_when(old, "held", progress=HELD)
        assert "upgrading" not in new.output

        old.signal(ending)
        old.wait()
        if ending == signal.SIGKILL:
            end_leases(address, seconds=0.3)
        with ready(new):
            submit(new, "after", "pid")
            assert task_when(new, "after", done=True)["result"] == new.pid
            task_when(new, "before", result=old.pid)
            if ending == signal.SIGKILL:
                task_when(new, "held", state="Succeeded", attempt=2)


def test_a_new_node_can_be_stopped_while_it_waits(earlier, address):
    with earlier.serve(address) as old, TODAY.node(address) as new:
        new.expect(WAITING)
        new.signal(signal.SIGTERM)
        assert new.wait() in (0, -signal.SIGTERM)
        assert "Traceback" not in new.output
        submit(old, "after", "echo")
        task_when(old, "after", state="Succeeded")


def test_an_old_node_refuses_to_start_on_the_new_format(earlier, address):
    with TODAY.python("-m", "sluicegate", "migrate", "--store", address) as migrator:
        assert migrator.wait() == 0
    with earlier.node(address) as old:
        assert old.wait() == 1
    assert "upgrade Sluicegate" in old.output


def test_an_old_node_that_wakes_on_the_new_format_fails_loudly(earlier, postgres_address):
    with earlier.serve(postgres_address) as old:
        submit(old, "held", "hold")
        task_when(old, "held", progress=HELD)
        old.signal(signal.SIGSTOP)
        end_leases(postgres_address)
        with TODAY.serve(postgres_address) as new:
            task_when(new, "held", state="Succeeded", attempt=2)
            old.signal(signal.SIGCONT)

            answer = old.http.post("/tasks", json={"id": "late", "kind": "echo", "input": 1})
            assert answer.status_code == 503
            old.expect("this node is too old for it: upgrade Sluicegate")

            def is_not_ready():
                assert old.http.get("/readyz").status_code == 503

            eventually(is_not_ready)
            assert new.http.get("/tasks/late").status_code == 404
