"""A tree whose node is killed, frozen or left without an answer, at each of its commits."""

import asyncio
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest

from sluicegate import OutcomeUnknown
from sluicegate.ownership import committer, journal
from sluicegate.store import is_postgres
from tests.support import postgres, refunds, sample_tree
from tests.support.gates import Gate
from tests.support.servers import ROOT, environment
from tests.support.trees import children, outcomes

FEWEST_COMMITS = 20
STEPS_AND_LEAVES = ["first", "a", "a-step", "b", "b-step", "needed-undo"]


class Forks:
    """Nodes in processes of their own, which start quickly as their parent has done the imports."""

    def __init__(self, parent):
        self._parent = parent

    async def start(self, *arguments):
        self._parent.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")
        return await self.next_status()

    async def next_status(self):
        line = await asyncio.wait_for(self._parent.stdout.readline(), 60)
        return tuple(map(int, line.split()))


@pytest.fixture
async def forks():
    parent = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", sample_tree.__name__),
        cwd=ROOT,
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,
    )
    yield Forks(parent)
    os.killpg(parent.pid, signal.SIGKILL)
    await parent.communicate(b"")


@pytest.fixture
def tried(tmp_path):
    (path := tmp_path / "tried").touch()
    return path


def expire_leases(address):
    if is_postgres(address):
        postgres.execute(address, "UPDATE sluicegate.nodes SET expires_at = 0")
    else:
        with closing(sqlite3.connect(address)) as connection, connection:
            connection.execute("UPDATE nodes SET expires_at = 0")


async def descendants(service, task_id):
    below = await children(service, task_id)
    return below + [task for each in below for task in await descendants(service, each.id)]


async def finish_and_check(service, task_id, ledger):
    """Returns how often each step and handler began, and the tree's tasks."""
    top = await sample_tree.finish(service, task_id)
    assert (top.state, top.result) == ("Succeeded", ["first", "a-step", "b-step", "signal"])
    tasks = [top, *await descendants(service, task_id)]
    assert Counter((each.kind, each.state) for each in tasks) == {
        ("top", "Succeeded"): 1,
        ("middle", "Succeeded"): 1,
        ("leaf", "Succeeded"): 2,
        ("doomed", "Failed"): 1,
        ("undo", "Succeeded"): 1,
    }
    for task in tasks:
        if output := {"top": ["before", "after"], "leaf": ["leaf"]}.get(task.kind):
            chunks = [(each.attempt, each.value) async for each in service.output(task.id)]
            assert len(chunks) == len(set(chunks))
            assert [value for attempt, value in chunks if attempt == task.attempt] == output

    stored, runs = set(), Counter()
    for event, name in map(str.split, ledger.read_text().splitlines()):
        if event == "ran":
            assert name not in stored, f"{name} ran again in {task_id}"
            runs[name] += 1
        else:
            stored.add(name)
    assert stored == runs.keys() == {"top", "middle", *STEPS_AND_LEAVES}
    return runs, tasks


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_nothing_finished_runs_again_after_a_kill_at_any_commit(
    address, forks, tmp_path, tried, moment
):
    repeated = set()
    for number in itertools.count(1):
        task_id = f"killed-at-{number}"
        ledger = tmp_path / task_id
        _, status = await forks.start("die", address, ledger, task_id, moment, tried)
        if status == 0:
            break
        assert os.WTERMSIG(status) == signal.SIGKILL
        if is_postgres(address):  # On SQLite, a node's death shows at once.
            expire_leases(address)
        service = sample_tree.create_service(address, ledger)
        async with sample_tree.running(service):
            runs, _ = await finish_and_check(service, task_id, ledger)
        repeated |= {name for name in STEPS_AND_LEAVES if runs[name] > 1}
    assert number > FEWEST_COMMITS
    # A kill just before a commit repeats the work that it would have stored.
    assert repeated >= set(STEPS_AND_LEAVES if moment == "before" else "ab")


async def test_nothing_runs_twice_when_the_answer_to_any_commit_is_lost(
    address, tmp_path, tried, monkeypatch
):
    for module in (committer, journal):
        monkeypatch.setattr(module, "RETRY_INTERVAL", 0)
    losses, ledger, is_untried = [], tmp_path / "ledger", sample_tree.untried(tried)

    def is_chosen(changes):
        return number not in losses and is_untried(changes)

    def lose_answer():
        losses.append(number)
        raise OutcomeUnknown("the answer was lost")

    number, service = 0, sample_tree.create_service(address, ledger)
    async with sample_tree.running(service, "after", is_chosen, lose_answer):
        for number in itertools.count(1):
            ledger.write_text("")
            runs, tasks = await finish_and_check(service, f"lost-at-{number}", ledger)
            assert {runs[name] for name in STEPS_AND_LEAVES} == {1}
            assert {each.attempt for each in tasks} == {1}
            if number not in losses:
                break
    assert number > FEWEST_COMMITS


async def test_a_frozen_nodes_late_step_is_refused(address, forks, tmp_path):
    ledger, gate = tmp_path / "ledger", Gate()

    async def step():
        await gate.hold()
        return os.getpid()

    pid, status = await forks.start("freeze", address, ledger, "x")
    assert os.WIFSTOPPED(status)
    expire_leases(address)
    service = sample_tree.create_service(address, tmp_path / "unread")
    service.state.step = step
    async with service:
        await gate.reached()
        os.kill(pid, signal.SIGCONT)
        assert await forks.next_status() == (pid, 0)
        assert (ledger.read_text(), await service.steps("x")) == ("refused whose\n", [])
        gate.open()
        assert (await service.wait("x")).result == os.getpid()
        assert await outcomes(service, "x") == ["crashed", "succeeded"]


async def test_a_kill_at_any_moment_of_a_transaction_leaves_one_row(postgres_store, forks, tried):
    postgres.execute(postgres_store, refunds.TABLE)
    for number in itertools.count(1):
        id = str(number)
        _, status = await forks.start(
            "refund_until", postgres_store, id, signal.SIGKILL, number, tried
        )
        expire_leases(postgres_store)
        async with refunds.create_service(postgres_store) as service:
            assert await service.result(await service.submit("refund", id=id)) == 5
        assert refunds.count_refunds(postgres_store) == number
        if status == 0:
            break
    assert len(set(tried.read_text().splitlines())) == 5


@pytest.mark.parametrize("moment", ["before the function", "before its commit", "after its commit"])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_frozen_node_that_wakes_late_adds_no_row(
    postgres_store, forks, tried, moment, is_cancelled
):
    postgres.execute(postgres_store, refunds.TABLE)
    pid, status = await forks.start(
        "refund_until", postgres_store, "x", signal.SIGSTOP, moment, tried
    )
    assert os.WIFSTOPPED(status)
    assert refunds.count_refunds(postgres_store) == (moment == "after its commit")
    service = refunds.create_service(postgres_store)
    if is_cancelled:
        async with service.connect():
            await service.cancel("x", wait=0)
    expire_leases(postgres_store)
    async with service:
        assert (await service.wait("x")).state == ("Cancelled" if is_cancelled else "Succeeded")
        os.kill(pid, signal.SIGCONT)
        assert await forks.next_status() == (pid, 0)
        rows = int(not is_cancelled or moment == "after its commit")
        assert refunds.count_refunds(postgres_store) == len(await service.steps("x")) == rows
