"""A history, indexed for the rules, with what can be concluded from it."""

import math
from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from verification.campaign.history import grouped
from verification.campaign.work import LATE_WRITE, NODE_TIMEOUT

RETRIED_PARENTS = ("tree-retried", "tree-process")


class Evidence:
    def __init__(self, history, *, excuse_frozen):
        self.history = history
        self.answers = grouped(history.answers, lambda answer: answer.id)
        self.attempts = grouped(history.attempts, lambda attempt: attempt.id)
        self.reports = [answer for answer in history.answers if answer.task]
        self.freezes = [each for each in history.faults if each.name == "freeze" and excuse_frozen]
        self.accountable = [*filter(None, map(self._unexcused_part, history.attempts))]

    def asked(self, task_id, *verbs):
        return [answer for answer in self.answers.get(task_id, ()) if answer.verb in verbs]

    def facts(self, event):
        """By detail, oldest first."""
        facts = [fact for fact in self.history.facts if fact.event == event]
        return grouped(sorted(facts, key=lambda fact: fact.at), lambda fact: fact.detail)

    def may_be_retried(self, task_id, after=0, before=math.inf):
        """Whether a retry, by hand or of its parent, may have queued the task again then."""
        stored = self.history.stored
        parent = (task := stored.get(task_id)) and stored.get(task.parent)
        return (parent and parent.kind in RETRIED_PARENTS) or any(
            each.sent < before and each.received + LATE_WRITE * _is_open(each) > after
            for each in self.asked(task_id, "retry", "retry_many")
            if each.status != 409
        )

    @cached_property
    def claims(self):
        """Each run of a stored task, with a time before its claim."""
        claims = []
        for task_id, runs in grouped(self.accountable, lambda attempt: attempt.id).items():
            if not (task := self.history.stored.get(task_id)):
                continue
            shown = [a for a in self.answers.get(task_id, ()) if a.task and not _is_ahead(a.task)]
            since = min((each.sent for each in self.asked(task_id, "submit")), default=0)
            for run in sorted(runs, key=lambda run: run.first):
                earliest = max([since, *(a.sent for a in shown if a.task.attempt < run.number)])
                claims.append((task, run, earliest))
                since = run.last
        return claims

    def in_force(self, field):
        """For each kind and group, each value that surely held, with its beginning and end."""
        spans = defaultdict(list)
        settings = (each for each in self.history.settings if each.field == field)
        for target, changes in grouped(settings, lambda each: (each.scope, each.name)).items():
            spans[target] = []
            for setting in (each for each in changes if each.is_stored and each.value):
                rivals = (
                    each.sent
                    for each in changes
                    if each.value != setting.value
                    and each.received + LATE_WRITE * (not each.is_stored) > setting.sent
                )
                if (until := min(rivals, default=math.inf)) > setting.received:
                    spans[target].append((setting.value, setting.received, until))
        return dict(spans)

    def _unexcused_part(self, attempt):
        """The one exception: a frozen node cannot stop work that has been taken from it.

        It covers only an attempt that the store wrote off, only from the time that its lease can
        have run out, and only if it stops before its node has been awake for a node timeout.
        """
        if (attempt.id, attempt.number) not in self.history.written_off:
            return attempt
        freezes = [fault for fault in self.freezes if fault.node == attempt.node]
        for freeze in freezes:
            lease_at_risk = freeze.began + NODE_TIMEOUT / 2
            if (
                lease_at_risk < min(freeze.ended, attempt.last)
                and _time_awake(freeze.ended, attempt.last, freezes) < NODE_TIMEOUT
            ):
                began_in_time = attempt.first < lease_at_risk
                return replace(attempt, last=lease_at_risk) if began_in_time else None
        return attempt


def _is_ahead(task):
    return task.state in ("Running", "Cancelling") and not task.attempt


def more_at_once_than(most, attempts):
    """Yields each attempt that began beside so many others, and says which."""
    running = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.first):
        running = [each for each in running if each.last > attempt.first]
        if len(running) >= most:
            others = ", ".join(f"{each.id} attempt {each.number}" for each in running)
            yield attempt, f"attempt {attempt.number} started beside {others}"
        running.append(attempt)


def _is_open(answer):
    return answer.status in (None, 503)


def _time_awake(since, until, freezes):
    frozen = sum(max(min(each.ended, until) - max(each.began, since), 0) for each in freezes)
    return until - since - frozen
