"""The dashboard's reads on a large store, and a drain of it with ten dashboards open.

A tenth of the stored tasks have failed, in 20 groups, and one task has a `map` of 10,000.
"""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from itertools import count

import httpx2

from sluicegate.models.submits import NewTask
from sluicegate.models.tasks import TaskDraft, TaskState
from sluicegate.store import commands
from sluicegate.store.commands import NewChildren, NodeKind, Parking, Renew, UnsuccessfulRun

from ..checks import check
from ..contenders import OURS
from ..results import RATE, Measure, Target
from ..seeding import CHUNK, DAY, open_store, seed
from .drain import drain_rate

VIEW = Measure("A dashboard's read", "ms")
DRAIN = Measure("Drain, by dashboards open", RATE)

CHILDREN = 10_000
DASHBOARDS = 10
VIEWS = {  # Each has its path, and the seconds between a dashboard's requests.
    "overview": ("/overview", 2),
    "list": ("/tasks?roots=true&payloads=false", 2),
    "count": ("/count?state=Running&roots=true", 6),
    "limits": ("/limits", 6),
    "status": ("/status", 4),
    "map": ("/overview/steps?id=tree", 2),
    "history": ("/overview/history?span=day", 10),
    "failures": ("/overview/failures", 10),
    "form": ("/overview/form?kind=noop", 60),
}


def targets(size):
    stored = f"{10 * size.stored:,} stored"
    views = [
        Target(f"The {view}, {ours.engine}, {stored}", (VIEW, f"{ours.name}, {view}"), at_most=500)
        for ours in OURS
        for view in VIEWS
    ]
    return views + [
        Target(
            f"Drain, {ours.engine}, with {DASHBOARDS} dashboards over none",
            (DRAIN, f"{ours.name}, {DASHBOARDS}"),
            over=[(DRAIN, f"{ours.name}, 0")],
            at_least=0.95,
        )
        for ours in OURS
    ]


def run(bench):
    for ours in bench.progress(bench.chosen(OURS)):
        with bench.store(ours.engine) as store:
            asyncio.run(_seed_failures_and_a_map(store.address, bench.size.stored))
            seed(store, 9 * bench.size.stored, kind="earlier", ended=True)
            for _ in range(bench.size.rounds):
                _time_views(bench, ours, store)
            for number, dashboards in enumerate(bench.turns([0, DASHBOARDS])):
                # The ids of seeded tasks differ only if their counts do.
                tasks = ours.backlog_per_second * bench.size.seconds + number
                rate = _drain(bench, ours, store, tasks, dashboards)
                bench.results.add(DRAIN, f"{ours.name}, {dashboards}", rate)


def _time_views(bench, ours, store):
    """The server is new, so no answer is shared."""
    with (
        bench.tally() as tally,
        ours.serving(store, tally, runs=False) as (url, _),
        httpx2.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        answers = {}
        for view, (path, _) in VIEWS.items():
            began = time.perf_counter()
            answers[view] = http.get(path).raise_for_status().json()
            bench.results.add(VIEW, f"{ours.name}, {view}", 1000 * (time.perf_counter() - began))
    failed = sum(group["count"] for group in answers["failures"]["groups"])
    check(failed == bench.size.stored, f"the groups have {failed} failures")
    states = answers["map"]["steps"][0]["child_states"]
    check(states == {"Queued": CHILDREN}, f"the map has {states}")


def _drain(bench, ours, store, tasks, dashboards):
    seed(store, tasks)
    with (
        bench.tally() as tally,
        httpx2.Client(timeout=60, trust_env=False) as http,  # It is made before the clock starts.
        ours.serving(store, tally, runs=True) as (url, _),
        _dashboards(http, url, dashboards),
    ):
        return drain_rate(ours, store, tally, range(tasks))


@contextmanager
def _dashboards(http, url, dashboards):
    """They take turns evenly, as pages that were opened at different times do."""
    closed, faults = threading.Event(), []

    def ask(path, seconds):
        began = time.monotonic()
        for turn in count(1):
            if not (response := http.get(url + path)).is_success:
                faults.append(response.text)
            if closed.wait(began + turn * seconds / dashboards - time.monotonic()):
                return

    threads = [threading.Thread(target=ask, args=each) for each in VIEWS.values() if dashboards]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        closed.set()
        for thread in threads:
            thread.join()
    check(not faults, f"a dashboard was refused: {faults[:1]}")


async def _seed_failures_and_a_map(address, failures):
    kinds = [f"broken{number}" for number in range(4)]
    renew = Renew("seeding", CHUNK, DAY, [NodeKind(kind) for kind in kinds])
    node = await open_store(address)

    async def claim(ids):
        tasks = [NewTask(id, TaskDraft(kinds[n % 4], "null")) for n, id in enumerate(ids)]
        sent = [renew, commands.Admit(tasks, 10**9), commands.Claim(CHUNK)]
        return (await node.commit(sent)).results[-1].tasks

    for first in range(0, failures, CHUNK):
        claimed = await claim(f"failed-{n}" for n in range(failures)[first : first + CHUNK])
        await node.commit([commands.Settle([_failure(task) for task in claimed])])
        await node.commit([commands.RollUp(CHUNK)])

    [root] = await claim(["tree"])
    children = [NewTask(f"child-{n}", TaskDraft("page", "null")) for n in range(CHILDREN)]
    spawn = NewChildren(root.seq, root.claim, "pages", "map", CHILDREN, 0, children)
    parking = Parking(root.seq, root.claim, [("pages", 0)], "children", "pages", None, True)
    await node.commit([commands.Spawn([spawn]), commands.Park([parking]), commands.Leave()])
    await node.close()


def _failure(task):
    error = json.dumps({"type": f"Error{task.seq % 5}", "message": f"task {task.seq}"})
    traceback = json.dumps("a frame\n" * 50)
    return UnsuccessfulRun(
        task.seq, task.claim, TaskState.FAILED, "failed", "finished", error, traceback
    )
