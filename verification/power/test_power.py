"""A few power cuts on each store. `make power` makes many."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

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


CHECKPOINTS = """
import os, sqlite3, sys
from pathlib import Path
from sluicegate.store.sqlite.file import SqliteFile
from verification.power.disk import Disk

folder, ending = Path(sys.argv[1]), sys.argv[2]
file = SqliteFile(str(folder / "store" / "tasks.db"), "node")
writer, reader = file.open(), file.connect()

def commit(statement):
    with file.writing(adds_tasks=False):
        writer.execute(statement)

commit("CREATE TABLE early (value)")
commit("CREATE TABLE late (value)")
writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
commit("INSERT INTO early VALUES ('answered')")
reader.executescript("BEGIN; SELECT * FROM early")
commit("INSERT INTO late VALUES (1)")
writer.execute("PRAGMA wal_checkpoint")  # It stops at the reader's commit, and syncs only the log.
reader.close()
writer.execute("PRAGMA wal_autocheckpoint = 1")
Disk(folder).control.syncs_to_failure = 3  # The commit's, the log's, and then the file's.
commit("INSERT INTO late VALUES (2)")
if ending == "another program checkpoints":
    file.connect().execute("PRAGMA wal_checkpoint(TRUNCATE)")
elif ending == "closes":
    file.close()
else:
    commit("INSERT INTO late VALUES (3)")
    commit("INSERT INTO late VALUES (4)")  # The log begins anew.
os._exit(0)
"""


@pytest.mark.parametrize("ending", ["goes on", "closes", "another program checkpoints"])
def test_a_failed_sync_loses_no_page_that_an_earlier_checkpoint_copied(ending, tmp_path):
    command, root = [sys.executable, "-c", CHECKPOINTS, tmp_path, ending], Path(__file__).parents[2]
    subprocess.run(command, env=prepare(tmp_path), cwd=root, check=True)

    (disk := Disk(tmp_path)).cut(lambda versions: versions[0])

    assert disk.control.failed_syncs == 1
    with closing(sqlite3.connect(tmp_path / "store" / "tasks.db")) as connection:
        assert connection.execute("SELECT * FROM early").fetchall() == [("answered",)]
