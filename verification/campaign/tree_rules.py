"""The promises for trees, in the form of those in `checker`."""

from collections import defaultdict
from datetime import datetime
from itertools import permutations

from verification.campaign.evidence import RETRIED_PARENTS
from verification.campaign.history import grouped


def no_task_is_done_before_its_descendants(evidence):
    stored = evidence.history.stored
    ran_until = {each.id: each.last for each in sorted(evidence.accountable, key=_last)}
    for task in stored.values():
        for above in _ancestors(stored, task):
            answers = evidence.answers.get(above.id, [])
            reported = [each.received for each in answers if each.task and each.task.done]
            if above.done and not (task.done and _ended(task) <= _ended(above)):
                yield above.id, f"it ended before {task.id}"
            elif reported and ran_until.get(task.id, 0) > min(reported):
                yield above.id, f"{task.id} ran after it was reported done"


def undos_run_only_in_an_aborted_tree(evidence):
    for label, facts in evidence.facts("undoing").items():
        if _aborted_by(evidence, label) is None:
            yield _owner(label), f"the undo {label!r} ran, though nothing above it was aborted"
        elif len({fact.id for fact in facts}) > 1:
            yield _owner(label), f"the undo {label!r} was run by more than one task"


def every_undo_of_an_aborted_tree_runs(evidence):
    for label in evidence.facts("registered").keys() - evidence.facts("undoing").keys():
        if (aborted := _aborted_by(evidence, label)) and aborted.done:
            yield _owner(label), f"the undo {label!r} never ran, and {aborted.id} has ended"


def undos_run_newest_first(evidence):
    """Of two that were registered at about the same time, either may be the newer."""
    asked, registered = evidence.facts("registering"), evidence.facts("registered")
    runs = grouped(evidence.accountable, lambda attempt: attempt.id)
    spans = defaultdict(dict)
    for label, facts in evidence.facts("undoing").items():
        if (aborted := _aborted_by(evidence, label)) and (attempts := runs.get(facts[0].id)):
            spans[aborted.id][label] = (
                min(each.first for each in attempts),
                max(map(_last, attempts)),
            )
    for task_id, span in spans.items():
        for older, newer in permutations(span, 2):
            is_older = older in registered and registered[older][0].at < asked[newer][0].at
            if is_older and span[older][0] < span[newer][1]:
                yield task_id, f"the undo {older!r} began before {newer!r} had ended"


def no_wake_up_is_lost(evidence):
    stored, signalled = evidence.history.stored, evidence.history.signalled
    with_live_children = {task.parent for task in stored.values() if not task.done}
    for task in stored.values():
        reason = task.state != "Queued" and task.waiting and task.waiting.reason
        if (
            reason == "time"
            or (reason == "signal" and task.id in signalled)
            or (reason in ("children", "undo") and task.id not in with_live_children)
        ):
            yield task.id, f"at the end it still waits for {reason}, which has come"


def no_recorded_step_runs_again(evidence):
    """A freeze can fall between the check of the lease and the step, whose value never stands."""
    history = evidence.history
    for task_id, facts in grouped(history.facts, lambda fact: fact.id).items():
        returned = [fact for fact in facts if fact.event == "step returned"]
        if len({fact.detail for fact in returned}) > 1:
            yield task_id, "its step returned two values"
        for fact in facts:
            is_late = fact.event == "step ran" and any(each.at < fact.at for each in returned)
            if is_late and not _was_frozen_as_it_began(evidence, fact, facts):
                yield task_id, f"its step ran again in attempt {fact.number}"


def a_name_starts_one_child(evidence):
    spawns = (fact for fact in evidence.history.facts if fact.event == "spawned")
    for (task_id, name), facts in grouped(spawns, lambda f: (f.id, f.detail.split()[0])).items():
        if len({fact.detail for fact in facts}) > 1:
            yield task_id, f"its child {name} is more than one task"


def a_retried_parent_finishes_its_children(evidence):
    stored = evidence.history.stored
    for task in stored.values():
        parent = stored.get(task.parent)
        has_waited = parent and parent.kind in RETRIED_PARENTS and parent.state == "Succeeded"
        if has_waited and task.state != "Succeeded":
            yield parent.id, f"it succeeded, and its child {task.id} is {task.state}"


RULES = (
    no_task_is_done_before_its_descendants,
    undos_run_only_in_an_aborted_tree,
    every_undo_of_an_aborted_tree_runs,
    undos_run_newest_first,
    no_wake_up_is_lost,
    no_recorded_step_runs_again,
    a_name_starts_one_child,
    a_retried_parent_finishes_its_children,
)


def _was_frozen_as_it_began(evidence, step, facts):
    asked = [f.at for f in facts if (f.event, f.number) == ("step asked", step.number)]
    asked_at = max((at for at in asked if at < step.at), default=step.at)
    return (step.id, step.number) in evidence.history.written_off and any(
        asked_at < (freeze.began + freeze.ended) / 2 < step.at for freeze in evidence.freezes
    )


def _ancestors(stored, task):
    while task := stored.get(task.parent):
        yield task


def _aborted_by(evidence, label):
    """The task that has to run an undo: the nearest, from its owner up, that did not succeed."""
    stored = evidence.history.stored
    chain = [owner, *_ancestors(stored, owner)] if (owner := stored.get(_owner(label))) else []
    return next((task for task in chain if task.state != "Succeeded"), None)


def _owner(label):
    return label.split()[0]


def _ended(task):
    return datetime.fromisoformat(task.ended_at)


def _last(attempt):
    return attempt.last
