"""Bugs in the model. A check only compares it with a store, so it finds a bug on either side.

Each function here replaces the model's method that its decorator names. It gets the honest method
first, then the model, and then the method's arguments.
"""

import dataclasses
import math
from unittest.mock import patch

from msgspec.structs import replace

from sluicegate.models.tasks import TaskState
from sluicegate.store import constants

from . import state
from .reads import Model

SECOND = 1_000_000


def instead_of(method):
    """Makes the function into a class, to go before a model among the bases of a planted one."""
    name = method.__name__

    def make_class(wrong):
        def call(model, *arguments, **options):
            return wrong(getattr(super(bug, model), name), model, *arguments, **options)

        bug = type(wrong.__name__, (), {name: call})
        return bug

    return make_class


def planted(bug, model_type=Model):
    return type(bug.__name__, (bug, model_type), {})


def _without_a_budget(honest, *arguments):
    with patch.object(state, "BYTE_BUDGET", math.inf):
        return honest(*arguments)


def _ignoring_pauses(model, *, of_groups):
    limits = {key: each for key, each in model.limits.items() if key[0] == of_groups}
    resumed = {key: replace(each, is_paused=0) for key, each in limits.items()}
    return patch.dict(model.limits, resumed)


# Claims and limits


@instead_of(Model._turn)
def priority_is_ignored(honest, model, task):
    return honest(task)[1:]


@instead_of(Model.claimed)
def a_stale_claim_counts(honest, model, seq, claim):
    return next((task for task in model.where(seq=seq) if task.node), None)


@instead_of(Model.advance)
def a_delay_ends_late(honest, model, me, command):
    just_due = model.where(is_delayed=True, run_at=model.now, ended_at=None)
    result = honest(me, command)
    for task in just_due:
        task.is_delayed = True
    return result


@instead_of(Model.wait_of)
def a_limit_is_passed(honest, model, options, also_started=0):
    return honest(options, also_started - (honest(options, also_started) == "limit"))


@instead_of(Model.wait_of)
def a_rate_is_passed(honest, model, options, also_started=0):
    return honest(options, also_started - (honest(options, also_started) == "rate"))


@instead_of(Model.has_slot)
def process_slots_are_passed(honest, model, node, task, chosen, slots, process_slots):
    return honest(node, task, chosen, slots, process_slots + 1)


@instead_of(Model.choose)
def a_paused_kind_starts(honest, model, *arguments):
    with _ignoring_pauses(model, of_groups=False):
        return honest(*arguments)


@instead_of(Model.choose)
def a_claim_has_no_budget(honest, model, *arguments):
    return _without_a_budget(honest, *arguments)


@instead_of(Model._may_go_ahead)
def any_task_goes_ahead(honest, model, me, task):
    return True


# Leases and crashes


@instead_of(Model.renew)
def a_task_ahead_crashes(honest, model, me, command):
    for task in model.where(is_ahead=True):
        task.is_ahead = not (task.node and model._is_dead(model.nodes[task.node]))
    return honest(me, command)


@instead_of(Model._is_dead)
def a_lease_never_runs_out(honest, model, node):
    return node.is_known_dead


@instead_of(Model._was_out)
def an_outage_costs_leases(honest, model):
    return False


@instead_of(Model._has_lapsed)
def a_lapsed_node_claims(honest, model, node):
    return False


@instead_of(Model._crashes_to_fail)
def a_lone_culprit_lives_on(honest, model, tasks):
    return constants.CRASHES_TO_FAIL


@instead_of(Model._are_light_enough)
def suspects_weigh_nothing(honest, model, crashes):
    return True


@instead_of(Model._runs_one_alone)
def no_suspect_runs_alone(honest, model, crashes):
    return False


@instead_of(Model._end_attempt)
def every_attempt_is_kept(honest, model, *arguments):
    with patch.object(constants, "KEPT_ATTEMPTS", 10**9):
        honest(*arguments)


# Admission and keys


@instead_of(Model._has_room)
def one_task_too_many_fits(honest, model, capacity):
    return honest(capacity + 1)


@instead_of(Model._has_room)
def staged_tasks_take_no_room(honest, model, capacity):
    return honest(capacity + len(model.where(bound="capacity", is_staged=True)))


@instead_of(Model._pass_keys)
def the_newest_gets_the_key(honest, model, tasks):
    newest_first = model.where(ended_at=None)[::-1]
    with patch.object(model, "where", lambda **_: newest_first):
        honest(tasks)


@instead_of(Model.requeue)
def a_retry_by_hand_never_gets_its_key(honest, model, me, command):
    with patch.object(model, "_pass_keys"):
        return honest(me, command)


@instead_of(Model._debounce)
def a_debounce_ends_too_soon(honest, model, task, superseded):
    honest(task, superseded)
    task.first_sent -= 3 * SECOND


@instead_of(Model._superseded_by)
def a_debounce_supersedes_nothing(honest, model, new):
    return []


@instead_of(Model._alias_if_unique)
def unique_ignores_a_running_task(honest, model, new):
    return any(task.state == TaskState.QUEUED for task in model._alike(new)) and honest(new)


@instead_of(Model.expiring)
def a_started_task_expires(honest, model):
    return [task for task in model.where(ended_at=None) if task.expires_at]


@instead_of(Model._create)
def a_task_expires_late(honest, model, new, seq):
    return honest(replace(new, expires=new.expires and 2 * new.expires), seq)


# Groups


@instead_of(Model.enter_lane)
def a_new_group_goes_first(honest, model, task):
    model.turns.setdefault((task.bound_by, task.kind), {None: 0})
    honest(task)


@instead_of(Model._end_turns)
def a_group_keeps_its_turn(honest, model, *arguments):
    pass


@instead_of(Model._end_turns)
def a_scarce_kind_loses_its_turn(honest, model, node, tasks, *slots):
    for task in tasks:
        model.last_turn += 1
        for lane, turns in model.turns.items():
            if lane[0] == task.bound_by:
                turns[task.new.priority] = model.last_turn


@instead_of(Model._place)
def a_turn_is_spent_at_every_priority(honest, model, task):
    return -task.new.priority, max(model.turns.get((task.bound_by, task.kind), {None: 0}).values())


@instead_of(Model.reserved)
def a_group_reserves_no_slot(honest, model, *arguments):
    return 0


@instead_of(Model._return_turns)
def a_task_given_back_spends_its_turn(honest, model, runs):
    pass


@instead_of(Model.group_room)
def a_group_ignores_its_pause(honest, model, group):
    with _ignoring_pauses(model, of_groups=True):
        return honest(group)


@instead_of(Model.usual_group_limit)
def the_highest_group_limit_holds(honest, model):
    limits = (node.renew.group_limit or constants.NO_BOUND for node in model.nodes.values())
    return max(limits, default=0)


@instead_of(Model.group_capacity)
def a_groups_capacity_is_passed(honest, model, group, *bounds):
    capacity = honest(group, *bounds)
    return None if capacity == len(model.where(bound="capacity", bound_by=group)) else capacity


@instead_of(Model._start)
def a_groups_rate_is_not_counted(honest, model, me, task):
    claimed = honest(me, task)
    model.starts = [each for each in model.starts if each[0] != f" {task.bound_by}"]
    return claimed


# Pages, prunes and bulk calls


@instead_of(Model.page)
def a_page_has_no_budget(honest, model, *arguments):
    return _without_a_budget(honest, *arguments)


@instead_of(Model.prune)
def a_prune_has_no_budget(honest, model, *arguments):
    return _without_a_budget(honest, *arguments)


@instead_of(Model._matches)
def until_is_inclusive(honest, model, task, asked):
    return honest(task, replace(asked, until=asked.until and asked.until + 1))


@instead_of(Model._matches)
def a_bulk_call_takes_later_tasks(honest, model, task, asked):
    is_taken = asked.action is None or model._takes(task, model.snapshot(task, "none"), asked)
    return is_taken and honest(task, replace(asked, action=None))


@instead_of(Model._takes)
def superseded_tasks_are_retried(honest, model, task, shown, asked):
    return honest(task, dataclasses.replace(shown, error=None), asked)


@instead_of(Model._takes)
def a_cancel_takes_what_has_moved_on(honest, model, task, shown, asked):
    return honest(task, shown, replace(asked, began=math.inf))


@instead_of(Model.bulk)
def a_bulk_delete_deletes_nothing(honest, model, me, command):
    with patch.dict(model.tasks if command.filter.action == "delete" else {}):
        return honest(me, command)


# Trees


@instead_of(Model._cancel_children)
def a_cancel_misses_the_children(honest, model, task):
    with patch.object(model, "cancels", {}):
        honest(task)


@instead_of(Model._tell_parent)
def a_child_keeps_its_undos(honest, model, child):
    with patch.object(child, "undos", {}):
        return honest(child)


@instead_of(Model._add_signal)
def a_signal_is_not_delivered(honest, model, new):
    with patch.object(model, "_deliver"):
        return honest(new)


@instead_of(Model.park)
def a_park_misses_a_wake_up(honest, model, me, command):
    with patch.object(model, "_wake"):
        honest(me, command)


@instead_of(Model._add_children)
def a_cancelled_task_can_spawn(honest, model, group):
    verdict = honest(group)
    return "ok" if verdict == "refused" and model.claimed(group.seq, group.claim) else verdict


@instead_of(Model._tell_parent)
def a_failed_map_goes_on(honest, model, child):
    with patch.object(model, "cancels", {}):
        honest(child)


@instead_of(Model.awaits_cancel)
def a_claim_outruns_a_cancel(honest, model, task):
    return False


# Schedules


@instead_of(Model._is_current)
def a_stale_tick_counts(honest, model, me, tick):
    if tick.seen is not None and tick.name in model.schedules:
        tick = replace(tick, seen=model.schedules[tick.name].settled_at)
    return honest(me, tick)


@instead_of(Model._is_current)
def an_old_version_ticks(honest, model, me, tick):
    schedule = model.schedules.get(tick.name)
    return honest(me, replace(tick, version=schedule and schedule.new.version))


@instead_of(Model._is_current)
def a_tick_is_never_too_late(honest, model, me, tick):
    return honest(me, replace(tick, task=None))


@instead_of(Model._may_tick)
def any_node_ticks(honest, model, me, schedule):
    return not schedule.is_paused


@instead_of(Model._may_tick)
def a_pause_stops_no_tick(honest, model, me, schedule):
    return honest(me, dataclasses.replace(schedule, is_paused=False))


@instead_of(Model._obstacle)
def runs_pile_up(honest, model, tick):
    return None if (obstacle := honest(tick)) == "last_run" else obstacle


@instead_of(Model._advance)
def a_full_queue_loses_a_tick(honest, model, schedule, tick, outcome):
    honest(schedule, tick, "submitted" if outcome == "capacity" else outcome)


@instead_of(Model._define)
def a_new_version_does_not_wait(honest, model, me, new, most):
    declarers = model.declarers.pop(new.name, set()) if new.is_declared else set()
    verdict = honest(me, new, most)
    model.declarers[new.name] |= declarers
    return verdict


@instead_of(Model._rewind)
def a_jump_of_the_clock_silences_a_schedule(honest, model):
    pass


@instead_of(Model._define)
def one_schedule_too_many_fits(honest, model, me, new, most):
    return honest(me, new, most + 1)


@instead_of(Model._amend)
def a_resume_makes_up_ticks(honest, model, name, action):
    if (schedule := model.schedules.get(name)) is None:
        return honest(name, action)
    with patch.object(schedule, "settled_at", schedule.settled_at):
        return honest(name, action)


# Quotas


@instead_of(Model._kept_by)
def small_steps_starve_a_large_one(honest, model, record):
    return {}


@instead_of(Model._stands)
def a_lost_claim_keeps_its_slot(honest, model, slots, name):
    return slots.claim or honest(slots, name)


@instead_of(Model._spend)
def an_estimate_is_never_refunded(honest, model, name, at, units):
    honest(name, at, max(units, 0))
