"""Each script passes on the real service, and breaks known rules once a bug is planted in it.

The scripts wait on the ledger or the store, and on the clock only where a feature does.
"""

import asyncio
from random import Random

import psutil
import pytest

from tests.support.postgres import find_binaries
from verification.campaign import faults
from verification.campaign.audit import Audit
from verification.campaign.checker import check
from verification.campaign.cluster import ASYNCHRONOUS_REPLICA, CAPACITY, cluster
from verification.campaign.episodes import Episodes
from verification.campaign.history import Waiting
from verification.campaign.work import FOREVER, Family, Order, Plan, Step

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
    await nodes.ledger.until("task", 1, lambda attempt: attempt.ending)  # It has left memory.
    assert (await nodes.calls.signal(first, "task")).status == 202


async def wake_a_node_before_its_step(nodes, first):
    tree = task(kind="tree") | {"input": Plan(freezes=True)}
    submitting = asyncio.create_task(nodes.calls.submit(first, tree))
    while psutil.Process(first.pid).status() != psutil.STATUS_STOPPED:
        await asyncio.sleep(0.01)
    with first.frozen():
        await nodes.nodes[1].start()
        await nodes.ledger.until("task", 2, lambda attempt: attempt.ending)
    await nodes.ledger.until("task", 1, lambda attempt: attempt.ending)
    await submitting


async def retry_a_parent(nodes, first):
    family = Family(leaves=[[Step()]], failures=1, fails_early=False)
    await nodes.calls.submit(first, task(kind="tree-retried") | {"input": family}, wait=30)


async def finish_a_task(nodes, first):
    await nodes.calls.submit(first, task(), wait=30)


async def roll_an_order_back(nodes, first):
    await nodes.calls.submit(first, task(kind="order") | {"input": Order(commits=False)}, wait=30)


async def upgrade_after_a_task(nodes, first):
    await finish_a_task(nodes, first)
    nodes.deploy()


async def fail_over_after_a_submit(nodes, first):
    await nodes.fail_over(nodes.calls.submit(first, task(delay=FOREVER), patience=5))


def beside_another_node(fault):
    async def script(nodes, first):
        await nodes.nodes[1].start()
        await fault(nodes, first, Random(1))

    return script


async def block_a_lone_node(nodes, first):
    await faults.block_the_loop(nodes, first, Random(1))
    for attempt in [each for each in nodes.history.attempts if each.kind == "coroutine"]:
        await nodes.ledger.until(attempt.id, attempt.number, lambda each: each.ending)


def playing(episode):
    return lambda nodes, first: episode(Episodes(nodes, Random(1)))


EPISODES = {
    "forgets_a_pause": (Episodes.pause_a_group, {"nothing_is_claimed_in_a_pause"}),
    "forgets_a_limit": (Episodes.limit_a_kind, {"a_stored_limit_holds"}),
    "forgets_a_capacity": (Episodes.fill_a_group, {"a_groups_capacity_holds"}),
    "forgets_a_rate": (Episodes.exceed_a_rate, {"a_rate_holds"}),
    "lets_a_group_take_all": (Episodes.crowd_a_group, {"a_groups_limit_holds"}),
    "only_delays_a_debounce": (Episodes.debounce, {"the_last_of_a_burst_wins"}),
    "stores_a_unique_task_twice": (Episodes.submit_uniquely, {"a_unique_task_is_alone"}),
    "runs_a_stale_task": (Episodes.let_expire, {"a_task_starts_in_time_or_expires"}),
    "skips_ticks_silently": (Episodes.watch_schedules, {"each_tick_is_run_or_counted_as_skipped"}),
    "only_answers_a_retry": (Episodes.retry_by_hand, {"a_retry_by_hand_runs"}),
    "stops_a_bulk_call_early": (
        Episodes.act_in_bulk,
        {"a_retry_by_hand_runs", "a_bulk_call_takes_all_that_match"},
    ),
    "cancels_more_than_it_is_asked": (Episodes.act_in_bulk, {"a_bulk_call_takes_no_other"}),
    "fails_the_neighbours_of_a_result": (Episodes.send_poison, {"only_a_rejected_item_fails"}),
    "refuses_the_neighbours_of_a_submit": (
        Episodes.send_poison,
        {"only_a_rejected_call_is_refused"},
    ),
    "announces_only_what_ran": (Episodes.let_expire, {"the_done_hook_sees_every_ending"}),
}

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
    "steps_without_its_lease": (
        "postgres",
        wake_a_node_before_its_step,
        {"no_recorded_step_runs_again"},
    ),
    "spawns_anew_in_a_retry": ("sqlite", retry_a_parent, {"a_name_starts_one_child"}),
    "prunes_too_soon": ("sqlite", finish_a_task, {"only_old_tasks_are_pruned"}),
    "submits_outside_the_transaction": (
        "postgres",
        roll_an_order_back,
        {"a_task_exists_if_its_transaction_committed"},
    ),
    "upgrades_without_the_results": (
        "sqlite-upgrade",
        upgrade_after_a_task,
        {"a_final_state_never_changes", "a_result_is_from_the_last_attempt"},
    ),
    "takes_silence_for_death": (
        "sqlite-shared",
        beside_another_node(faults.block_the_loop),
        {"a_busy_node_keeps_its_tasks", "attempts_never_overlap"},
    ),
    "starts_no_keeper": (
        "postgres",
        beside_another_node(faults.hold_the_gil),
        {"a_busy_node_keeps_its_tasks", "attempts_never_overlap"},
    ),
    "gives_up_after_a_stall": ("sqlite", block_a_lone_node, {"a_busy_node_keeps_its_tasks"}),
    ASYNCHRONOUS_REPLICA: ("failover", fail_over_after_a_submit, {"every_accepted_task_ends"}),
    **{bug: ("sqlite", playing(episode), rules) for bug, (episode, rules) in EPISODES.items()},
}


async def rules_broken(setup, script, folder, forks, bug):
    folder.mkdir()
    capacity = 1 if script is overfill_the_queue else CAPACITY
    async with cluster(setup, folder, forks, bug=bug, capacity=capacity) as nodes:
        await nodes.nodes[0].start()
        await script(nodes, nodes.nodes[0])
        await Audit(nodes).close()
    return sorted({violation.rule for violation in check(nodes.history)})


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED)
async def test_the_checker_catches_a_planted_bug(bug, tmp_path, forks, claim):
    setup, script, rules = PLANTED[bug]
    if not setup.startswith("sqlite") and not find_binaries():
        pytest.skip("PostgreSQL is not installed")

    async with asyncio.TaskGroup() as both:
        real = both.create_task(rules_broken(setup, script, tmp_path / "real", forks, ""))
        planted = both.create_task(rules_broken(setup, script, tmp_path / "planted", forks, bug))

    assert real.result() == []
    claim(f"a service that {bug.replace('_', ' ')} is caught by", planted.result(), sorted(rules))
