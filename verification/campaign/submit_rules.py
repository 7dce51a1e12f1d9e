"""The promises of debounce, unique, expires, schedules and transactions."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise, permutations

from verification.campaign.history import Error, grouped, seconds

PRECISION = 1e-5  # The store's times are microseconds, and a float blurs the last digit.


def the_last_of_a_burst_wins(evidence):
    for tasks in _by_key(evidence, "debounced"):
        for task in tasks:
            later = [each for each in tasks if each is not task and _since(task, each) >= 0]
            if task.error == Error("Superseded") and (not later or task.id in evidence.attempts):
                yield task.id, "it was superseded, though it had run or was the last"
        for earlier, later in permutations(tasks, 2):
            accepted = [each for each in evidence.asked(earlier.id, "submit") if each.status == 202]
            is_before = _since(earlier, later) > 0 or (
                _since(earlier, later) == 0 and earlier.id < later.id  # They were one batch.
            )
            was_waiting = accepted and seconds(later.accepted_at) < seconds(accepted[0].task.run_at)
            if is_before and was_waiting and earlier.error != Error("Superseded"):
                yield earlier.id, f"{later.id} came before it was due, and did not supersede it"


def a_unique_task_is_alone(evidence):
    for tasks in _by_key(evidence, "unique"):
        for earlier, later in pairwise(sorted(tasks, key=lambda task: seconds(task.accepted_at))):
            if not earlier.done or seconds(later.accepted_at) < seconds(earlier.ended_at):
                yield later.id, f"it was stored while {earlier.id} was unfinished"
    for alias, answers in grouped(evidence.reports, lambda answer: answer.alias).items():
        led_to = {each.id for each in answers} | (evidence.history.stored.keys() & {alias})
        if alias and len(led_to) > 1:
            yield alias, f"it led to {sorted(led_to)}"


def a_task_starts_in_time_or_expires(evidence):
    stored = evidence.history.stored
    for answer in evidence.reports:
        task = stored.get(answer.id)
        if not (task and answer.expires and answer.status == 202):
            continue
        deadline = seconds(answer.task.run_at) + answer.expires
        if task.error == Error("Expired"):
            if task.id in evidence.attempts or seconds(task.ended_at) < deadline - PRECISION:
                yield task.id, "it expired, though it had run or had time left"
        elif task.attempt == 1 and seconds(task.started_at) > deadline + PRECISION:
            yield task.id, f"it started {seconds(task.started_at) - deadline:.3f} s too late"


def each_tick_is_run_or_counted_as_skipped(evidence):
    """Between two views of a schedule, the ticks that it has passed are its runs and its skips."""
    runs = defaultdict(list)
    for name, _, tick in (task_id.partition("@") for task_id in evidence.history.stored):
        if tick:
            runs[name].append(seconds(tick))
    # Until its first run, a schedule may wait for a tick from before it existed, which is no skip.
    views = {view for view in evidence.history.schedules if view.next_at and view.last_run}
    for name, seen in grouped(views, lambda view: view.name).items():
        ticks = sorted(runs[name])
        for first, last in pairwise(sorted(seen, key=lambda v: (seconds(v.next_at), v.skipped))):
            since, until = seconds(first.next_at), seconds(last.next_at)
            passed, skipped = round((until - since) / last.every), last.skipped - first.skipped
            ran = bisect_left(ticks, until) - bisect_left(ticks, since)
            if ran + skipped != passed:
                yield f"{name}@{first.next_at}", f"of {passed} ticks, {ran} ran, {skipped} skipped"


def a_task_exists_if_its_transaction_committed(evidence):
    history = evidence.history
    submitted = {task_id for task_id in history.stored if task_id.startswith("order-")}
    for task_id in submitted ^ history.orders:
        yield task_id, f"only its {'task' if task_id in submitted else 'row'} was stored"
    for fact in history.facts:
        if fact.event == "committed" and fact.detail not in history.orders:
            yield fact.detail, "its transaction committed, and its row is gone"


RULES = (
    the_last_of_a_burst_wins,
    a_unique_task_is_alone,
    a_task_starts_in_time_or_expires,
    each_tick_is_run_or_counted_as_skipped,
    a_task_exists_if_its_transaction_committed,
)


def _by_key(evidence, kind):
    tasks = (task for task in evidence.history.stored.values() if task.kind == kind)
    return grouped(tasks, lambda task: task.key).values()


def _since(earlier, later):
    return seconds(later.accepted_at) - seconds(earlier.accepted_at)
