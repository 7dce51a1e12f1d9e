"""Histories written by hand: every rule can fail, and the one exception is narrow."""

import pytest
from msgspec.structs import replace

from verification.campaign.checker import RULES, check
from verification.campaign.history import Answer, Fault, History, Snapshot, Waiting
from verification.campaign.ledger import Attempt, Fact
from verification.campaign.test_planted_bugs import PLANTED
from verification.campaign.work import LIMIT, NODE_TIMEOUT, QUOTA_LIMIT, STEP_RETRIES


def ran(number, first, last, ending="returned", *, id="t", kind="coroutine", node="a1"):
    return Attempt(id, number, kind, node, first, last, ending)


def said(verb, at, status, task=None, **fields):
    return Answer(verb, "t", at, at + 0.5, status, task, **fields)


def succeeded(attempt=1, *, id="t", **fields):
    return Snapshot(
        id, "coroutine", "Succeeded", True, "n1", attempt, attempt, "finished", **fields
    )


def history(attempts, stored, *answers, **fields):
    audit = [Answer("list", task.id, 1000, 1001, 200, task) for task in stored]
    return History([*answers, *audit], attempts, stored={t.id: t for t in stored}, **fields)


def broken(history):
    return {violation.rule for violation in check(history)}


ONE_RUN, DONE = [ran(1, 1, 2)], succeeded()
QUEUED = Snapshot("t", "coroutine", "Queued", False, "n1")
CANCELLED = replace(QUEUED, state="Cancelled", done=True, cleanup="not_started")
ORPHANED = replace(CANCELLED, attempt=1, cleanup="unknown")
MANY = [str(number) for number in range(LIMIT + 1)]

EARLY, LATE = "2030-01-01T00:00:01Z", "2030-01-01T00:00:02Z"
ABORTED = replace(ORPHANED, kind="tree", ended_at=LATE)
CHILD = succeeded(id="c", parent="t", ended_at=EARLY)


def facts(*events):
    """Each is a task's id, an event and its detail, a second after the one before."""
    return [Fact(id, 1, event, detail, at) for at, (id, event, detail) in enumerate(events)]


def undone(root, *order):
    """Two undos are registered, and then these run, each as a task of its own."""
    ids = [f"undo-{number}" for number in range(len(order))]
    events = [("t", event, f"t {name}") for name in "ab" for event in ("registering", "registered")]
    events += [(id, "undoing", f"t {name}") for id, name in zip(ids, order, strict=True)]
    attempts = [ran(1, 10 + at, 10.5 + at, id=id) for at, id in enumerate(ids)]
    undos = [succeeded(id=id, parent="t", ended_at=EARLY) for id in ids]
    return history(ONE_RUN + attempts, [root, *undos], facts=facts(*events))


def stuck(reason, *answers):
    """No answer shows the task, so that it breaks no other rule."""
    task = replace(QUEUED, state="Running", waiting=Waiting(reason))
    return History(list(answers), stored={"t": task})


def asked(*asks):
    """Each is a message, a status and the letters of a reply, a second after the one before."""
    return History(
        [
            said("ask", at, status, note=message, reply=tuple(reply) or None)
            for at, (message, status, reply) in enumerate(asks)
        ]
    )


def tried(*attempts, then=()):
    events = [(number, "tried") for number in attempts] + [(1, event) for event in then]
    return History(facts=[Fact("t", *event, "a", at) for at, event in enumerate(events)])


def holding(count):
    ids = [str(number) for number in range(count)]
    held = [Fact(id, 1, "holding", id, at) for id in ids for at in (1.2, 1.8)]
    return history([ran(1, 1, 2, id=id) for id in ids], [succeeded(id=i) for i in ids], facts=held)


ALL_TRIES = [1] * (STEP_RETRIES + 1)

BREACHES = {
    "a_request_is_taken_once": [
        asked(("a", 200, "1aa")),
        asked(("a", 200, "1b")),
        asked(("a", 200, "1a"), ("b", 200, "2b")),
    ],
    "a_request_gets_its_one_reply": [
        asked(("a", 202, "")),
        *(asked(("a", 200, "1a"), ("a", *again)) for again in ((200, "2a"), (202, ""), (409, ""))),
    ],
    "a_step_keeps_to_its_retries": [
        tried(*ALL_TRIES, 1),
        tried(*ALL_TRIES, 2, 2),
        tried(*ALL_TRIES[1:], then=["out of tries"]),
    ],
    "a_transaction_writes_once": [
        History(charges=["a", "a"]),
        History(facts=facts(("t", "billed", "a"))),
        History(facts=facts(("t", "not billed", "a")), charges=["a"]),
    ],
    "a_quotas_limit_holds": [holding(QUOTA_LIMIT + 1)],
    "no_task_is_done_before_its_descendants": [
        history(
            [ran(1, 1, 2, id="c")],
            [replace(ABORTED, ended_at=EARLY), replace(CHILD, ended_at=LATE)],
        ),
        history([ran(1, 1, 5, id="c")], [ABORTED, CHILD], said("get", 2, 200, ABORTED)),
    ],
    "undos_run_only_in_an_aborted_tree": [
        undone(succeeded(ended_at=LATE), "b"),
        undone(ABORTED, "b", "a", "a"),
    ],
    "every_undo_of_an_aborted_tree_runs": [undone(ABORTED, "b")],
    "undos_run_newest_first": [undone(ABORTED, "a", "b")],
    "no_wake_up_is_lost": [
        stuck("signal", said("signal", 1, 202)),
        stuck("children"),
        stuck("time"),
    ],
    "no_recorded_step_runs_again": [
        history([], [], facts=facts(("t", "step returned", "1"), ("t", event, "2")))
        for event in ("step ran", "step returned")
    ],
    "every_accepted_task_ends": [
        history([], [], said("submit", 0, 202, QUEUED, note="n1")),
        history([], [QUEUED]),
        history(ONE_RUN, [DONE], said("submit", 0, 202, QUEUED, note="n1"), said("get", 1, 404)),
    ],
    "a_final_state_never_changes": [
        history(ONE_RUN, [DONE], said("get", 3, 200, ORPHANED)),
        history(ONE_RUN, [DONE], said("get", 3, 200, DONE), said("get", 4, 200, QUEUED)),
    ],
    "attempts_never_overlap": [history([ran(1, 1, 3, None), ran(2, 2, 4)], [succeeded(2)])],
    "nothing_runs_after_its_cancel": [
        history([ran(1, first, 5, None)], [ORPHANED], said("cancel", 2, 200, ORPHANED))
        for first in (1, 4)
    ],
    "cleanup_is_reported_truly": [
        history(ONE_RUN, [DONE], said("get", 1, 200, DONE)),
        history([ran(1, 1, 2, None)], [replace(ORPHANED, cleanup="finished")]),
        history([], [replace(ORPHANED, cleanup="finished")]),
        history(ONE_RUN, [CANCELLED]),
    ],
    "no_cleanup_is_cut_short": [
        history(
            [replace(ran(1, 1, 2, "interrupted"), is_cleaning=True)],
            [replace(ORPHANED, cleanup="finished")],
        )
    ],
    "no_refused_task_exists": [
        history(ONE_RUN, [DONE], said("submit", 0, 503, note="n1", problem="unavailable")),
        history(ONE_RUN, []),
    ],
    "a_result_is_from_the_last_attempt": [
        history([ran(1, 1, 2, "failed")], [DONE]),
        history([*ONE_RUN, ran(2, 3, 4)], [DONE]),
    ],
    "an_id_is_accepted_once": [
        history(ONE_RUN, [DONE], said("submit", 0, 202, QUEUED, note="n2")),
        history(ONE_RUN, [DONE], said("submit", 0, 200, QUEUED, note="n1")),
    ],
    "a_claim_starts_once": [history([*ONE_RUN, ran(1, 3, 4)], [DONE])],
    "rerun_false_holds_after_a_crash": [
        history([ran(1, 1, 2, None, kind="once"), ran(2, 3, 4, kind="once")], [succeeded(2)])
    ],
    "one_key_runs_one_task": [
        history([ran(1, 1, 2, id=id) for id in "ab"], [succeeded(id=id, key="k") for id in "ab"])
    ],
    "a_limit_holds": [
        history(
            [ran(1, 1, 2, id=id, kind="limited") for id in MANY], [succeeded(id=id) for id in MANY]
        )
    ],
    "the_service_itself_never_fails": [
        history([], [], said("get", 0, 500)),
        history([], [], mishaps=["a1 exited with 1"]),
    ],
    "a_retried_parent_finishes_its_children": [
        history(
            ONE_RUN,
            [
                replace(DONE, kind="tree-retried", ended_at=LATE),
                replace(CANCELLED, id="c", parent="t", ended_at=EARLY),
            ],
        )
    ],
    "old_tasks_are_pruned": [History(overdue=["t"])],
}


def test_every_rule_is_broken_here_or_by_a_planted_bug():
    planted = {rule for _, _, rules in PLANTED.values() for rule in rules}
    assert planted | BREACHES.keys() == {rule.__name__ for rule in RULES}


@pytest.mark.parametrize("rule", BREACHES)
def test_each_rule_catches_its_breaches_and_no_other_does(rule):
    for breach in BREACHES[rule]:
        assert broken(breach) == {rule}


def test_a_tree_that_is_undone_newest_first_or_not_yet_signalled_breaks_no_rule():
    assert broken(undone(ABORTED, "b", "a")) == broken(stuck("signal")) == set()


def test_a_try_that_a_crash_repeats_or_a_full_quota_breaks_no_rule():
    assert broken(tried(*ALL_TRIES, 2)) == broken(holding(QUOTA_LIMIT)) == set()


def test_an_unknown_outcome_is_not_a_refusal():
    unknown = said("submit", 0, 503, note="n1", problem="outcome-unknown")
    assert broken(history(ONE_RUN, [DONE], unknown)) == set()


def test_a_death_during_cleanup_is_no_breach_if_the_cleanup_is_called_unknown():
    assert broken(history([replace(ran(1, 1, 2, None), is_cleaning=True)], [ORPHANED])) == set()


FREEZE = Fault("freeze", "a1", 10, 10 + 2 * NODE_TIMEOUT)


def overlap(fault=FREEZE, taken_at=10 + NODE_TIMEOUT, stops_at=FREEZE.ended + 0.1, lost=(1,)):
    attempts = [ran(1, 9, stops_at, "interrupted"), ran(2, taken_at, 100, node="b1")]
    written_off = {("t", number) for number in lost}
    return history(attempts, [succeeded(2)], faults=[fault], written_off=written_off)


def test_a_frozen_nodes_overlap_is_excused():
    assert broken(overlap()) == set()


@pytest.mark.parametrize(
    ("awake", "rules"), [(NODE_TIMEOUT - 0.5, set()), (NODE_TIMEOUT, {"attempts_never_overlap"})]
)
def test_a_node_that_is_frozen_again_answers_only_for_its_time_awake(awake, rules):
    again = Fault("freeze", "a1", FREEZE.ended + 1, FREEZE.ended + 11)
    twice = overlap(stops_at=FREEZE.ended + 10 + awake)
    twice.faults.append(again)
    assert broken(twice) == rules


@pytest.mark.parametrize(
    "inexcusable",
    [
        pytest.param(overlap(replace(FREEZE, name="black hole")), id="cut off, not frozen"),
        pytest.param(overlap(replace(FREEZE, node="b1")), id="another node was frozen"),
        pytest.param(overlap(replace(FREEZE, began=FREEZE.ended - 1)), id="a brief freeze"),
        pytest.param(overlap(taken_at=10.5), id="taken while its lease held"),
        pytest.param(overlap(stops_at=FREEZE.ended + NODE_TIMEOUT), id="kept on after waking"),
        pytest.param(overlap(lost=()), id="the store never wrote it off"),
    ],
)
def test_no_other_overlap_is_excused(inexcusable):
    assert broken(inexcusable) == {"attempts_never_overlap"}
