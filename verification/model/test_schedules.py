"""Both stores treat schedules as the model does, and the check finds bugs planted in it."""

import pytest

from verification.model import bugs
from verification.model.check import Disagreement
from verification.model.schedule_check import check_schedules
from verification.model.test_stores import SEEDS

BUGS = [
    bugs.a_stale_tick_counts,
    bugs.an_old_version_ticks,
    bugs.a_tick_is_never_too_late,
    bugs.any_node_ticks,
    bugs.a_pause_stops_no_tick,
    bugs.runs_pile_up,
    bugs.a_full_queue_loses_a_tick,
    bugs.a_new_version_does_not_wait,
    bugs.a_jump_of_the_clock_silences_a_schedule,
    bugs.one_schedule_too_many_fits,
    bugs.a_resume_makes_up_ticks,
]
FIRST_SEEDS = {bugs.a_tick_is_never_too_late: 3}  # Seed 0 finds each of the others.


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_store_treats_schedules_as_the_model_does(address, seed):
    await check_schedules(address, seed)


@pytest.mark.parametrize("bug", BUGS)
async def test_a_planted_bug_is_found(tmp_path, bug):
    first = FIRST_SEEDS.get(bug, 0)
    with pytest.raises(Disagreement):
        for seed in range(first, first + 8):
            await check_schedules(str(tmp_path / f"{seed}.db"), seed, bugs.planted(bug))
