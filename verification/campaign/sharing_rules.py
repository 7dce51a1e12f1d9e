"""The promises of groups, pauses, limits and rates, in the form of those in `checker`."""

import math
from collections import defaultdict

from verification.campaign.evidence import more_at_once_than
from verification.campaign.history import grouped, seconds
from verification.campaign.work import GROUP_CAPACITY, GROUP_LIMIT, RATE


def nothing_is_claimed_in_a_pause(evidence):
    claims = _claims_by_target(evidence)
    for target, spans in evidence.in_force("paused").items():
        for _, since, until in spans:
            for task, run, earliest in claims[target]:
                if since < earliest and run.first < until:
                    yield task.id, f"attempt {run.number} began while {target[1]} was paused"


def a_groups_limit_holds(evidence):
    steered = evidence.in_force("limit")
    for target, claims in _claims_by_target(evidence).items():
        if target[0] == "group" and target not in steered:
            yield from _over_the_limit(claims, GROUP_LIMIT, -math.inf, math.inf)


def a_stored_limit_holds(evidence):
    claims = _claims_by_target(evidence)
    for target, spans in evidence.in_force("limit").items():
        for span in spans:
            yield from _over_the_limit(claims[target], *span)


def a_rate_holds(evidence):
    """The ledger cannot tell the moment of a claim, so this takes each task's `started_at`."""
    claims = _claims_by_target(evidence)
    rates = evidence.in_force("rate") | {("kind", "rated"): [(RATE, -math.inf, math.inf)]}
    for target, spans in rates.items():
        for (most, period), since, until in spans:
            starts = sorted(
                (seconds(task.started_at), task.id)
                for task, run, earliest in claims[target]
                if run.number == task.attempt and since < earliest and run.first < until
            )
            for (first, _), (last, task_id) in zip(starts, starts[most:], strict=False):
                if last - first < period - 1e-5:
                    yield task_id, f"{most + 1} started within {last - first:.3f} s"


def a_groups_capacity_holds(evidence):
    """A root that has had no attempt was Queued until it was due. A node may then have had it."""
    steered = evidence.in_force("capacity")
    unstarted = (
        task
        for task in evidence.history.stored.values()
        if task.group and task.done and not (task.parent or task.attempt)
    )
    for group, tasks in grouped(unstarted, lambda task: task.group).items():
        spans = steered.get(("group", group), [(GROUP_CAPACITY, -math.inf, math.inf)])
        queued = []
        for task in sorted(tasks, key=lambda task: seconds(task.accepted_at)):
            at = seconds(task.accepted_at)
            queued = [t for t in queued if min(seconds(t.ended_at), seconds(t.run_at)) > at]
            queued.append(task)
            for most, since, until in spans:
                answers = [each for each in evidence.asked(task.id, "submit") if each.status == 202]
                if len(queued) > most and any(since < a.sent < a.received < until for a in answers):
                    yield task.id, f"it made {len(queued)} in the queue of {group}"


RULES = (
    nothing_is_claimed_in_a_pause,
    a_groups_limit_holds,
    a_stored_limit_holds,
    a_rate_holds,
    a_groups_capacity_holds,
)


def _claims_by_target(evidence):
    claims = defaultdict(list)
    for task, run, earliest in evidence.claims:
        claims["kind", task.kind].append((task, run, earliest))
        if task.group and not task.is_undo:
            claims["group", task.group].append((task, run, earliest))
    return claims


def _over_the_limit(claims, most, since, until):
    """If one of those that run together was claimed under the limit, so was the last of them."""
    # A parent that waits in memory looks the same as one that runs, and counts for no limit.
    runs = [run for task, run, _ in claims if not task.kind.startswith("tree")]
    bound = {id(run) for _, run, earliest in claims if since < earliest and run.first < until}
    during = [run for run in runs if run.last > since and run.first < until]
    for run, detail in more_at_once_than(most, during):
        if id(run) in bound:
            yield run.id, detail
