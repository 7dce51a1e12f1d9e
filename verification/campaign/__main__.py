"""Runs one campaign, prints its figures, and exits with 1 if a promise was broken."""

import asyncio
import os
import shutil
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import click

from verification.campaign.bugs import BUGS
from verification.campaign.checker import RULES, check
from verification.campaign.cluster import ASYNCHRONOUS_REPLICA, SETUPS
from verification.campaign.forks import Forks
from verification.campaign.run import figures, run_campaign

STORIES = 3
TASKS_PER_KILL = 30


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--setup", type=click.Choice([*SETUPS]), default="sqlite")
@click.option("--seed", default=1)
@click.option("--kills", type=click.IntRange(1), default=200, help="At least this many SIGKILLs.")
@click.option(
    "--tasks", type=click.IntRange(1), help="At least this many 202s.  [default: 30 a kill]"
)
@click.option("--bug", type=click.Choice([*BUGS, ASYNCHRONOUS_REPLICA]), help="Plant this bug.")
def main(setup, seed, kills, tasks, bug):
    folder = Path(tempfile.mkdtemp(prefix="sluicegate-campaign-"))
    click.echo(f"{setup}, seed {seed}, in {folder}")
    try:
        has_passed = _passes(setup, seed, kills, tasks, bug, folder)
    except BaseException:
        traceback.print_exc()
        has_passed = False
    if not has_passed:
        sys.exit(f"The history, the store and the logs are kept in {folder}")
    shutil.rmtree(folder)


def _passes(setup, seed, kills, tasks, bug, folder):
    report = partial(click.echo, err=True)
    began = time.monotonic()
    size = {"kills": kills, "tasks": tasks or TASKS_PER_KILL * kills}
    with Forks() as forks:
        history = asyncio.run(
            run_campaign(setup, folder, forks, seed=seed, **size, bug=bug or "", report=report)
        )
    wall, cpu = time.monotonic() - began, sum(os.times()[:4])
    killed = sum(fault.name.startswith("kill") for fault in history.faults)
    click.echo(
        f"SIGKILLs: {killed:,} in {wall:.0f} s. Each took {wall / killed:.2f} s, and"
        f" {cpu / killed:.2f} s of CPU in the nodes and the clients."
    )
    for heading, counts in figures(history).items():
        parts = ", ".join(f"{name}: {count:,}" for name, count in counts.most_common())
        click.echo(f"{heading}: {counts.total():,}" + (f" ({parts})" if parts else ""))

    violations = check(history)
    for rule in RULES:
        broken = [each for each in violations if each.rule == rule.__name__]
        verdict = f"FAIL ({len(broken):,})" if broken else "ok  "
        click.echo(f"{verdict} {rule.__name__.replace('_', ' ')}")
        for violation in broken[:STORIES]:
            click.echo(f"  {violation.id or 'node'}: {violation.detail}")
            for event in history.story(violation.id):
                click.echo(f"    {event}")
    return not violations


if __name__ == "__main__":
    main()
