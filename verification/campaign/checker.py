"""The promises, each as a function that yields the places where a history breaks it."""

from collections import Counter
from typing import NamedTuple

from verification.campaign import (
    chat_rules,
    isolation_rules,
    sharing_rules,
    submit_rules,
    tree_rules,
    upkeep_rules,
)
from verification.campaign.evidence import Evidence, more_at_once_than
from verification.campaign.history import grouped
from verification.campaign.work import LIMIT, needs_a_process


class Violation(NamedTuple):
    rule: str
    id: str | None
    detail: str


def every_accepted_task_ends(evidence):
    for task_id, answers in evidence.answers.items():
        shown = [answer.received for answer in answers if answer.task]
        if not shown:
            continue
        task = evidence.history.stored.get(task_id)
        if task is None or not task.done:
            yield task_id, f"at the end it is {task.state if task else 'gone'}"
        elif any(
            answer.status == 404
            and answer.sent > min(shown)
            and not upkeep_rules.may_be_removed(evidence, task_id, answer.received)
            for answer in answers
        ):
            yield task_id, "it was answered 404 after it had been accepted"


def a_final_state_never_changes(evidence):
    for task_id, answers in evidence.answers.items():
        finals = [answer for answer in answers if answer.task and answer.task.done]
        for alike in grouped(finals, lambda answer: answer.task).values():
            first = min(alike, key=lambda answer: answer.received)
            for answer in answers:
                is_bound = answer.task and (answer.task.done or answer.sent > first.received)
                is_changed = is_bound and answer.task != first.task
                if is_changed and not _was_retried_between(evidence, first, answer):
                    yield task_id, f"{first.task} became {answer.task}"
                    break


def attempts_never_overlap(evidence):
    for attempts in grouped(evidence.accountable, lambda attempt: attempt.id).values():
        yield from _more_at_once_than(1, attempts)


def nothing_runs_after_its_cancel(evidence):
    cancels = grouped(
        (each for each in evidence.history.answers if (each.verb, each.status) == ("cancel", 200)),
        lambda answer: answer.id,
    )
    for attempt in evidence.accountable:
        for cancel in cancels.get(attempt.id, ()):
            is_later = attempt.number > cancel.task.attempt
            if is_later and evidence.may_be_retried(attempt.id, cancel.sent, attempt.first):
                continue
            if (late := attempt.last - cancel.received) > 0:
                yield attempt.id, f"attempt {attempt.number} ran {late:.3f} s after the 200"
                break


def cleanup_is_reported_truly(evidence):
    for answer in evidence.reports:
        task, attempts = answer.task, evidence.attempts.get(answer.id, [])
        if evidence.may_be_retried(task.id, answer.sent):
            attempts = [each for each in attempts if each.number <= task.attempt]
        if task.cleanup == "not_started" and attempts:
            yield task.id, "not_started, but it ran"
        # A task that waits has cleaned up, and runs again in the same attempt.
        elif task.cleanup == "finished" and (task.done or not task.kind.startswith("tree")):
            last = [each for each in attempts if each.number == task.attempt]
            if not all(each.ending and each.last < answer.received for each in last):
                yield task.id, f"finished, before attempt {task.attempt} had"
            # A process can be interrupted before the first line of its handler, and a parent that
            # has returned is not called again.
            elif not (last or needs_a_process(task.kind) or task.kind.startswith("tree")):
                yield task.id, f"finished, but attempt {task.attempt} never ran"


def no_cleanup_is_cut_short(evidence):
    """An attempt that dies in its cleanup has no ending, and is never reported as finished."""
    for attempt in evidence.history.attempts:
        if attempt.ending and attempt.is_cleaning:
            yield attempt.id, f"attempt {attempt.number} left its shielded cleanup half done"


def no_refused_task_exists(evidence):
    refusals = {each.note: each for each in evidence.history.answers if each.is_refusal}
    for task_id, note in {(answer.id, answer.task.note) for answer in evidence.reports}:
        if refusal := refusals.get(note):
            yield task_id, f"stored by a submission that got {refusal.status} {refusal.problem}"
    for task_id in evidence.attempts.keys() - evidence.history.stored.keys():
        yield task_id, "it ran, but is not in the store"


def a_result_is_from_the_last_attempt(evidence):
    for task in {answer.task for answer in evidence.reports if answer.task.state == "Succeeded"}:
        attempts = evidence.attempts.get(task.id, [])
        if not any((each.number, each.ending) == (task.result, "returned") for each in attempts):
            yield task.id, f"attempt {task.result} never returned"
            continue
        # The result of a parent is kept while its children finish, even across a crash.
        last_claim = 0 if task.kind.startswith("tree") else task.attempt
        if task.result != max(last_claim, *(each.number for each in attempts)):
            yield task.id, f"attempt {task.result} had been replaced, yet its result stands"


def an_id_is_accepted_once(evidence):
    for task_id, task in evidence.history.stored.items():
        for answer in evidence.answers.get(task_id, []):
            stored_it = answer.note == task.note
            if answer.verb == "submit" and answer.status == (200 if stored_it else 202):
                yield task_id, f"{answer.note} got {answer.status}, and {task.note} was stored"


def a_claim_starts_once(evidence):
    """A task that has left memory to wait is claimed again, in the same attempt."""
    attempts = evidence.history.attempts
    starts = Counter((each.id, each.number) for each in attempts if each.ending != "waited")
    for (task_id, number), count in starts.items():
        if count > 1:
            yield task_id, f"attempt {number} started {count} times"


def rerun_false_holds_after_a_crash(evidence):
    for task_id, attempts in evidence.attempts.items():
        for attempt in sorted(attempts, key=lambda attempt: attempt.number)[:-1]:
            if attempt.kind == "once" and attempt.ending in (None, "returned"):
                yield task_id, f"it ran again after attempt {attempt.number}"


def one_key_runs_one_task(evidence):
    keys = {task.id: task.key for task in evidence.history.stored.values()}
    for key, attempts in grouped(evidence.accountable, lambda each: keys.get(each.id)).items():
        if key is not None:
            yield from _more_at_once_than(1, attempts)


def a_limit_holds(evidence):
    limited = [attempt for attempt in evidence.accountable if attempt.kind == "limited"]
    yield from _more_at_once_than(LIMIT, limited)


def the_done_hook_sees_every_ending(evidence):
    for task in evidence.history.unannounced:
        yield task.id, f"no hook saw it become {task.state} at {task.ended_at}"


def the_service_itself_never_fails(evidence):
    for answer in evidence.history.answers:
        if answer.status not in (None, 200, 202, 400, 404, 409, 429, 503):
            yield answer.id, f"a {answer.verb} was answered {answer.status}"
    for mishap in evidence.history.mishaps:
        yield None, mishap


RULES = (
    every_accepted_task_ends,
    a_final_state_never_changes,
    attempts_never_overlap,
    nothing_runs_after_its_cancel,
    cleanup_is_reported_truly,
    no_cleanup_is_cut_short,
    no_refused_task_exists,
    a_result_is_from_the_last_attempt,
    an_id_is_accepted_once,
    a_claim_starts_once,
    rerun_false_holds_after_a_crash,
    one_key_runs_one_task,
    a_limit_holds,
    the_done_hook_sees_every_ending,
    the_service_itself_never_fails,
    *isolation_rules.RULES,
    *tree_rules.RULES,
    *chat_rules.RULES,
    *sharing_rules.RULES,
    *submit_rules.RULES,
    *upkeep_rules.RULES,
)


def check(history, *, excuse_frozen=True):
    evidence = Evidence(history, excuse_frozen=excuse_frozen)
    found = (Violation(rule.__name__, *place) for rule in RULES for place in rule(evidence))
    return list(dict.fromkeys(found))


def _more_at_once_than(most, attempts):
    return ((attempt.id, detail) for attempt, detail in more_at_once_than(most, attempts))


def _was_retried_between(evidence, final, other):
    since, until = min(final.sent, other.sent), max(final.received, other.received)
    is_after_success = final.task.state == "Succeeded" and other.sent > final.received
    return not is_after_success and evidence.may_be_retried(final.id, since, until)
