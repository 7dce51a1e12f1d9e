"""The oracle finds bugs. Each is planted between a node and its store, or in a public method."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from sluicegate import Context, Suspended
from sluicegate.store.commands import Record
from verification.planting import altering, dropping_records, hiding_records
from verification.replay.programs import generate
from verification.replay.trial import judge
from verification.simulation.test_planted_bugs import in_the_store

PROGRAMS = 200


def hiding(is_hidden):
    return in_the_store(hiding_records(is_hidden))


def logs_giving_up(record):
    if record.type != "turn":
        return False
    _, _, is_given_up, *_ = json.loads(record.value)
    return is_given_up


def without_timeouts(records):
    return [replace(new, timeout=10**12) if new.type == "timeout" else new for new in records]


def cancel_what_waits(monkeypatch, database):
    async def delay(*arguments):
        try:
            return await honest(*arguments)
        except Suspended:
            raise asyncio.CancelledError from None

    honest = Context.delay
    monkeypatch.setattr(Context, "delay", delay)


# Each has the rules that it may break, and the seed where the search begins. Any change to a
# node's timing may move the find on.
BUGS = {
    "a replay ignores the order of outcomes": (
        hiding(lambda record: record.type == "turn"),
        {"changed", "skipped"},
        10,
    ),
    "a call that was given up is not logged": (hiding(logs_giving_up), {"changed", "skipped"}, 93),
    "a receive that was given up keeps its signal": (
        in_the_store(dropping_records(lambda new: new.action == "give_up")),
        {"lost"},
        311,
    ),
    "a timeout is not stored": (
        in_the_store(altering(Record, records=without_timeouts)),
        {"hung"},
        31,
    ),
    "a replay forgets its submits": (
        hiding(lambda record: record.type == "submits"),
        {"resubmitted"},
        22,
    ),
    "a wait is felt as a cancel": (cancel_what_waits, {"cancelled"}, 1),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_its_rule_in_a_program_that_passes_without_it(bug, database):
    plant, rules, first = BUGS[bug]
    for seed in range(first, first + PROGRAMS):
        if (program := generate(seed)).is_real:
            continue
        with pytest.MonkeyPatch.context() as monkeypatch:
            plant(monkeypatch, database)
            rule, _ = judge(program, seed, database).violation or (None, None)
        if rule in rules and not judge(program, seed, database).violation:
            return
    pytest.fail(f"{PROGRAMS} programs did not find it")
