"""Each rule can fail. These bugs wrap the public calls, so they hold for any durable layer."""

import asyncio
from contextvars import Context as Variables
from itertools import count

import pytest

from sluicegate import Context, ReceivedRequest, Service
from verification.replay.programs import Program, Statement
from verification.replay.trial import judge
from verification.replay.witness import RULES

numbers = count()

STEP = Statement("step", "step1", {"job": ("step1", 0.0, ""), "is_caught": False})
DELAY = Statement("delay", "last", {"seconds": 0.2})
JOBS = [("map1-a", 0.0, ""), ("map1-b", 0.0, "")]
MAP = Statement(
    "map", "map1", {"jobs": JOBS, "is_set": True, "returns_errors": False, "is_caught": False}
)
RECEIVES = [Statement("receive", f"receive{n}", {"signal": "a", "timeout": None}) for n in (1, 2)]
REQUEST = Statement("receive", "receive1", {"signal": "a", "timeout": None, "answers": True})
UNAWAITED = Statement("unawaited", "unawaited1", {"job": ("unawaited1", 0.1, "")})
GUARDED = Statement("finally", "finally1", {"seconds": None}, ((DELAY,),))


async def gives_another_value(step, *arguments):
    return f"{await step(*arguments)}+{next(numbers)}"


async def forgets_its_record(step, ctx, name, *arguments):
    return await step(ctx, f"{name}-{next(numbers)}", *arguments)


async def has_other_arguments(step, ctx, name, function, job, _):
    return await step(ctx, name, function, job, next(numbers))


async def answers_another(reply, request, value):
    await reply(request, "re b:0")


async def does_nothing(*_):
    pass


async def shows_the_linger(step, ctx, *arguments):
    return f"{await step(ctx, *arguments)} at {ctx.state.service.settings.linger}"


async def raises(*_):
    raise KeyError


async def goes_by_place(map, ctx, name, handler, jobs):
    return await map(ctx, name, handler, sorted(jobs))


async def gives_the_first_again(receive, *arguments):
    await receive(*arguments)
    return "a:0"


async def drops_one(receive, *arguments):
    await receive(*arguments)
    return await receive(*arguments)


async def forgets_its_handler(submit, *arguments, **options):
    return await asyncio.create_task(submit(*arguments, **options), context=Variables())


async def is_made_twice(call, *arguments):
    await call(*arguments)
    await call(*arguments)


async def ends_in_a_cancel(delay, *arguments):
    try:
        await delay(*arguments)
    except BaseException:
        raise asyncio.CancelledError from None


async def never_lasts(delay, ctx, name, _):
    await delay(ctx, name, 0)


async def never_ends(delay, ctx, name, _):
    await delay(ctx, name, 3600)


BUGS = {
    "changed": (Context, "step", gives_another_value, [STEP, DELAY]),
    "repeated": (Context, "step", forgets_its_record, [STEP, DELAY]),
    "held": (Context, "step", has_other_arguments, [STEP, DELAY]),
    "abandoned": (Context, "step", does_nothing, [UNAWAITED]),
    "differs": (Context, "step", shows_the_linger, [STEP]),
    "error": (Context, "step", raises, [STEP]),
    "mismatched": (Context, "map", goes_by_place, [MAP, DELAY]),
    "taken twice": (Context, "receive", gives_the_first_again, RECEIVES),
    "lost": (Context, "receive", drops_one, RECEIVES),
    "resubmitted": (Service, "submit", forgets_its_handler, [Statement("submit", "s1"), DELAY]),
    "output": (Context, "emit", is_made_twice, [Statement("emit", "emit1")]),
    "cancelled": (Context, "delay", ends_in_a_cancel, [GUARDED]),
    "unanswered": (ReceivedRequest, "reply", answers_another, [REQUEST]),
    "unpatched": (Context, "patched", does_nothing, [Statement("patched", "patched1")]),
    "early": (Context, "delay", never_lasts, [DELAY]),
    "hung": (Context, "delay", never_ends, [DELAY]),
}


def broken_by(statements, database, has_races=False):
    program = Program(tuple(statements), has_races, asks=REQUEST in statements)
    verdicts = (judge(program, seed, database) for seed in range(3))
    return {each.violation[0] for each in verdicts if each.violation}


@pytest.mark.parametrize("rule", BUGS)
def test_a_rule_is_broken_by_its_bug_and_by_nothing_else(rule, database, monkeypatch):
    owner, name, bug, statements = BUGS[rule]
    assert broken_by(statements, database) == set()
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: bug(right, *args, **options))
    assert broken_by(statements, database) == {rule}


@pytest.mark.parametrize(
    ("rule", "first_run"),
    [("skipped", "run.see('place', 1)"), ("uncleaned", "run.opened('block')")],
)
def test_a_rule_is_broken_by_what_only_the_first_run_does(rule, first_run, database, monkeypatch):
    source = f"""async def handler(ctx, service, run):
        if run.number == 1:
            {first_run}
        await ctx.delay('last', 0.2)
    """
    monkeypatch.setattr(Program, "source", lambda _: source)
    assert broken_by([], database, has_races=True) == {rule}


def test_every_rule_has_a_bug():
    assert {*BUGS, "skipped", "uncleaned"} == RULES.keys()
