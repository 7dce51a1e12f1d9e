"""A mounted service under each real server, which stops it or replaces its worker."""

import os
import signal
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.sluicegate.cli.test_running import start, stored
from tests.support.gates import Switchboard
from tests.support.servers import Process

pytestmark = pytest.mark.slow

APP = "tests.support.host:app"
GUNICORN = f"-m gunicorn {APP} --bind 127.0.0.1:0 --no-control-socket"
HOSTS = {
    "hypercorn": f"-m hypercorn {APP} --bind 127.0.0.1:0",
    "granian": f"-m granian {APP} --interface asgi --uds {{folder}}/socket",
    "gunicorn": f"{GUNICORN} --worker-class uvicorn_worker.UvicornWorker",
    "gunicorn-asgi": f"{GUNICORN} --worker-class asgi",
}
RECYCLING = {
    "hypercorn": "--max-requests 10",
    "gunicorn": "--max-requests 10 --preload",
    "gunicorn-asgi": "--max-requests 10",
}


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


@pytest.fixture
def hosted(sqlite_address, tmp_path_factory):
    @contextmanager
    def hosted(name, options="", grace=0):
        folder = tmp_path_factory.mktemp("host")
        command = f"{HOSTS[name]} {options}".format(folder=folder).split()
        with Process(*command, STORE=sqlite_address, GRACE=str(grace)) as host:
            if name == "granian":  # It does not say which port it picked.
                host.expect("Started worker")
                url, transport = "http://localhost", httpx2.HTTPTransport(uds=f"{folder}/socket")
            else:
                url, transport = host.expect(r"http://127\.0\.0\.1:\d+")[0], None
            settings = {"transport": transport, "headers": {"connection": "close"}, "timeout": 60}
            with httpx2.Client(base_url=url, trust_env=False, **settings) as host.http:
                yield host

    return hosted


def use_up_its_requests(host):
    while "stopping:" not in host.output and host.process.poll() is None:
        with suppress(httpx2.TransportError):  # Once the port is closed, nobody answers.
            host.http.get("/jobs/healthz", timeout=0.2)


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("kind", ["coroutine", "process"])
def test_sigterm_ends_open_streams_and_cleanup_runs(hosted, sqlite_address, board, name, kind):
    with hosted(name) as host:
        line = start(host, board, kind, prefix="/jobs")
        with host.http.stream("GET", "/jobs/tasks/x/events") as stream:
            host.signal(signal.SIGTERM)
            assert b"Running" in stream.read()  # It would raise if the host had cut it off.
        line.finish_cleanup()
        assert host.wait() == 0
    assert stored(sqlite_address) == ("Queued", [("shutdown", "finished")])


@pytest.mark.parametrize("name", RECYCLING)
def test_a_recycled_worker_ends_its_streams_and_hands_its_task_on(hosted, board, name):
    with hosted(name, RECYCLING[name]) as host:
        line = start(host, board, prefix="/jobs")
        with host.http.stream("GET", "/jobs/tasks/x/output") as stream:
            use_up_its_requests(host)
            assert b"event: end" not in stream.read()
        line.finish_cleanup()
        assert board.answer().pid != line.pid
        first = host.http.get("/jobs/tasks/x/attempts").json()["attempts"][0]
    assert (first["outcome"], first["cleanup"]) == ("shutdown", "finished")


def test_gunicorn_lets_a_recycled_worker_drain_for_longer_than_its_timeout(hosted, board):
    with hosted("gunicorn", f"{RECYCLING['gunicorn']} --timeout 4", grace=7) as host:
        line = start(host, board, prefix="/jobs")
        use_up_its_requests(host)
        line.finish_cleanup()
        host.expect("0 drained, 1 given back")
    assert "WORKER TIMEOUT" not in host.output


@pytest.mark.parametrize(
    ("name", "number"),
    [("hypercorn", signal.SIGINT), ("granian", signal.SIGINT), ("gunicorn", signal.SIGTERM)],
)
def test_one_signal_to_the_whole_group_keeps_the_grace_period(
    hosted, sqlite_address, board, name, number
):
    with hosted(name, grace=60) as host:
        line = start(host, board, prefix="/jobs")
        os.killpg(host.pid, number)
        host.expect("stopping: up to 60 s")
        # The supervisor sends this too, but perhaps not yet. A third signal deadlocks granian.
        if name == "gunicorn":
            os.kill(line.pid, signal.SIGTERM)
        line.finish()
        assert host.wait() == 0
    assert stored(sqlite_address) == ("Succeeded", [("succeeded", "finished")])
