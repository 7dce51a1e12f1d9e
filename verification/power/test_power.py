"""A few power cuts on each store. `make power` makes many."""

import shutil
import subprocess
import sys

import pytest

from tests.support.postgres import find_binaries
from verification.power.disk import Disk, prepare
from verification.power.run import run_cuts

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and cc"
    ),
    pytest.mark.timeout(300),
]
POSTGRES = pytest.param(
    "postgres", marks=pytest.mark.skipif(not find_binaries(), reason="PostgreSQL is not installed")
)


@pytest.mark.parametrize("is_synced", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "os.write(file, b'new')",
        "os.pwrite(file, b'new', 5000)",
        "os.ftruncate(file, 1)",
        "os.truncate(path, 1)",
        "os.posix_fallocate(file, 0, 20000)",
    ],
)
def test_a_cut_undoes_each_kind_of_change_unless_it_was_synced(change, is_synced, tmp_path):
    environment, path, old = prepare(tmp_path), tmp_path / "store" / "file", b"old" * 3000
    path.write_bytes(old)
    steps = ["import os", f"path = {str(path)!r}", "file = os.open(path, os.O_RDWR)", change]
    script = "; ".join(steps + ["os.fdatasync(file)"] * is_synced)
    subprocess.run([sys.executable, "-S", "-c", script], env=environment, check=True)
    new = path.read_bytes()

    Disk(tmp_path).cut(lambda versions: versions[0])

    assert new != old and path.read_bytes() == (new if is_synced else old)


@pytest.mark.parametrize("store", ["sqlite", POSTGRES])
def test_nothing_answered_or_shown_is_lost(store, claim):
    # A boot of PostgreSQL costs more, so it gets only some of the faults here.
    faults = (
        ["failed-sync", "cut"]
        if store == "postgres"
        else ["failed-sync", "crash-and-cut", "failed-sync-and-crash"]
    )
    counts, violation = run_cuts(store, seed=1, cuts=len(faults), faults=faults)

    claim(f"{store}: what was lost in {counts['cuts']} power cuts", violation, None)
    assert counts["pages lost"] and counts["failed syncs"]
    for subject in ("task", "cancel", "signal", "pause", "step", "answer", "ending"):
        assert counts[f"{subject}s checked"]


@pytest.mark.slow
def test_sqlite_syncs_what_it_recovers_from_a_crash():
    faults = ["crash-and-cut", "failed-sync-and-crash"]
    assert run_cuts("sqlite", seed=1, cuts=16, faults=faults)[1] is None


@pytest.mark.parametrize("store", ["sqlite", POSTGRES])
def test_the_check_fails_with_syncing_turned_off(store):
    _, violation = run_cuts(store, seed=1, cuts=1, bug="no-sync")
    assert violation.startswith("lost: ")


@pytest.mark.slow
@pytest.mark.parametrize("store", [POSTGRES])
def test_the_check_fails_if_reads_do_not_wait_for_a_sync(store):
    # It stops at the first loss, which nearly every cut brings.
    _, violation = run_cuts(store, seed=1, cuts=40, faults=["cut"], bug="reads-do-not-sync")
    assert violation.startswith(("lost: ", "changed: "))
