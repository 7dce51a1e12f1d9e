"""The promises that a busy handler or a rejected item harms no other task."""

import math

from verification.campaign.history import grouped
from verification.campaign.work import NODE_TIMEOUT

BUSY_FAULTS = ("blocked loop", "held GIL")
# A node rightly stops its work if the store is out. A frozen node may hold SQLite's write lock.
OUTAGES = ("database restart", "freeze")
ERRORS = {"result": "InvalidResult", "step": "InvalidCall", "emit": "InvalidCall"}


def a_busy_node_keeps_its_tasks(evidence):
    history = evidence.history
    lost_at = {(each.id, each.number): each.at for each in history.facts if each.event == "lost"}
    for fault, spell, held in busy_spells(history):
        until = fault.ended + NODE_TIMEOUT / 4  # The next fault cannot cost a lease so soon.
        had_its_store = not any(
            each.name in OUTAGES and each.began < until and each.ended > fault.began
            for each in history.faults
        )
        for attempt in held:
            if any(
                each.number > attempt.number and each.first < spell.last
                for each in evidence.attempts[attempt.id]
            ):
                yield attempt.id, f"attempt {attempt.number} was taken during a {fault.name}"
            elif had_its_store and lost_at.get((attempt.id, attempt.number), math.inf) < until:
                yield attempt.id, f"attempt {attempt.number} was given up after a {fault.name}"


def only_a_rejected_item_fails(evidence):
    for task in {answer.task for answer in evidence.reports if answer.task.done}:
        error, where = task.error and task.error.type, _poisoned_part(task.id)
        if where and error not in (ERRORS.get(where), "Crashed"):
            yield task.id, f"its {where} was rejected, yet it is {task.state} with {error}"
        elif not where and error in ERRORS.values():
            yield task.id, f"it failed with {error}, and wrote nothing bad"
        elif not where and task.kind == "writer" and error not in (None, "Crashed"):
            yield task.id, f"it failed with {error}, beside a rejected item"


def only_a_rejected_call_is_refused(evidence):
    for answer in evidence.history.answers:
        if _poisoned_part(answer.id) != "submit":
            if answer.blames_a_rejection:
                yield answer.id, f"a {answer.verb} got {answer.status} for another's item"
        elif answer.task or (answer.blames_a_rejection and answer.status != 400):
            yield answer.id, f"the store rejects it, yet a {answer.verb} got {answer.status}"


RULES = (a_busy_node_keeps_its_tasks, only_a_rejected_item_fails, only_a_rejected_call_is_refused)


def busy_spells(history):
    """Yields each fault, the attempt that kept its node busy, and all that were under way there.

    Attempts from before the fault are left out, as an earlier fault may have cost them their claim.
    """
    busy = {(fact.id, fact.number) for fact in history.facts if fact.event == "busy"}
    by_node = grouped(history.attempts, lambda attempt: attempt.node)
    for fault in (each for each in history.faults if each.name in BUSY_FAULTS):
        begun = [each for each in by_node.get(fault.node, ()) if each.first > fault.began]
        for spell in begun:
            if (spell.id, spell.number) in busy and spell.first < fault.ended:
                middle = (spell.first + spell.last) / 2
                yield fault, spell, [each for each in begun if each.first < middle < each.last]


def _poisoned_part(task_id):
    return task_id.partition("-bad-")[2]
