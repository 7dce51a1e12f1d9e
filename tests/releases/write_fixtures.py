"""Has the released commits write the stores in fixtures/, and records what they answered.

    python -m tests.releases.write_fixtures

This needs the git history. Run it with the oldest PostgreSQL at hand, so that later ones can
restore its dumps.
"""

import gzip
import json
import re
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sluicegate.store import is_postgres
from tests.releases.answers import timeless
from tests.releases.calls import HELD, branches, end_leases, send, statuses
from tests.releases.stored import FIXTURES
from tests.support import postgres
from tests.support.releases import (
    FORMAT_1_COMMIT,
    FORMAT_2_COMMIT,
    Release,
    eventually,
    submit,
    task_when,
)

WORKERS = 6  # The held tasks take them all, so that the tasks after them stay Queued.


def main():
    with tempfile.TemporaryDirectory() as folder, postgres.ThrowawayPostgres(fsync="off") as server:
        for format, commit in [(1, FORMAT_1_COMMIT), (2, FORMAT_2_COMMIT)]:
            release = Release.from_commit(commit, Path(folder, commit))
            with release.program() as program:
                for subject, fill in FILLS[format].items():
                    name = f"format_{format}_{subject}"
                    path = f"{folder}/{name}.db"
                    save(f"{name}.sqlite", path, fill(release, program, path))
                    with postgres.fresh_database(server.address) as address:
                        save(f"{name}.postgres", address, fill(release, program, address))
                if format == 1:
                    write("api.json", json.dumps(describe_api(release, program)).encode())


def save(name, address, answers):
    write(f"{name}.json", json.dumps(answers | {"written_at": time.time()}).encode())
    if is_postgres(address):
        command = [postgres.find_binaries() / "pg_dump", "--inserts", "--no-owner", address]
        write(name, re.sub(rb"(?m)^\\(un)?restrict .*", b"", subprocess.check_output(command)))
    else:
        with closing(sqlite3.connect(address)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        write(name, Path(address).read_bytes())


def write(name, content):
    (FIXTURES / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))


def describe_api(release, program):
    with release.serve(":memory:", "--capacity=3") as node:
        paths = node.http.get("/openapi.json").json()["paths"]
        routes = [[method, path] for path in paths for method in paths[path]]
        return {
            "surface": program.call("describe_surface"),
            "service": timeless(program.call("use_service")),
            "client": timeless(program.call("use_client", node.url)),
            "routes": routes,
            "statuses": statuses(node.http, routes),
        }


def fill_format_1(release, program, address):
    staging = _fill_with_tasks(release, program, address)
    return {"read": program.call("read_format_1", address), "staging": staging}


def fill_format_2(release, program, address):
    with release.serve(address, app="trees") as node:
        submit(node, "listening", "root", ["listen", "listen"])
        submit(node, "sleeping", "root", ["sleep"])
        _until_waiting(node, ["children", "children", "signal", "signal", "time"])
        send(node, branches(node, "listening")[0], "go", "before")
        _until_waiting(node, ["children", "children", "signal", "time"])
        options = {"input": 1, "key": "only", "unique": True, "delay": 3600, "group": "tenant"}
        submit(node, "original", "echo", **options)
        alias = node.http.post("/tasks", json={"id": "alias", "kind": "echo", **options})
        assert alias.json()["id"] == "original"
        yearly = {"kind": "echo", "input": 1, "cron": "0 0 1 7 *"}
        assert node.http.put("/schedules/yearly", json=yearly).is_success
        _stop(node)
    staging = _fill_with_tasks(release, program, address)
    return {"read": program.call("read_trees", address), "staging": staging}


def fill_with_branches(release, program, address):
    with release.serve(address, app="branching") as node:
        submit(node, "both", "both")
        submit(node, "in-time", "both_in_time", 86_400)
        submit(node, "late", "both_in_time", 1)
        for id in ("both", "in-time"):
            send(node, id, "buyer", "buyer")
            _until_parked_for(node, id, "seller")
        _until_parked_for(node, "late", "buyer", "seller")
        _stop(node)
    return {"pid": node.pid}


def fill_with_errors(release, program, address):
    program.call("fail_with_every_type", address)
    return {}


def fill_and_prune(release, program, address):
    return {"newest": program.call("prune_the_newest_of_format_1", address)}


FILLS = {
    1: {"tasks": fill_format_1, "errors": fill_with_errors, "pruned": fill_and_prune},
    2: {"tasks": fill_format_2, "errors": fill_with_errors, "branches": fill_with_branches},
}


def _fill_with_tasks(release, program, address):
    """Makes every sort of plain task and kills the node. Returns the SQL that staged a task."""
    with release.serve(address, f"--concurrency={WORKERS}", app="scheduled") as node:
        _add_ended_tasks(node)
        _add_running_tasks(node)
        _add_queued_tasks(node)
    if is_postgres(address):
        end_leases(address)
        program.call("connect", address)
        # They have a kind of their own. Format 1 listed a task that no node had counted yet only
        # if others of its kind were Queued, and format 2 never does.
        program.call("stage", "staged", kind="confirm", priority=3)
        program.call("stage", "staged_behind", kind="confirm", key="k")
        program.call("stage", "staged_later", kind="confirm", delay=3600)
        return program.call("disconnect")
    return None


def _stop(node):
    node.signal(signal.SIGTERM)
    assert node.wait() == 0


def _until_waiting(node, reasons):
    def look():
        tasks = node.http.get("/tasks?state=Running").json()["tasks"]
        assert sorted((task["waiting"] or {}).get("reason", "") for task in tasks) == reasons

    eventually(look)


def _until_parked_for(node, id, *names):
    def look():
        waiting = node.http.get(f"/tasks/{id}").json().get("waiting")
        assert waiting and waiting["detail"] in names

    eventually(look)


def _add_ended_tasks(node):
    submit(node, "succeeded", "echo", {"é": [1, 2.5, "\0", 2**62]}, note="a note", key="used")
    submit(node, "failed", "fail_twice", priority=-3)
    submit(node, "backing_off", "back_off", key="slow")
    submit(node, "cancelled", "echo", delay=3600)
    node.http.post("/tasks/cancelled/cancel")
    for id in ("rated_1", "rated_2", "rated_3"):
        submit(node, id, "rated")
    for id in ("succeeded", "failed", "rated_2"):
        task_when(node, id, done=True)
    task_when(node, "backing_off", state="Queued", attempt=1)
    submit(node, "retried", "fail", key="again")
    task_when(node, "retried", done=True)


def _add_running_tasks(node):
    def find_tick():
        ticks = node.http.get("/tasks?kind=tick").json()["tasks"]
        assert ticks
        return ticks[0]["id"]

    submit(node, "running", "hold", key="k")
    submit(node, "cancelling", "hold")
    submit(node, "unrepeatable", "once")
    submit(node, "limited", "limited")
    submit(node, "urgent_running", "hold", priority=9)
    for id in (eventually(find_tick), "running", "cancelling", "unrepeatable", "limited"):
        task_when(node, id, progress=HELD)
    task_when(node, "urgent_running", progress=HELD)
    assert node.http.post("/tasks/cancelling/cancel?wait=0").json()["state"] == "Cancelling"


def _add_queued_tasks(node):
    assert node.http.post("/tasks/retried/retry").json()["state"] == "Queued"
    submit(node, "low", "echo", priority=-1)
    submit(node, "plain", "echo")
    submit(node, "behind", "echo", key="k", priority=7)
    submit(node, "high", "pid", priority=5)
    submit(node, "delayed", "echo", delay=3600, key="late")
    submit(node, "behind_delayed", "echo", key="late")
    submit(node, "behind_and_delayed", "echo", key="late", delay=3600)
    submit(node, "behind_backoff", "echo", key="slow")
    submit(node, "over_limit", "limited", priority=-9)
    submit(node, "squatter", "echo", key="schedule:tick")


if __name__ == "__main__":
    main()
