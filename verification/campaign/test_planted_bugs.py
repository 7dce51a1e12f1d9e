"""Each script passes on the real service, and breaks known rules once a bug is patched into it.

The scripts wait on the ledger, never on the clock, so a bug is caught every time.
"""

import asyncio

import pytest

from tests.support.postgres import find_binaries
from verification.campaign.checker import check
from verification.campaign.cluster import cluster
from verification.campaign.history import Waiting
from verification.campaign.work import FOREVER, Plan, Step

NEVER_ENDS = Step(work=FOREVER, cleanup=FOREVER)


def task(*steps, id="task", **fields):
    return {"id": id, "kind": "coroutine", "input": steps, **fields}


async def kill_after_a_202(nodes, first):
    assert (await nodes.calls.submit(first, task())).status == 202
    await first.kill()


async def start_a_node_beside_a_running_task(nodes, first):
    await nodes.calls.submit(first, task(NEVER_ENDS))
    await nodes.ledger.sign_of_life("task", 1)
    second = nodes.nodes[1]
    await second.start()
    latest = (await nodes.calls.get(second, "task")).task.attempt
    await nodes.ledger.sign_of_life("task", latest)
    await nodes.ledger.sign_of_life("task", 1)
    await first.kill()


async def cancel_a_slow_cleanup(nodes, first):
    await nodes.calls.submit(first, task(NEVER_ENDS))
    await nodes.ledger.sign_of_life("task", 1)
    await nodes.calls.cancel(first, "task", wait=0)
    await nodes.ledger.sign_of_life("task", 1)
    await first.kill()


async def cancel_a_running_cleanup(nodes, first):
    for kind in ("coroutine", "thread"):
        step = Step(cleanup=0.001, cleans_until_stopped=True)
        await nodes.calls.submit(first, task(step, id=kind, kind=kind))
        await nodes.ledger.until(kind, 1, lambda attempt: attempt.is_cleaning)
        await nodes.calls.cancel(first, kind, wait=30)


async def overfill_the_queue(nodes, first):
    answers = [await nodes.calls.submit(first, task(id=id, delay=FOREVER)) for id in "ab"]
    assert [answer.status for answer in answers] == [202, 429]
    for answer in answers:
        await nodes.calls.cancel(first, answer.id)


async def wake_a_node_whose_task_has_moved(nodes, first):
    await nodes.calls.submit(first, task(Step(FOREVER, stubborn=True), Step(FOREVER)))
    await nodes.ledger.sign_of_life("task", 1)
    with first.frozen():
        await nodes.nodes[1].start()
        await nodes.ledger.sign_of_life("task", 2)
    await nodes.ledger.sign_of_life("task", 1)
    await first.terminate()  # attempt 1 returns a result, and its node tries to store it


async def start_a_tree(nodes, first, plan, reason):
    """Returns once it waits for that reason, or is done."""
    answer = await nodes.calls.submit(first, {"id": "task", "kind": "tree", "input": plan})
    while not (answer.task.done or answer.task.waiting == Waiting(reason)):
        answer = await nodes.calls.get(first, "task")


async def return_before_a_child(nodes, first):
    plan = Plan(children=[Plan(receives=True)], awaits_children=False)
    await start_a_tree(nodes, first, plan, "children")  # The audit sends the child's signal.


async def cancel_a_waiting_tree(nodes, first):
    await start_a_tree(nodes, first, Plan(children=[Plan()], receives=True), "signal")
    await nodes.calls.cancel(first, "task", wait=30)


async def signal_a_waiting_task(nodes, first):
    await start_a_tree(nodes, first, Plan(receives=True), "signal")
    assert (await nodes.calls.signal(first, "task")).status == 202


PLANTED = {
    "accepts_before_commit": ("sqlite", kill_after_a_202, {"every_accepted_task_ends"}),
    "recovers_from_the_living": (
        "sqlite-shared",
        start_a_node_beside_a_running_task,
        {"attempts_never_overlap"},
    ),
    "cancels_without_waiting": (
        "sqlite",
        cancel_a_slow_cleanup,
        {
            "nothing_runs_after_its_cancel",
            "cleanup_is_reported_truly",
            "a_final_state_never_changes",
        },
    ),
    "cuts_a_cleanup_short": ("sqlite", cancel_a_running_cleanup, {"no_cleanup_is_cut_short"}),
    "counts_after_storing": ("sqlite", overfill_the_queue, {"no_refused_task_exists"}),
    "writes_without_fencing": (
        "postgres",
        wake_a_node_whose_task_has_moved,
        {"a_result_is_from_the_last_attempt"},
    ),
    "ends_before_its_children": (
        "sqlite",
        return_before_a_child,
        {"no_task_is_done_before_its_descendants"},
    ),
    "forgets_an_undo": ("sqlite", cancel_a_waiting_tree, {"every_undo_of_an_aborted_tree_runs"}),
    "misses_a_wake_up": (
        "sqlite",
        signal_a_waiting_task,
        {"no_wake_up_is_lost", "every_accepted_task_ends"},
    ),
    "repeats_a_step": ("sqlite", signal_a_waiting_task, {"no_recorded_step_runs_again"}),
}


async def rules_broken(setup, script, folder, bug):
    folder.mkdir()
    async with cluster(setup, folder, bug=bug, capacity=1) as nodes:
        await nodes.nodes[0].start()
        await script(nodes, nodes.nodes[0])
        await nodes.audit()
    return sorted({violation.rule for violation in check(nodes.history)})


@pytest.mark.parametrize("bug", PLANTED)
async def test_the_checker_catches_a_planted_bug(bug, tmp_path, claim):
    setup, script, rules = PLANTED[bug]
    if setup == "postgres" and not find_binaries():
        pytest.skip("PostgreSQL is not installed")

    async with asyncio.TaskGroup() as both:
        real = both.create_task(rules_broken(setup, script, tmp_path / "real", ""))
        planted = both.create_task(rules_broken(setup, script, tmp_path / "planted", bug))

    assert real.result() == []
    claim(f"a service that {bug.replace('_', ' ')} is caught by", planted.result(), sorted(rules))
