"""The promises, each as a function that yields the places where a history breaks it."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from verification.campaign import tree_rules
from verification.campaign.history import grouped
from verification.campaign.work import LIMIT, NODE_TIMEOUT


class Violation(NamedTuple):
    rule: str
    id: str | None
    detail: str


class Evidence:
    """A history, indexed by task."""

    def __init__(self, history, *, excuse_frozen):
        self.history = history
        self.answers = grouped(history.answers, lambda answer: answer.id)
        self.attempts = grouped(history.attempts, lambda attempt: attempt.id)
        self.reports = [answer for answer in history.answers if answer.task]
        self.accountable = history.attempts
        if excuse_frozen:
            self.accountable = [*filter(None, map(self._unexcused_part, history.attempts))]

    def _unexcused_part(self, attempt):
        """The one exception: a frozen node cannot stop work that has been taken from it.

        It covers only an attempt that the store wrote off, only from the time that its lease can
        have run out, and only if it stops before its node has been awake for a node timeout.
        """
        if (attempt.id, attempt.number) not in self.history.written_off:
            return attempt
        freezes = [
            fault
            for fault in self.history.faults
            if (fault.name, fault.node) == ("freeze", attempt.node)
        ]
        for freeze in freezes:
            lease_at_risk = freeze.began + NODE_TIMEOUT / 2
            if (
                lease_at_risk < min(freeze.ended, attempt.last)
                and _time_awake(freeze.ended, attempt.last, freezes) < NODE_TIMEOUT
            ):
                began_in_time = attempt.first < lease_at_risk
                return replace(attempt, last=lease_at_risk) if began_in_time else None
        return attempt


def every_accepted_task_ends(evidence):
    for task_id, answers in evidence.answers.items():
        shown = [answer.received for answer in answers if answer.task]
        if not shown:
            continue
        task = evidence.history.stored.get(task_id)
        if task is None or not task.done:
            yield task_id, f"at the end it is {task.state if task else 'gone'}"
        elif any(answer.status == 404 and answer.sent > min(shown) for answer in answers):
            yield task_id, "it was answered 404 after it had been accepted"


def a_final_state_never_changes(evidence):
    for task_id, answers in evidence.answers.items():
        if finals := [answer for answer in answers if answer.task and answer.task.done]:
            first = min(finals, key=lambda answer: answer.received)
            for answer in answers:
                is_bound = answer.task and (answer.task.done or answer.sent > first.received)
                if is_bound and answer.task != first.task:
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
        if attempt.id in cancels:
            late = attempt.last - min(answer.received for answer in cancels[attempt.id])
            if late > 0:
                yield attempt.id, f"attempt {attempt.number} ran {late:.3f} s after the 200"


def cleanup_is_reported_truly(evidence):
    for answer in evidence.reports:
        task, attempts = answer.task, evidence.attempts.get(answer.id, [])
        if task.cleanup == "not_started" and attempts:
            yield task.id, "not_started, but it ran"
        # A task that waits has cleaned up, and runs again in the same attempt.
        elif task.cleanup == "finished" and (task.done or task.kind != "tree"):
            last = [each for each in attempts if each.number == task.attempt]
            if not all(each.ending and each.last < answer.received for each in last):
                yield task.id, f"finished, before attempt {task.attempt} had"
            # A process can be interrupted before the first line of its handler, and a parent that
            # has returned is not called again.
            elif not last and not task.kind.startswith(("process", "tree")):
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
        last_claim = 0 if task.kind == "tree" else task.attempt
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
    the_service_itself_never_fails,
    *tree_rules.RULES,
)


def check(history, *, excuse_frozen=True):
    evidence = Evidence(history, excuse_frozen=excuse_frozen)
    found = (Violation(rule.__name__, *place) for rule in RULES for place in rule(evidence))
    return list(dict.fromkeys(found))


def _time_awake(since, until, freezes):
    frozen = sum(max(min(each.ended, until) - max(each.began, since), 0) for each in freezes)
    return until - since - frozen


def _more_at_once_than(most, attempts):
    running = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.first):
        running = [each for each in running if each.last > attempt.first]
        if len(running) >= most:
            others = ", ".join(f"{each.id} attempt {each.number}" for each in running)
            yield attempt.id, f"attempt {attempt.number} started beside {others}"
        running.append(attempt)
