"""Both stores treat schedules as the model does, and the check finds bugs planted in it."""

import inspect

import pytest

from verification.model import schedules
from verification.model.check import Disagreement
from verification.model.reads import Model
from verification.model.schedule_check import check_schedules
from verification.model.test_stores import SEEDS

BUGS = {
    "a stale step counts": ("schedule.settled_at == tick.seen and ", ""),
    "an old version ticks": (" or schedule.new.version != tick.version", ""),
    "a step is never too late": (" and not is_late", ""),
    "any node ticks": ("return is_mine and not", "return not"),
    "a pause stops nothing": ("is_mine and not schedule.is_paused", "is_mine"),
    "runs pile up": ('"last_run" if self._runs(tick.name) else None', "None"),
    "a full queue loses a tick": ('in ("submitted", "known")', 'in ("submitted", "capacity")'),
    "a new version does not wait": (" and new.version == old.new.version", ""),
    "a jump silences it": ("        self._rewind()\n", ""),
    "there is no limit": (">= most", "> most"),
    "a resume makes up ticks": ("max(schedule.settled_at, self.now)", "schedule.settled_at"),
}


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_store_treats_schedules_as_the_model_does(address, seed):
    await check_schedules(address, seed)


@pytest.mark.parametrize("name", BUGS)
async def test_a_planted_bug_is_found(tmp_path, name):
    source, (right, wrong) = inspect.getsource(schedules), BUGS[name]
    assert source.count(right) == 1
    names = dict(vars(schedules))
    exec(source.replace(right, wrong), names)
    planted = type("Planted", (names["Schedules"],), {})
    methods = {key: value for key, value in vars(Model).items() if not key.startswith("__")}
    bases = [planted if base is schedules.Schedules else base for base in Model.__bases__]
    with pytest.raises(Disagreement):
        for seed in range(8):
            await check_schedules(str(tmp_path / f"{seed}.db"), seed, type("M", (*bases,), methods))
