"""The promises of requests, steps' retries, transactions and quotas."""

from collections import Counter
from itertools import pairwise

from msgspec.structs import replace

from verification.campaign.evidence import more_at_once_than
from verification.campaign.history import Error, grouped
from verification.campaign.work import QUOTA_LIMIT, STEP_RETRIES


def a_request_is_taken_once(evidence):
    """After its first item, a reply lists every message that its conversation has taken."""
    for task_id, asks in grouped(_asks(evidence), lambda ask: ask.id).items():
        replies = {(ask.note, ask.reply[1:]) for ask in asks if ask.reply}
        for message, heard in replies:
            if heard[-1] != message or len(set(heard)) < len(heard):
                yield task_id, f"{message} was answered after it had taken {heard}"
        for earlier, later in pairwise(sorted((heard for _, heard in replies), key=len)):
            if later[: len(earlier)] != earlier:
                yield task_id, f"it had taken {earlier}, and then {later}"


def a_request_gets_its_one_reply(evidence):
    for message, asks in grouped(_asks(evidence), lambda ask: ask.note).items():
        task = evidence.history.stored.get(task_id := asks[0].id)
        if not (answered := [ask for ask in asks if ask.reply]):
            if not (task and task.error == Error("Crashed")):
                yield task_id, f"{message} was never answered"
            continue
        first = min(answered, key=lambda ask: ask.received)
        for ask in asks:
            is_bound = ask.reply or (ask.sent > first.received and ask.status in (200, 202, 409))
            if is_bound and ask.reply != first.reply:
                yield task_id, f"{message} got {first.reply}, and then {ask.status} {ask.reply}"


def a_step_keeps_to_its_retries(evidence):
    """An attempt that is cut short may leave its last try uncounted."""
    tries = evidence.facts("tried")
    for message, facts in tries.items():
        if len(facts) > STEP_RETRIES + len({fact.number for fact in facts}):
            yield facts[0].id, f"{message} was tried {len(facts)} times"
    for message, facts in evidence.facts("out of tries").items():
        if (count := len(tries.get(message, ()))) <= STEP_RETRIES:
            yield facts[0].id, f"{message} failed after only {count} tries"


def a_transaction_writes_once(evidence):
    rows = Counter(evidence.history.charges)
    for message, count in rows.items():
        if count > 1:
            yield message.partition(":")[0], f"{message} has {count} rows"
    for event, has_row in (("billed", True), ("not billed", False)):
        for message, facts in evidence.facts(event).items():
            if (message in rows) != has_row:
                yield facts[0].id, f"{message} was {event}, and has {rows[message]} rows"


def a_quotas_limit_holds(evidence):
    for run, detail in more_at_once_than(QUOTA_LIMIT, tries_with_a_slot(evidence)):
        yield run.id, f"a step of {detail}"


RULES = (
    a_request_is_taken_once,
    a_request_gets_its_one_reply,
    a_step_keeps_to_its_retries,
    a_transaction_writes_once,
    a_quotas_limit_holds,
)


def tries_with_a_slot(evidence):
    """Each try as a part of its attempt, so that a frozen node has the same excuse for it."""
    runs = grouped(evidence.accountable, lambda run: (run.id, run.number))
    return [
        replace(run, first=facts[0].at, last=min(facts[-1].at, run.last))
        for facts in evidence.facts("holding").values()
        for run in runs.get((facts[0].id, facts[0].number), ())
        if run.first <= facts[0].at <= run.last
    ]


def _asks(evidence):
    return (answer for answer in evidence.history.answers if answer.verb == "ask")
