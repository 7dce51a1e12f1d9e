import asyncio
import os
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kchannel import Channel, ChannelClosed, select
from tests.kchannel.harness import CALLBACKS, SHAPES, Harness
from tests.kchannel.support import LOOPS, drain, settle

DEPTH = int(os.environ.get("KCHANNEL_DEPTH", 5))
EXAMPLES = int(os.environ.get("KCHANNEL_EXAMPLES", 100))
SHORT_STEPS = ["send", "receive", "try_send", "try_receive", "close", "cancel", "resume"]
# The hard cases begin with elements in flight to cancelled receivers, which takes many steps.
OPENINGS = {
    "one_in_flight": [("select_receive", 0), ("receive", 0), ("try_send", 0)],
    "two_coming_back": [
        *[("receive", 0)] * 2,
        *[("try_send", 0)] * 2,
        ("cancel_task", 0),
        ("cancel_task", 1),
    ],
}
# Repeats are weights: a channel that ends early tests little.
LONG_STEPS = [
    *["send", "receive", "try_send", "try_receive", "cancel_task", "resume"] * 4,
    *["send_many", "receive_many", "select_send", "select_receive", "expire"] * 2,
    *["receive_catching", "next", "close", "close_with_cause", "cancel"],
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=EXAMPLES)


def ignore_callback_errors():
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)


def state_of(harness):
    """Everything that decides what happens next, private fields too, but not which element."""
    model, channel = harness.model, harness.real.channel
    return (
        tuple(
            (op.limit, op.cancelled, op.outcome > 0 if type(op.outcome) is int else str(op.outcome))
            for op in harness.pending()
        ),
        tuple(element > 0 for element in channel._buffer),
        tuple(waiter.done() for waiter in channel._senders),
        tuple(waiter.done() for waiter in channel._receivers),
        (model.ending, model.cancelled, channel._returned, channel._in_flight),
        (channel._just_append, channel._just_pop),
    )


async def explore(shape, callback, opening=(), extra_steps=(), depth=DEPTH):
    """Try every step after every schedule, going on from each distinct state only once."""
    ignore_callback_errors()
    seen, frontier = set(), [(opening, 2 if opening else 0)]
    for _ in range(depth):
        reached = []
        for prefix, pending in frontier:
            steps = [(step, 0) for step in (*SHORT_STEPS, *extra_steps)]
            steps += [(step, n) for step in ("cancel_task", "expire") for n in range(pending)]
            for step in steps:
                harness, schedule = Harness(shape, callback, by_hand=True), [*prefix, step]
                try:
                    for each in schedule:
                        await harness.apply(*each)
                    harness.compare()
                    if (state := state_of(harness)) not in seen:
                        seen.add(state)
                        reached.append((schedule, len(harness.pending())))
                    await harness.finish()
                except Exception as error:
                    error.add_note(f"schedule: {schedule}")
                    raise
        frontier = reached
    return len(seen)


@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("shape", ["rendezvous", "one", "conflated", "drop_latest"])
def test_every_short_schedule_matches_the_model(shape, callback):
    assert asyncio.run(explore(shape, callback)) > 50


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("shape", ["rendezvous", "one", "drop_oldest"])
def test_every_short_sequel_to_a_hand_off_matches_the_model(shape, opening):
    extra_steps = ["receive_many", "select_send"]
    assert asyncio.run(explore(shape, "none", OPENINGS[opening], extra_steps, DEPTH - 1)) > 50


@pytest.mark.parametrize("loop", ["by_hand", *LOOPS])
@seeded
@given(
    shape=st.sampled_from(list(SHAPES)),
    callback=st.sampled_from(["none", "none", *CALLBACKS]),
    schedule=st.lists(
        st.tuples(st.sampled_from(LONG_STEPS), st.integers(0, 3)), min_size=20, max_size=60
    ),
)
def test_long_schedules_match_the_model(loop, shape, callback, schedule):
    async def check():
        ignore_callback_errors()
        harness = Harness(shape, callback, by_hand=loop == "by_hand")
        for step in schedule:
            await harness.apply(*step)
            harness.compare()
        await harness.finish()

    with asyncio.Runner(loop_factory=LOOPS.get(loop)) as runner:
        runner.run(check())


@pytest.mark.parametrize("loop", LOOPS)
@seeded
@given(
    capacities=st.tuples(*[st.integers(0, 1)] * 3),
    schedule=st.lists(
        st.tuples(
            st.sampled_from(["select"] * 6 + ["cancel_task", "tick"] * 3 + ["close"]),
            st.dictionaries(st.integers(0, 2), st.booleans(), min_size=1),
        ),
        min_size=10,
        max_size=30,
    ),
)
def test_competing_selects_give_each_element_one_fate(loop, capacities, schedule):
    async def check():
        offered, fates, tasks = [], [], []
        channels = [Channel(capacity, on_undelivered=fates.append) for capacity in capacities]

        async def choose(sends_on):
            elements = {on: object() for on, sends in sends_on.items() if sends}
            offered.extend(elements.values())
            clauses = [
                channels[on].on_send(elements[on]) if sends else channels[on].on_receive()
                for on, sends in sends_on.items()
            ]
            try:
                index, value = await select(*clauses)
            except ChannelClosed:  # the chosen clause reported its element, if it had one
                fates.extend(element for element in elements.values() if element not in fates)
                return
            if elements.pop(list(sends_on)[index], None) is None:
                fates.append(value)
            fates.extend(elements.values())

        for step, sends_on in schedule:
            first = next(iter(sends_on))
            if step == "select":
                tasks.append(asyncio.create_task(choose(sends_on)))
            elif step == "close":
                channels[first].close()
            elif step == "cancel_task" and (live := [task for task in tasks if not task.done()]):
                live[first % len(live)].cancel()
            if step in ("select", "tick"):
                await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await settle()
        for channel in channels:
            assert not (channel._senders or channel._receivers or channel._in_flight)
            fates.extend(drain(channel))
        assert Counter(fates) == Counter(offered)

    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        runner.run(check())
