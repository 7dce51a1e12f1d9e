"""The routes under /overview, as a dashboard uses them."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from sluicegate import Context, Service, Unavailable
from sluicegate.api.overview import SharedReads
from sluicegate.store.commands import Renew, RollUp
from tests.support import gated
from tests.support.clock import Clock
from tests.support.commits import Commits
from tests.support.gates import Gate
from tests.support.servers import Process, listening

NO_HEARTBEATS = 43_200


class Défaut(Exception):
    pass


def die():
    os._exit(3)


@asynccontextmanager
async def serving(store=":memory:"):
    service = Service(store, node_timeout=NO_HEARTBEATS)
    service.task(process=True)(die)

    @service.task
    async def page(fault: str | None):
        if fault:
            raise {"key": KeyError, "own": Défaut}[fault]("no\x00")

    @service.task
    async def book(ctx: Context, faults: list[str | None]):
        await ctx.map("pages", page, faults, return_errors=True)

    @service.task
    async def listen(_: int, ctx: Context):
        await ctx.receive("go", bool)

    @service.task
    async def choir(ctx: Context):
        await ctx.add_undo("tidy", page, None)
        await ctx.map("voices", listen, [1, 2, 3])

    async with service, listening(service.app) as http:

        async def get(path, **parameters):
            return (await http.get(path, params=parameters)).raise_for_status().json()

        yield service, get


async def run(service, *work, **options):
    await service.submit(*work, **options)
    await service.poll(until_idle=True)


async def test_the_history_counts_children_and_each_kind_apart(address):
    async with serving(address) as (service, get):
        await run(service, "book", [None, None, "key"])
        await service.poll()
        for asked, wanted in [({}, [4, 3, 1]), ({"kind": " page ", "span": "day"}, [3, 2, 1])]:
            points = (await get("/overview/history", **asked))["points"]
            names = ("accepted", "succeeded", "failed")
            assert [sum(point[name] for point in points) for name in names] == wanted


async def test_the_history_has_the_median_and_the_99th_percentile(address):
    clock = await Clock(address).install()
    service = Service(address, node_timeout=NO_HEARTBEATS, concurrency=1)
    service.configure(clock=clock.seconds)

    @service.task
    async def lasts(seconds: float):
        clock.advance(seconds)

    async with service, listening(service.app) as http:
        for seconds in [*[0.11] * 6, 7, 7, 7, 70]:
            await run(service, lasts, seconds)
            await service.poll()
        clock.advance(1)
        await service.poll()
        history = (await http.get("/overview/history")).json()
        whole, [first, second] = history["whole"], history["points"][-2:]
        assert (whole["succeeded"], whole["max_run"], whole["p99_wait"]) == (10, 70, 0)
        assert 0.1 <= whole["median_run"] <= 0.12 and 60 <= whole["p99_run"] <= 70
        assert 6 <= first["p99_run"] <= 7 and 60 <= second["median_run"] <= 70


async def test_failures_are_grouped_with_the_latest_as_a_sample(address):
    async with serving(address) as (service, get):
        await run(service, "book", ["key", "key", None])
        await run(service, "page", "own", id="own")
        await run(service, "page", "key", id="latest")
        key, own = (await get("/overview/failures"))["groups"]
        assert (key["kind"], key["error"], key["count"], key["roots"]) == ("page", "KeyError", 3, 1)
        assert key["sample"]["id"] == "latest" and "in page\n" in key["sample"]["traceback"]
        assert (own["error"], own["count"], own["first_at"]) == ("Défaut", 1, own["last_at"])

        for group in (key, own):
            filters = {"state": "Failed", "kind": group["kind"], "error": group["error"]}
            assert len((await get("/tasks", **filters))["tasks"]) == group["count"]
            assert (await get("/count", **filters, roots=True))["count"] == group["roots"]

        recent = await get("/overview/failures", since=own["last_at"], kind="page")
        assert [group["count"] for group in recent["groups"]] == [1, 1]
        assert (await get("/overview/failures", kind="book"))["groups"] == []

        await service.delete_many(error="Défaut")
        assert (await get("/overview/failures", fresh=True))["groups"] == [key]


async def test_the_largest_groups_of_failures_are_the_ones_given(address, monkeypatch):
    monkeypatch.setattr("sluicegate.api.overview.FAILURE_GROUPS_SHOWN", 1)
    async with serving(address) as (service, get):
        await run(service, "book", ["key", "key"])
        await run(service, "page", "own")
        failures = await get("/overview/failures")
        assert ([each["error"] for each in failures["groups"]], failures["more"]) == (
            ["KeyError"],
            1,
        )


async def test_a_kind_has_the_queue_and_the_bounds_of_its_code():
    service = Service(":memory:")
    service.task(name="render", queue="gpu", limit=2, rate=(10, 60))(lambda: None)
    async with service, listening(service.app) as http:
        [kind] = (await http.get("/overview")).json()["kinds"]
        assert (kind["queue"], kind["limit"], kind["rate"]) == ("gpu", 2, [10, 60])
        assert (await http.get("/overview/form?kind=render")).json()["queue"] == "gpu"


async def test_a_kinds_bounds_are_those_of_the_nodes_that_run_it(address):
    worker, web = Service(address, group_limit=3), Service(address)
    worker.task(name="render", limit=2, rate=(10, 60))(lambda: None)
    async with worker, web.connect(), listening(web.app) as http:
        overview = (await http.get("/overview")).json()
        [kind] = overview["kinds"]
        assert (kind["limit"], kind["rate"], overview["group_limit"]) == (2, [10, 60], 3)


async def test_groups_are_found_by_any_part_of_their_name_and_the_largest_come_first(address):
    async def found(**asked):
        groups = (await get("/overview/groups", fresh=True, **asked))["groups"]
        return [(each["name"], each["queued"]) for each in groups]

    async with serving(address) as (service, get):
        for group in ["acme", "Acme Éire", "Acme Éire", "100%"]:
            await service.submit("page", None, group=group, delay=60)
        await service.pause(group="idle acme")
        assert await found() == [("Acme Éire", 2), ("100%", 1), ("acme", 1), ("idle acme", 0)]
        assert await found(search="acme") == [("acme", 1), ("Acme Éire", 2), ("idle acme", 0)]
        assert await found(search="Éire") == [("Acme Éire", 2)]
        assert await found(search="%") == [("100%", 1)]


async def test_a_process_that_exits_is_blamed_and_its_node_is_not():
    async with serving() as (service, get):
        await run(service, "die")
        [group] = (await get("/overview/failures"))["groups"]
        assert group["error"] == "ProcessDied"
        assert group["sample"]["message"] == "the worker process exited with code 3"
        assert (await get("/overview"))["lost_nodes"] == []


async def test_a_cancelled_tree_has_no_failed_or_waiting_step(address):
    async def steps(task_id):
        found = (await get("/overview/steps", id=task_id, fresh=True))["steps"]
        return [(step["state"], step["child_states"]) for step in found]

    async with serving(address) as (service, get):
        await run(service, "choir", id="x")
        first, second, _ = (await service.list(parent="x")).tasks
        assert (first.waiting.reason, first.waiting.detail) == ("signal", "go")
        await service.signal(second.id, "go", True)
        await service.poll(until_idle=True)
        waiting = ("waiting", {"Running": 2, "Succeeded": 1})
        assert await steps("x") == [("registered", None), waiting]

        await service.cancel("x")
        cancelled = ("cancelled", {"Cancelled": 2, "Succeeded": 1})
        assert await steps("x") == [("succeeded", None), cancelled]
        assert await steps(first.id) == [("cancelled", None)]


async def test_a_killed_node_is_late_and_then_lost_and_a_stopped_one_is_gone(sqlite_address):
    async def by_pid():
        await service.poll()
        overview = await get("/overview")
        nodes = overview["nodes"] + overview["lost_nodes"]
        return {int(each["name"].rpartition(":")[2]): each.get("status", "lost") for each in nodes}

    command = ("-m", "sluicegate", "work", f"{gated.__name__}:service", "--store", sqlite_address)
    async with serving(sqlite_address) as (service, get):
        with Process(*command) as stopped:
            await asyncio.to_thread(stopped.expect, "is running")
            stopped.signal(signal.SIGTERM)
            assert await asyncio.to_thread(stopped.wait) == 0
        with Process(*command, NODE_TIMEOUT="1") as killed:
            await asyncio.to_thread(killed.expect, "is running")
        # Only a heartbeat removes a node, and this one makes none until it is asked to.
        while all(each["status"] == "alive" for each in (await get("/overview"))["nodes"]):
            await asyncio.sleep(0.05)
        assert await by_pid() == {os.getpid(): "alive", killed.pid: "lost"}


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("history?span=week", "span"),
        ("history?kind=%00", "kind"),
        ("failures?since=2030-01-01T00:00:00", "since"),
        ("failures?state=Failed", "state"),
        ("steps", "id"),
        ("form?kind=nobody", "kind"),
    ],
)
async def test_a_bad_parameter_is_named(http, path, field):
    response = await http.get(f"/overview/{path}")
    assert (response.status_code, response.json()["field"]) == (400, field)


async def test_a_rollup_joins_heartbeats_and_stands_back_after_a_fault():
    async with serving() as (service, _):
        commits = Commits(service)
        await run(service, "page", None)
        assert commits.had_together(RollUp)
        assert all(Renew in each for each in commits.kinds if RollUp in each)

        async def commit_all_but_rollups(commands):
            if any(isinstance(each, RollUp) for each in commands):
                raise Unavailable("the statement took too long")
            return await commit(commands)

        store = service._node.store
        commit, store.commit = store.commit, commit_all_but_rollups
        with pytest.raises(Unavailable):
            await service.poll()
        while service._node.committer.fault:
            await asyncio.sleep(0.01)
        await service.poll()


async def test_viewers_share_a_read_unless_one_wants_it_fresh(monkeypatch):
    monkeypatch.setattr("sluicegate.api.overview.CACHE_TIME_RATIO", 1e12)
    shared, gate = SharedReads(), Gate()

    async def read():
        await gate.hold()
        return gate.arrivals

    leaves, stays = (asyncio.create_task(shared.get("k", read, fresh=False)) for _ in range(2))
    await gate.reached()
    leaves.cancel()
    gate.open()
    assert await stays == 1
    assert [await shared.get("k", read, fresh=each) for each in (False, True, False)] == [1, 2, 2]


async def test_a_failed_read_is_not_kept(monkeypatch):
    monkeypatch.setattr("sluicegate.api.overview.CACHE_TIME_RATIO", 1e12)
    shared, answers = SharedReads(), []

    async def read():
        return answers.pop()

    with pytest.raises(IndexError):
        await shared.get("k", read, fresh=False)
    answers.append(b"back")
    assert await shared.get("k", read, fresh=False) == b"back"
