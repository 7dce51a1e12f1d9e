"""Several nodes on one store, of either kind."""

import asyncio
import fcntl
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sluicegate import Context, Progress, Service, TaskRequest, Waiting
from tests.support import gated
from tests.support.clock import Clock
from tests.support.gates import Gate, Switchboard, next_commit, until
from tests.support.servers import Process, serve

NO_HEARTBEATS = 43_200  # an hour apart, so that only hints can carry the news


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


def node(address, *flags, **variables):
    return serve("tests.support.gated", "--store", address, *flags, **variables)


def submit(server, board, kind="coroutine"):
    body = {"id": "x", "kind": kind, "input": board.port}
    assert server.http.post("/tasks", json=body).status_code == 202


async def test_any_node_sees_progress_and_cancels_after_the_owners_cleanup(address, board):
    web = gated.create_service(address, concurrency=0, node_timeout=NO_HEARTBEATS)
    async with web, gated.create_service(address, node_timeout=NO_HEARTBEATS):
        await web.submit("coroutine", board.port, id="x")
        line = await asyncio.to_thread(board.answer)
        await until(web, "x", progress=Progress(0.5, "held"))
        cancelling = asyncio.create_task(web.cancel("x"))
        assert await asyncio.to_thread(line.hear) == "cleaning"
        assert ((await web.get("x")).state, cancelling.done()) == ("Cancelling", False)
        line.say("go")
        assert (await cancelling).cleanup == "finished"


async def test_a_limit_and_a_key_hold_across_nodes(address):
    active, peaks, order = {"limited": 0, "keyed": 0}, {}, []

    async def work(number: int, ctx: Context):
        active[ctx.kind] += 1
        peaks[ctx.kind] = max(peaks.get(ctx.kind, 0), active[ctx.kind])
        order.extend([number] * (ctx.kind == "keyed"))
        await all_submitted.hold()
        await next_commit(services[number % 2])
        active[ctx.kind] -= 1

    services, all_submitted = [Service(address, concurrency=2) for _ in range(2)], Gate()
    for service in services:
        service.task(name="limited", limit=3)(work)
        service.task(name="keyed")(work)
    async with services[0], services[1]:
        for n in range(15):
            await services[n % 2].submit("keyed", n, id=f"k{n}", key="k")
            await services[n % 2].submit("limited", n, id=f"l{n}")
        await until(services[0], "l14", waiting=Waiting("limit"))
        all_submitted.open()
        await asyncio.gather(*(services[0].wait(f"{kind}{n}") for kind in "kl" for n in range(15)))
    assert (peaks, order) == ({"limited": 3, "keyed": 1}, list(range(15)))


async def test_a_delayed_task_wakes_an_idle_node(address):
    async with gated.create_service(address, node_timeout=NO_HEARTBEATS) as service:
        await service.submit("echo", "x", id="x", delay=0.05)
        task = await service.wait("x")
    assert task.started_at >= task.run_at > task.accepted_at


def test_one_id_through_two_processes_at_once_is_one_task_and_one_run(address, board):
    with node(address) as one, node(address) as two, ThreadPoolExecutor(20) as threads:
        body = {"id": "x", "kind": "coroutine", "input": board.port}
        answers = threads.map(lambda each: each.http.post("/tasks", json=body), [one, two] * 10)
        assert sorted(answer.status_code for answer in answers) == [200] * 19 + [202]
        board.answer().finish()
        assert two.http.get("/tasks/x?wait=60").json()["attempt"] == 1
        assert not board.has_caller()


def test_a_dead_nodes_task_runs_on_a_worker_with_no_http(address, board):
    # On SQLite the death itself is seen, so the timeout may be as long as we like.
    timeout = "2" if address.startswith("postgres") else "9999"
    with node(address, NODE_TIMEOUT=timeout) as victim:
        submit(victim, board)
        board.answer()
        work = ("-m", "sluicegate", "work", "tests.support.gated", "--store", address)
        with Process(*work, NODE_TIMEOUT="2") as worker:
            worker.expect("is running")
            victim.kill()
            line = board.answer()
            assert (line.attempt, line.pid) == (2, worker.pid)
            worker.signal(signal.SIGTERM)
            line.finish()
            assert worker.wait() == 0


def test_a_frozen_node_blocks_nobody_and_its_late_result_is_refused(address, board):
    with node(address, NODE_TIMEOUT="2", HANG_TIMEOUT="3") as frozen:
        submit(frozen, board, "deaf")
        stale = board.answer()
        with node(address, NODE_TIMEOUT="2") as other:
            with between_commits(address):
                frozen.signal(signal.SIGSTOP)
                os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
            fresh = board.answer()
            fresh.say("raise")
            fresh.finish_cleanup()
            theirs = other.http.get("/tasks/x?wait=60").json()
            assert (theirs["state"], theirs["attempt"]) == ("Failed", 2)

            frozen.signal(signal.SIGCONT)
            stale.finish()
            frozen.signal(signal.SIGTERM)  # it tries to store every outcome before it exits
            assert frozen.wait() == 0
            assert other.http.get("/tasks/x").json() == theirs


@contextmanager
def between_commits(address):
    """SQLite's own write lock cannot be taken from a process that is frozen while holding it."""
    with open(os.devnull if address.startswith("postgres") else f"{address}-locks/write") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


async def test_a_task_that_outlasts_the_node_timeout_five_times_starts_once(address):
    clock, gate = await Clock(address).install(), Gate()
    services = [Service(address, node_timeout=NO_HEARTBEATS) for _ in range(2)]
    for service in services:
        service.configure(clock=clock.seconds)
        service.task(name="long")(gate.hold)
    async with services[0], services[1]:
        await services[0].submit("long", id="x")
        await gate.reached()
        for _ in range(20):
            clock.advance(NO_HEARTBEATS / 4)
            for service in services:
                service._node.lease.renew_early()
                await next_commit(service)
        gate.open()
        assert ((await services[1].wait("x")).attempt, gate.arrivals) == (1, 1)


DEADLY = """
import asyncio, os
from sluicegate import Service

service = Service()

@service.task
async def healthy():
    await asyncio.sleep(0.05)

@service.task
async def deadly():
    os._exit(3)
"""


async def test_a_handler_that_kills_its_node_fails_and_its_neighbours_do_not(tmp_path):
    (tmp_path / "jobs.py").write_text(DEADLY)
    observer = Service(tmp_path / "sluicegate.db", concurrency=0)
    for kind in ("healthy", "deadly"):
        observer.task(name=kind)(lambda: None)
    async with observer:
        kinds = ["healthy"] * 50 + ["deadly"] + ["healthy"] * 100
        ids = [each.task.id for each in await observer.submit_many([*map(TaskRequest, kinds)])]
        ended = asyncio.gather(*map(observer.wait, ids))
        for _ in range(11):
            with Process("-m", "sluicegate", "work", "jobs", cwd=tmp_path) as worker:
                died = asyncio.create_task(asyncio.to_thread(worker.process.wait))
                await asyncio.wait([ended, died], return_when=asyncio.FIRST_COMPLETED)
            await died
            if ended.done():
                break
    assert [task.kind for task in ended.result() if task.state != "Succeeded"] == ["deadly"]
