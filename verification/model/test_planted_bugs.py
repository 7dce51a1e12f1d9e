"""The check can fail, and its short runs reach the rare rules."""

from contextlib import nullcontext

import pytest

from tests.support.postgres import fresh_database
from verification.model import bugs
from verification.model.check import Disagreement, check
from verification.model.workload import MIXES

SEEDS = range(8)  # One is usually enough, but which one changes with the workload.

# Each bug has the mix that finds it.
BUGS = {
    bugs.priority_is_ignored: "many_kinds",
    bugs.one_task_too_many_fits: "everything",
    bugs.a_stale_claim_counts: "retries",
    bugs.the_newest_gets_the_key: "keys",
    bugs.a_delay_ends_late: "everything",
    bugs.a_limit_is_passed: "limits",
    bugs.a_rate_is_passed: "limits",
    bugs.process_slots_are_passed: "limits",
    bugs.any_task_goes_ahead: "limits",
    bugs.a_task_ahead_crashes: "leases",
    bugs.a_lease_never_runs_out: "leases",
    bugs.an_outage_costs_leases: "leases",
    bugs.a_lapsed_node_claims: "leases",
    bugs.a_lone_culprit_lives_on: "deaths",
    bugs.suspects_weigh_nothing: "suspects",
    bugs.no_suspect_runs_alone: "suspects",
    bugs.every_attempt_is_kept: "retries",
    bugs.a_claim_has_no_budget: "large",
    bugs.a_page_has_no_budget: "large",
    bugs.a_prune_has_no_budget: "large",
    bugs.a_new_group_goes_first: "groups",
    bugs.a_group_keeps_its_turn: "groups",
    bugs.a_turn_is_spent_at_every_priority: "priorities",
    bugs.a_group_reserves_no_slot: "queues",
    bugs.a_task_given_back_spends_its_turn: "groups",
    bugs.a_scarce_kind_loses_its_turn: "steering",
    bugs.a_group_ignores_its_pause: "steering",
    bugs.the_highest_group_limit_holds: "steering",
    bugs.a_groups_capacity_is_passed: "groups",
    bugs.a_debounce_ends_too_soon: "repeats",
    bugs.a_started_task_expires: "repeats",
    bugs.until_is_inclusive: "bulk",
    bugs.a_bulk_call_takes_later_tasks: "bulk",
    bugs.superseded_tasks_are_retried: "bulk",
    bugs.a_cancel_takes_what_has_moved_on: "bulk",
    bugs.staged_tasks_take_no_room: "keys",
}


def empty_store(request, bug, seed):
    if bug is bugs.staged_tasks_take_no_room:  # Only PostgreSQL stages tasks.
        return fresh_database(request.getfixturevalue("postgres_server"))
    return nullcontext(str(request.getfixturevalue("tmp_path") / f"{seed}.db"))


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
async def test_a_planted_bug_is_found(request, bug):
    with pytest.raises(Disagreement):
        for seed in SEEDS:
            with empty_store(request, bug, seed) as address:
                await check(address, MIXES[BUGS[bug]], seed, bugs.planted(bug))


async def test_a_peek_that_misses_work_is_found(tmp_path):
    class IgnoresProcessSlots:
        def peek(self, slots, process_slots):
            return super().peek(slots, 0)

    with pytest.raises(Disagreement, match=r"^peek"):
        for seed in SEEDS:
            address = str(tmp_path / f"{seed}.db")
            await check(address, MIXES["limits"], seed, store_bug=IgnoresProcessSlots)
