"""What a forked child inherits, and how a node exits, with real servers."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import contextmanager

import asyncpg
import httpx2
import psutil
import pytest

from sluicegate import Service
from tests.support import forking
from tests.support.gates import Switchboard
from tests.support.running import everywhere, run
from tests.support.servers import Process

MODULE = "tests.support.forking"
UVICORN = ("-m", "uvicorn", f"{MODULE}:app", "--port", 0)
HOSTS = {
    "serve": ("-m", "sluicegate", "serve", MODULE, "--port", 0),
    "uvicorn": UVICORN,
    "uvicorn-asyncio": (*UVICORN, "--loop", "asyncio"),
    "hypercorn": ("-m", "hypercorn", f"{MODULE}:app", "--bind", "127.0.0.1:0", "--workers", 0),
    "hypercorn-daemonic": ("-m", "hypercorn", f"{MODULE}:app", "--bind", "127.0.0.1:0"),
    "uvicorn-workers": (*UVICORN, "--workers", 2),
}
SINGLE = ["serve", "uvicorn", "uvicorn-asyncio", "hypercorn"]

# The test's own threads make Python 3.12 warn of a fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@contextmanager
def hosted(host, **variables):
    with Process(*HOSTS[host], **variables) as server:
        url, server.port = server.expect(r"(http://127.0.0.1:(\d+))").groups()
        if host == "uvicorn-workers":
            server.expect(r"(?s)(startup complete.*){2}")
        prefix = "" if host == "serve" else "/jobs"
        with httpx2.Client(base_url=url + prefix, timeout=60, trust_env=False) as server.http:
            yield server


def ended(server, kind):
    return server.http.post("/tasks?wait=30", json={"id": kind, "kind": kind}).json()


@pytest.mark.parametrize("host", SINGLE)
def test_a_handler_may_fork_and_signal_its_children_or_exit_and_the_node_lives(host):
    with hosted(host) as server:
        assert ended(server, "in_a_pool")["result"] == [1, 2]
        assert ended(server, "in_a_workers_pool")["result"] == [1, 2]
        assert ended(server, "terminate_children")["result"] == [-signal.SIGTERM]
        assert ended(server, "use_own_sockets_in_a_child")["result"] == "MINE"
        assert ended(server, "run_a_command")["result"] == "echoed"
        error = ended(server, "exit_in_gather")["error"]
        assert (error["type"], error["message"]) == ("SystemExit", "0")
        assert server.http.get("/readyz").status_code == 200
        assert "Exception ignored" not in server.output


def test_a_process_handler_runs_under_a_daemonic_host():
    with hosted("hypercorn-daemonic") as server:
        assert ended(server, "in_a_workers_pool")["result"] == [1, 2]


@pytest.mark.parametrize("host", SINGLE)
async def test_a_child_that_outlives_its_node_holds_no_port_client_lock_or_worker(
    host, sqlite_address
):
    with Switchboard() as board, hosted(host, STORE=sqlite_address) as server:
        worker = psutil.Process(ended(server, "worker_pid")["result"])
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
            client.sendall(b"GET /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"404" in client.recv(1000)
            server.http.post(
                "/tasks", json={"id": "x", "kind": "leave_a_child", "input": board.port}
            )
            child = board.answer()
            server.process.kill()
            server.process.wait()
            while client.recv(1000):
                pass
        socket.create_server(("127.0.0.1", int(server.port))).close()
        while is_alive(worker):
            pass
        async with submitter(sqlite_address) as successor:
            assert (await successor.get("x")).error.type == "Crashed"
        child.say("still there?")
        assert child.hear() == "here"
        child.close()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_child_forked_before_the_host_listens_has_no_handed_down_socket(sqlite_address):
    with Switchboard() as board:
        async with submitter(sqlite_address) as service:
            await service.submit("leave_a_child", board.port)
        with hosted("uvicorn-workers", STORE=sqlite_address) as server:
            child = board.answer()
            ports = [each.laddr.port for each in psutil.Process(child.pid).net_connections()]
            assert int(server.port) not in ports and len(ports) == 2  # Both are the user's.
            child.close()


async def test_a_child_of_a_work_node_keeps_no_postgresql_connection(postgres_address):
    sessions = """SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'sluicegate' AND datname = current_database()"""
    work = ("-m", "sluicegate", "work", MODULE, "--store", postgres_address)
    with Switchboard() as board, Process(*work) as node:
        node.expect("is running")
        async with submitter(postgres_address) as service:
            await service.wait((await service.submit("in_a_pool")).task.id)
            await service.submit("leave_a_child", board.port)
        child = board.answer()
        node.process.kill()
        connection = await asyncpg.connect(postgres_address)
        async with asyncio.timeout(30):
            while await connection.fetchval(sessions):
                pass
        await connection.close()
        child.say("still there?")
        assert child.hear() == "here"
        child.close()


def submitter(address):
    service = Service(address, concurrency=0)
    service.task(forking.leave_a_child)
    service.task(forking.in_a_pool)
    return service


def fork_and_leave() -> list[int]:
    codes = []
    for leave in (lambda: sys.exit(7), lambda: 1 / 0, lambda: None):
        if (pid := os.fork()) == 0:
            return leave()
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return codes


@everywhere
async def test_a_forked_child_that_leaves_the_handler_exits(place):
    task, _ = await run(fork_and_leave, place)
    assert task.result == [7, 1, 0]


def test_an_exit_from_a_loop_callback_drains_says_why_and_is_a_failure():
    with hosted("serve") as server:
        server.http.post("/tasks", json={"id": "x", "kind": "exit_in_a_callback"})
        assert server.wait() == 1
    assert "cleaned up" in server.output
    assert "Error: stopped, because SystemExit(0) was raised" in server.output


def test_an_abandoned_thread_does_not_hold_up_the_exit():
    with hosted("serve", PYTHONUNBUFFERED="", KILL_AFTER="0") as server:
        server.http.post("/tasks", json={"id": "x", "kind": "abandon_a_thread"})
        server.expect("in the thread")
        server.signal(signal.SIGTERM)
        assert server.wait() == 0
    assert "without waiting for these threads" in server.output and "atexit ran" in server.output


def test_an_abandoned_thread_does_not_hold_up_uvicorns_exit():
    with hosted("uvicorn", KILL_AFTER="0") as server:
        server.http.post("/tasks", json={"id": "x", "kind": "abandon_a_thread"})
        server.expect("in the thread")
        server.signal(signal.SIGTERM)
        assert server.wait() == -signal.SIGTERM
    # Giving the task back would let it run again beside its own thread.
    assert "still running or not stored: ['x']" in server.output


def test_a_process_handler_prints_and_logs_as_a_thread_does():
    with hosted("serve", PYTHONUNBUFFERED="") as server:
        assert ended(server, "chatter")["state"] == "Succeeded"
        server.kill()
    for text in ("printed in a", " INFO logged in a process", " INFO logged on the", "no newline"):
        assert server.output.count(text) == 1
    assert "below the level" not in server.output
