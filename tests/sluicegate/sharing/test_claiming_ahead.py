"""A node claims ahead when tasks are short, and no answer says that such a task has run."""

from types import SimpleNamespace

import pytest

from sluicegate.models import machine
from sluicegate.ownership import ahead
from sluicegate.store.commands import Advance, Claim, Confirm, Leave, NodeKind, Renew
from tests.support.sharing import settle, submit_for


@pytest.fixture
def eager(monkeypatch):
    """Each node claims ahead in its first commit, and keeps those tasks for an hour."""

    class Eager(ahead.Pace):
        claims = 0

        def note_claim(self, *_, **__):
            self.claims += 1
            self.tasks = 10 * (self.claims == 1)

    monkeypatch.setattr(ahead, "Pace", Eager)
    monkeypatch.setattr(ahead, "LONGEST_WAIT", 3600)


class Clock(machine.Machine):
    now = 0

    def monotonic(self):
        return self.now


async def shown(service, tasks):
    found = [await service.get(task.id) for task in tasks]
    for task in found:
        assert len(await service.attempts(task.id)) == task.attempt == bool(task.started_at)
    return [(task.state, task.attempt) for task in found]


async def test_a_task_that_waits_for_a_worker_is_taken_but_has_no_attempt(tenants, eager):
    web = await tenants.web()
    tasks = await submit_for(web, "---", "held")
    await settle(await tenants.node(concurrency=1))
    assert await shown(web, tasks) == [("Running", 1), ("Running", 0), ("Running", 0)]
    assert len(tenants.started) == 1

    tenants.gate.open()
    assert [(await web.wait(task.id)).attempt for task in tasks] == [1, 1, 1]


async def test_the_start_of_a_slow_task_is_confirmed(tenants, eager):
    web = await tenants.web()
    tasks = await submit_for(web, "-") + await submit_for(web, "--", "held")
    node = await tenants.node(concurrency=1)
    await tenants.gate.reached()
    await settle(node)
    assert await shown(web, tasks) == [("Succeeded", 1), ("Running", 1), ("Running", 0)]


async def test_a_cancel_says_not_started_and_a_shutdown_gives_the_rest_back(tenants, eager):
    web = await tenants.web()
    tasks = await submit_for(web, "---", "held")
    async with tenants.declare(concurrency=1):
        await tenants.gate.reached()
        assert (await web.cancel(tasks[1].id, None)).cleanup == "not_started"
    assert await shown(web, tasks) == [("Queued", 1), ("Cancelled", 0), ("Queued", 0)]
    assert len(tenants.started) == 1


async def test_an_idle_node_gets_what_a_busy_one_has_not_started(tenants, eager, monkeypatch):
    monkeypatch.setattr(ahead, "LONGEST_WAIT", 0.05)
    web = await tenants.web()
    await submit_for(web, "-", "held")
    tasks = await submit_for(web, "---")
    await tenants.node(concurrency=1)
    await tenants.node(concurrency=1)
    assert [(await web.wait(task.id)).attempt for task in tasks] == [1, 1, 1]


@pytest.mark.parametrize(
    ("group", "priority", "order"), [("a", 1, "a!aaa"), ("b", 0, "aa!aa"), ("a", 0, "aaaa!")]
)
async def test_a_new_task_takes_its_usual_place(tenants, eager, group, priority, order):
    web = await tenants.web()
    await submit_for(web, "aaaa", "held")
    node = await tenants.node(concurrency=1)
    await tenants.gate.reached()
    await submit_for(node, group, input="!", priority=priority)
    tenants.gate.open()
    await node.poll(until_idle=True)
    assert "".join(tenants.started) == order


async def test_groups_keep_the_turns_that_are_given_back(tenants, eager):
    await submit_for(await tenants.web(), "abcdefghijkl" * 2, "held")
    async with tenants.declare(concurrency=1):
        await tenants.gate.reached()
    tenants.gate.open()
    await (await tenants.node(concurrency=1)).poll(until_idle=True)
    assert "".join(tenants.started)[:13] == "abcdefghijkla"


async def test_a_pause_holds_back_what_its_node_has_claimed_ahead(tenants, eager):
    tasks = await submit_for(await tenants.web(), "--", "held")
    node = await tenants.node(concurrency=1)
    await tenants.gate.reached()
    await node.pause(kind="held")
    tenants.gate.open()
    await node.poll(until_idle=True)
    assert await shown(node, tasks) == [("Succeeded", 1), ("Queued", 0)]


@pytest.mark.parametrize("limits", [{"limit": 9}, {"rate": (9, 60)}])
@pytest.mark.parametrize("subject", [{"kind": "held"}, {"group": "a"}])
async def test_nothing_under_a_limit_is_claimed_ahead(tenants, eager, subject, limits):
    web = await tenants.web()
    await web.set_limits(**subject, **limits)
    tasks = await submit_for(web, "aa", "held")
    await settle(await tenants.node(concurrency=1))
    assert await shown(web, tasks) == [("Running", 1), ("Queued", 0)]


async def test_after_a_crash_nothing_is_said_that_nobody_knows(tenants, address):
    web = await tenants.web()
    tasks = await submit_for(web, "----")
    dying = tenants.clock.create_store(address, "dying", lambda: None)
    await dying.open()
    renew = Renew("dying", 1, 10**9, [NodeKind("note")])
    second = (await dying.commit([renew, Advance(), Claim(1, 0, 3)])).results[2].tasks[1]
    await dying.commit([Confirm([(second.seq, second.claim)]), Leave()])
    await dying.close()
    assert await shown(web, tasks) == [("Queued", 1), ("Queued", 1), ("Queued", 0), ("Queued", 0)]
    assert (await web.cancel(tasks[2].id)).cleanup == "unknown"

    await (await tenants.node()).poll(until_idle=True)
    # The dead node's handler may have seen the number 1, so no other run gets it.
    [attempt] = await web.attempts(tasks[3].id)
    assert (attempt.number, attempt.outcome) == (2, "succeeded")


@pytest.mark.parametrize(
    ("started", "ended", "commit", "tasks"),
    [
        (0, 0.001, 0.004, 100),  # The workers were idle for most of the commit.
        (0, 0.004, 0.004, 50),  # They were busy throughout.
        (0, 1, 1, 0),  # The commit waited for slow tasks.
        (-1, 0.001, 0.004, 0),  # Slow tasks happened to end in it.
    ],
)
def test_the_pace_is_what_the_node_will_start_in_a_commit(started, ended, commit, tasks):
    pace = ahead.Pace()
    with machine.replaced_by(clock := Clock()):
        pace.note_claim(0, has_free_workers=True)
        clock.now = ended
        for _ in range(50):
            pace.note_end(started)
        clock.now = commit
        pace.note_claim(commit, has_free_workers=True)
    assert pace.tasks == tasks


@pytest.mark.parametrize(("late", "wanted"), [(0.01, [9, 9, 9]), (1, [0, 0, 9])])
async def test_after_a_blocked_loop_nothing_is_claimed_ahead_for_a_while(late, wanted):
    given_back, found = [], []
    with machine.replaced_by(clock := Clock()):
        tasks = ahead.TasksAhead(given_back.append)
        tasks.add([SimpleNamespace(seq=1, claim=1, rank=0)])
        clock.now = ahead.LONGEST_WAIT + late
        assert (tasks.take(1), given_back) == ([], [(1, 1)])
        tasks.pace.tasks = 9
        for seconds in (0, 15, 15):
            clock.now += seconds
            found.append(tasks.wanted)
    assert found == wanted
