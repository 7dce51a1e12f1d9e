"""serve, work and migrate, as real processes."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import subprocess

import httpx2
import pytest

from sluicegate.execution.processes import worker as worker_process
from tests.support import gated
from tests.support.gates import Switchboard
from tests.support.servers import Process, serve

GATED = "tests.support.gated"


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


def start(server, board, kind="coroutine", task_id="x", prefix=""):
    server.http.post(f"{prefix}/tasks", json={"id": task_id, "kind": kind, "input": board.port})
    return board.answer()


def stored(address, task_id="x"):
    """What the next node finds. Starting it settles the attempts of a node that died."""

    async def read():
        async with gated.create_service(address, concurrency=0) as service:
            return await service.get(task_id), await service.attempts(task_id)

    task, attempts = asyncio.run(read())
    return task.state, [(each.outcome, each.cleanup) for each in attempts]


def test_the_demo_prints_a_curl_line_that_works_and_ctrl_c_stops_it_cleanly(tmp_path):
    with serve(cwd=tmp_path) as server:
        curl = server.expect(r"(curl .*)\n")[1]
        assert str(tmp_path.resolve() / "sluicegate-demo.db") in server.output
        answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
        assert json.loads(answer)["result"]["words"] == 2
        primes = {"id": "primes", "kind": "count_primes", "input": 100}
        assert server.http.post("/tasks?wait=60", json=primes).json()["result"] == 25
        server.http.post("/tasks", json={"id": "slow", "kind": "countdown"})
        assert server.http.post("/tasks/slow/cancel").json()["state"] == "Cancelled"
        server.signal(signal.SIGINT)
        assert (server.wait(), "Traceback" in server.output) == (0, False)


MISTAKES = {
    "nowhere:service": "there is no module 'nowhere'",
    "json": "json has no Service",
    "mine:app": "try mine:service",
    "broken.py": "No module named 'missing' (",
    "--store no/such/folder/x.db": "the folder does not exist",
    "--store mine.py": "not a database",
    "--store /dev/null/x.db": "cannot open the store",
    "--store mysql:///x": "a file's path",
    "Server=db;Pwd=secret": "give a store's address with --store",
    "--capacity 0": "--capacity must be",
    "--waiting-capacity 0": "--waiting-capacity must be",
    "--port {taken}": "Address already in use",
    "--host 0.0.0.0": "set --token, or pass --allow-open",
}
# Each command line gets a fork, so that the server's code is imported only once.
SERVE_WITH_EACH = """
import os, sys, sluicegate.cli.node
for line in sys.argv[1:]:
    if not os.fork():
        sluicegate.cli.main(["serve", "--port", "0", *line.split()])
    print("exit", os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_mistake_gets_one_clear_line(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sluicegate\nservice = app = sluicegate.Service()\napp = 1"
    )
    (tmp_path / "broken.py").write_text("import missing")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        lines = [each.format(taken=taken.getsockname()[1]) for each in MISTAKES]
        with Process("-c", SERVE_WITH_EACH, *lines, cwd=tmp_path) as run:
            assert run.wait() == 0
    *outputs, rest = run.output.split("exit 1\n")
    assert rest == ""
    for output, cause in zip(outputs, MISTAKES.values(), strict=True):
        [line] = output.splitlines()
        assert line.startswith("Error: ") and cause in line


def test_variables_override_the_service_and_flags_override_variables(tmp_path):
    (tmp_path / "mine.py").write_text("import sluicegate\njobs = sluicegate.Service(capacity=1)")
    variables = {
        "SLUICEGATE_CAPACITY": "2",
        "SLUICEGATE_WAITING_CAPACITY": "5",
        "SLUICEGATE_CONCURRENCY": "3",
        "SLUICEGATE_TOKEN": "t0ken",
    }
    with serve("mine", "--concurrency", "4", cwd=tmp_path, **variables) as server:
        assert server.http.get("/overview").status_code == 401
        overview = server.http.get("/overview", headers={"authorization": "Bearer t0ken"}).json()
        assert (overview["capacity"], overview["nodes"][0]["concurrency"]) == (2, 4)
        assert overview["waiting_capacity"] == 5
    assert "t0ken" not in server.output


def test_with_no_token_a_foreign_host_name_is_refused():
    hosts = {
        "localhost:1": 200,
        "[::1]": 200,
        "Jobs.example": 200,
        "rebound.example": 403,
        "[": 403,
    }
    with serve(GATED, "--allow-host", "jobs.example") as server:
        seen = {
            host: server.http.get("/tasks", headers={"host": host}).status_code for host in hosts
        }
    assert seen == hosts


def test_migrate_prepares_a_store_and_can_be_repeated(address):
    for _ in range(2):
        with Process("-m", "sluicegate", "migrate", "--store", address) as run:
            assert (run.wait(), "is up to date" in run.output) == (0, True)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_a_second_hurries(sqlite_address, board, stop):
    with serve(GATED, "--store", sqlite_address, "--grace", "600") as server:
        quick, slow = start(server, board, "thread", "quick"), start(server, board, "process")
        server.signal(stop)
        server.expect(r"up to 600 s for tasks to finish \(2\)")
        assert server.http.post("/tasks", json={"id": "late", "text": "x"}).status_code == 503
        quick.finish()
        while not server.http.get("/tasks/quick").json()["done"]:
            pass
        server.signal(stop)
        slow.finish_cleanup()
        assert server.wait() == 0
    assert "1 drained, 1 given back" in server.output
    assert stored(sqlite_address) == ("Queued", [("shutdown", "finished")])


def test_a_thread_that_never_returns_does_not_hold_up_the_exit(sqlite_address, board):
    with serve(GATED, "--store", sqlite_address, "--grace", "0", KILL_AFTER="0") as server:
        start(server, board, "deaf")
        server.signal(signal.SIGTERM)
        assert server.wait() == 0
    assert "still running or not stored: ['x']" in server.output
    assert stored(sqlite_address) == ("Queued", [("crashed", "unknown")])


def test_no_worker_or_its_subprocess_outlives_a_killed_service(board):
    with serve(GATED) as server:
        line = start(server, board, "process")
        line.say("spawn")
        assert line.hear() == "spawned"
        server.kill()
        assert line.hear() == ""


def test_after_a_crash_a_cancelled_task_and_one_without_rerun_stay_ended(sqlite_address, board):
    with serve(GATED, "--store", sqlite_address) as server:
        start(server, board, "once", "once")
        line = start(server, board)
        assert server.http.post("/tasks/x/cancel?wait=0").status_code == 202
        assert line.hear() == "cleaning"
    assert stored(sqlite_address) == ("Cancelled", [("crashed", "unknown")])
    assert stored(sqlite_address, "once") == ("Failed", [("crashed", "unknown")])


@pytest.mark.parametrize("workers", [1, 2])
def test_mounted_under_plain_uvicorn_sigterm_ends_streams_and_cleans_up(
    sqlite_address, board, workers
):
    uvicorn = ("-m", "uvicorn", "tests.support.host:app", "--port", 0, "--workers", workers)
    with Process(*uvicorn, STORE=sqlite_address, GRACE="0") as host:
        url = host.expect(r"running on (http://\S+)")[1]
        host.expect(rf"(?s)(startup complete.*){{{workers}}}")
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as host.http:
            assert len(host.http.get("/jobs/overview").json()["nodes"]) == workers
            line = start(host, board, prefix="/jobs")
            with host.http.stream("GET", "/jobs/tasks/x/events") as stream:
                host.signal(signal.SIGTERM)
                assert b"Running" in stream.read()
        line.finish_cleanup()
        host.wait()
    assert "0 drained, 1 given back" in host.output
    assert stored(sqlite_address) == ("Queued", [("shutdown", "finished")])


def test_one_ctrl_c_to_uvicorns_workers_keeps_the_grace_period(sqlite_address, board):
    uvicorn = ("-m", "uvicorn", "tests.support.host:app", "--port", 0, "--workers", 2)
    with Process(*uvicorn, STORE=sqlite_address) as host:
        url = host.expect(r"running on (http://\S+)")[1]
        host.expect(r"(?s)(startup complete.*){2}")
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as host.http:
            line = start(host, board, prefix="/jobs")
        os.killpg(host.pid, signal.SIGINT)
        host.expect("Waiting for child process")  # which it says after sending its own SIGTERM
        host.expect(r"(?s)(Waiting for application shutdown.*){2}")
        line.finish()
        host.wait()
    assert stored(sqlite_address) == ("Succeeded", [("succeeded", "finished")])


def test_a_hurried_exit_leaves_no_worker_process_to_wait_for(board):
    with serve(GATED, "--grace", "0") as server:
        line = start(server, board, "process")
        server.signal(signal.SIGINT)
        assert line.hear() == "cleaning"
        server.signal(signal.SIGINT)
        assert (server.wait(), line.hear()) == (0, "")


def test_a_worker_whose_service_died_while_it_started_leaves_quietly(tmp_path, capfd):
    spawning = multiprocessing.get_context("spawn")
    (ours, pipe), (lifeline, dead_end) = spawning.Pipe(), spawning.Pipe(duplex=False)
    dead_end.close()
    arguments = (pipe, lifeline, None, tmp_path / "reaped", None)
    worker = spawning.Process(target=worker_process.main, args=arguments)
    with ours, pipe, lifeline:
        worker.start()
        worker.join()
    assert (worker.exitcode, capfd.readouterr().err) == (0, "")
