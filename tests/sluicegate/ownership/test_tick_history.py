import random

from sluicegate.schedules.tick_history import MOST_RANGES, TickHistory


def test_every_tick_stays_covered_in_a_few_ranges():
    history, ran, pick = TickHistory([]), [], random.Random(0)
    for tick in pick.sample(range(0, 10**6, 10), 300):
        for each, previous in (tick, None), (tick + 5, tick):
            if history.covered_until(each) is None:
                history = TickHistory.read(history.stored_with(each, previous))
                ran.append(each)
        assert len(history.ranges) <= MOST_RANGES
        assert None not in map(history.covered_until, ran)


def test_the_gap_of_a_jump_outlasts_longer_old_ones_and_shorter_new_ones():
    history, day = TickHistory([]), 86_400
    for tick in [*range(0, 50 * day, 10 * day), *range(41 * day, 41 * day + 100, 2)]:
        history = TickHistory.read(history.stored_with(tick, None))
    assert history.covered_until(40 * day + 5) is None
