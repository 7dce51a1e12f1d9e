"""Runs the machine in a folder of its own, with the shim preloaded."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from verification.power.disk import prepare
from verification.power.machine import FAULTS

BUGS = ("no-sync", "reads-do-not-sync")


def run_cuts(store, *, seed, cuts, faults=(), bug=None):
    """The counts of what was done, and the first violation or None."""
    folder = Path(tempfile.mkdtemp(prefix="sluicegate-power-")).resolve()
    arguments = json.dumps([str(folder), store, seed, cuts, [*(faults or FAULTS)], bug])
    machine = subprocess.run(
        [sys.executable, "-m", "verification.power.machine", arguments],
        env=prepare(folder),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=False,
    )
    kept = f"The store and the logs are kept in {folder}"
    if machine.returncode:
        raise RuntimeError(f"The machine exited with {machine.returncode}. {kept}")
    counts, violation = json.loads(machine.stdout)
    if violation and not bug:
        return counts, f"{violation}\n{kept}"
    shutil.rmtree(folder)
    return counts, violation
