"""Short campaigns on each set-up. `python -m verification.campaign` runs long ones."""

import pytest

from tests.support.postgres import find_binaries
from verification.campaign import faults
from verification.campaign.checker import check
from verification.campaign.cluster import SETUPS
from verification.campaign.isolation_rules import BUSY_FAULTS
from verification.campaign.run import figures, run_campaign

KILLS = 4
TASKS = 600
QUICK = ("sqlite", "sqlite-shared", "postgres")
# A busy spell outlasts a node timeout, so each quick campaign has only one kind.
LEFT_OUT = {"sqlite-shared": [faults.hold_the_gil], "postgres": [faults.block_the_loop]}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "setup",
    [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in SETUPS],
)
async def test_every_promise_holds_under_faults(setup, tmp_path, forks, claim):
    if not setup.startswith("sqlite") and not find_binaries():
        pytest.skip("PostgreSQL is not installed")

    print(f"The history, the store and the logs are in {tmp_path}")
    history = await run_campaign(
        setup, tmp_path, forks, seed=1, kills=KILLS, tasks=TASKS, without=LEFT_OUT.get(setup, ())
    )

    violations, counts = check(history), figures(history)
    for violation in violations[:3]:
        print(violation, *history.story(violation.id), sep="\n  ")
    struck, tasks = counts["faults"].total(), counts["tasks"].total()
    claim(f"{setup}: promises broken over {tasks:,} tasks and {struck} faults", violations, [])
    # With none of these, there would have been nothing to break.
    assert counts["faults"]["kill"] >= KILLS
    assert counts["submit answers"]["202"] >= TASKS
    assert counts["handlers caught by kills"].total() >= KILLS
    assert counts["submit answers"]["409 task-conflict"] and counts["cancel answers"]["200"]
    assert set(counts["settings stored"]) == {"paused", "limit", "rate", "capacity"}
    assert counts["errors"]["Superseded"] and counts["errors"]["Expired"]
    assert counts["ticks skipped"]["stored"] and counts["delete_many answers"]["200"]
    assert {"Succeeded", "Failed", "Cancelled"} == set(counts["tasks"])
    assert {"returned", "failed", "interrupted", "waited", "died"} == set(counts["attempts"])
    assert counts["facts"]["step returned"] and counts["facts"]["registered"]
    assert counts["errors"]["InvalidResult"] and counts["errors"]["InvalidCall"]
    assert counts["submit answers"]["400 invalid-request"] and counts["facts"]["done"]
    assert counts["ask answers"]["200"] and counts["facts"]["out of tries"]
    assert counts["facts"]["holding"] and (history.charges or setup.startswith("sqlite"))
    assert set(counts["handlers on a busy node"]) == set(BUSY_FAULTS) & set(counts["faults"])
