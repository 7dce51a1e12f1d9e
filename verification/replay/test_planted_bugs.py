"""The oracle finds bugs in the durable layer. Each is a patch of one of its methods."""

import pytest

from sluicegate.durable.branches import Branch
from sluicegate.durable.order import Order
from sluicegate.durable.replay import Replay
from sluicegate.durable.submits import EarlierSubmits
from sluicegate.durable.timeouts import Timeouts
from verification.replay.programs import generate
from verification.replay.trial import judge

PROGRAMS = 200


def nothing(*_):
    pass


async def nothing_async(*_):
    pass


def throw_as_it_is(branch, error, *_):
    return branch.coroutine.throw(error)


# Each has the seed where the search begins. Any change to a node's timing may move the find on.
BUGS = {
    "a replay ignores the order of outcomes": (Order, "load", nothing, 11),
    "a call that was given up is not logged": (Replay, "_give_up", nothing_async, 111),
    "a receive that was given up keeps its signal": (Replay, "_close_wait", nothing, 39),
    "a timeout is not stored": (Timeouts, "update", nothing, 131),
    "a replay forgets its submits": (EarlierSubmits, "find", nothing, 18),
    "a wait is felt as a cancel": (Branch, "throw", throw_as_it_is, 4),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_a_rule_in_a_program_that_passes_without_it(bug, database):
    owner, name, wrong, first = BUGS[bug]
    for seed in range(first, first + PROGRAMS):
        if (program := generate(seed)).is_real:
            continue
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, wrong)
            violation = judge(program, seed, database).violation
        if violation and not judge(program, seed, database).violation:
            return
    pytest.fail(f"{PROGRAMS} programs did not find it")
