"""Quotas: what `@step(uses=)` waits for, who goes next, and what gives slots and units back."""

import asyncio
import os
import re
import sqlite3
import time
from collections import defaultdict
from contextlib import asynccontextmanager, closing, suppress

import psycopg
import pytest

from sluicegate import (
    Access,
    Context,
    DoNotRetry,
    InvalidRequest,
    Limits,
    Quota,
    Retry,
    Service,
    Waiting,
    step,
)
from sluicegate.client import AsyncClient
from sluicegate.store.commands import Acquire, Free, Offer, Record
from sluicegate.testing import Harness
from tests.support.commits import Commits
from tests.support.gates import Gate
from tests.support.servers import listening
from tests.support.trees import run, waiting

HOUR = 3600


class Model:
    """A handler `ask` with one step, which is known by its task's id and stops if it has a gate."""

    def __init__(self, service, **bounds):
        service.quota("model", **bounds)
        self.service, self.started, self.gates = service, [], {}
        service.task(self.ask, name="ask")

    async def ask(self, ctx: Context, uses: dict[str, int], used: int | None):
        async def call():
            self.started.append(ctx.id)
            if used is not None:
                ctx.used("model", used)
            if ctx.id in self.gates:
                await self.gates[ctx.id].hold()

        await ctx.step("call", step(call, uses=uses))

    async def submit(self, id, units=1, used=None, **options):
        uses = units if isinstance(units, dict) else {"model": units}
        await self.service.submit("ask", {"uses": uses, "used": used}, id=id, **options)

    async def start(self, id, *arguments):
        gate = self.gates[id] = Gate()
        await self.submit(id, *arguments)
        await gate.reached()
        return gate

    async def queue(self, id, *arguments, **options):
        await self.submit(id, *arguments, **options)
        return await waiting(self.service, id, "quota")

    async def finish(self, *ids):
        return [(await self.service.wait(id)).state for id in ids]

    async def state(self, *fields):
        await self.service.poll()
        [quota] = [each for each in await self.service.quotas() if each.name == "model"]
        return tuple(getattr(quota, each) for each in fields)


async def test_a_step_waits_for_a_slot_with_no_worker_and_says_so(service):
    service.configure(concurrency=2)
    model, other = Model(service, limit=1), service.task(lambda: "ran", name="other")
    async with service:
        first = await model.start("first")
        assert (await model.queue("second")).waiting == Waiting("quota", "model")
        assert (await run(service, other)).result == "ran"
        assert await service.quotas() == [Quota(name="model", limit=1, running=1, waiting=1)]
        [shown] = await service.steps("second")
        assert (shown.type, shown.state, shown.tries, shown.error) == ("step", "waiting", 0, None)
        first.open()
        assert await model.finish("first", "second") == ["Succeeded"] * 2
        assert (await service.steps("second"))[0].tries == 1
        assert await model.state("running", "waiting") == (0, 0)


async def test_a_filter_finds_the_tasks_that_wait(parking):
    model = Model(parking)
    async with parking:
        await parking.pause(quota="model")
        await model.queue("x")
        assert [each.id for each in (await parking.list(waiting="quota")).tasks] == ["x"]
        assert await parking.count(waiting="time") == 0


async def test_priority_goes_first_and_groups_take_turns(service):
    model = Model(service, limit=1)
    async with service:
        first = await model.start("first")
        for id in ("a1", "a2", "a3", "a4", "b1", "b2"):
            await model.queue(id, group=id[0])
        await model.queue("urgent", priority=1)
        first.open()
        await model.finish("a4")
    assert model.started == ["first", "urgent", "a1", "a2", "b1", "a3", "b2", "a4"]


async def test_small_steps_do_not_overtake_a_large_one(service):
    model = Model(service, rate=(100, HOUR))
    async with service:
        first = await model.start("first", 60, 0)
        await model.queue("large", 90)
        await model.queue("small", 10)
        first.open()
        await model.finish("large", "small")
        assert await model.state("used") == (100,)


async def test_a_step_takes_all_its_quotas_or_none_and_is_not_starved(service):
    model = Model(service, limit=1)
    service.quota("search", limit=1)
    async with service:
        search = await model.start("search", {"search": 1})
        both = await model.queue("both", {"model": 1, "search": 1})
        assert both.waiting == Waiting("quota", "search")
        alone = await model.start("alone")
        search.open()
        await model.finish("search")
        await model.queue("later", {"search": 1})
        alone.open()
        await model.finish("later")
    assert model.started == ["search", "alone", "both", "later"]


@pytest.mark.parametrize("used", [None, 0, 30, 500])
async def test_used_takes_the_place_of_the_estimate(parking, used):
    model = Model(parking, rate=(100, HOUR))
    async with parking:
        gate = await model.start("x", 70, used)
        assert await model.state("used") == (70,)
        gate.open()
        await model.finish("x")
        assert await model.state("used") == (70 if used is None else used,)


async def test_a_rate_frees_its_units_with_no_heartbeat(service):
    service.configure(node_timeout=HOUR)
    model = Model(service, rate=(10, 0.05))
    async with service:
        for id in "abc":
            await model.submit(id, 10)
        assert await model.finish(*"abc") == ["Succeeded"] * 3


async def test_a_step_that_can_never_fit_fails_with_the_cause(service):
    model = Model(service, rate=(100, HOUR))
    async with service:
        await model.submit("huge", 101)
        await model.submit("misspelt", {"modle": 1})
        await service.pause(quota="model")
        await model.queue("lowered", 80)
        await service.set_limits(quota="model", rate=(50, HOUR))
        await model.finish(*(ids := ("huge", "misspelt", "lowered")))
        huge, misspelt, lowered = [(await service.get(id)).error.message for id in ids]
    assert "needs 101 of the quota 'model', whose rate allows " in huge
    assert "no quota is named 'modle'" in misspelt
    assert "needs 80 of the quota 'model', whose rate allows 50 " in lowered
    assert model.started == []


async def test_a_quota_is_steered_from_another_process(service, address):
    model = Model(service, limit=1, rate=(100, HOUR))
    async with service, Service(address).connect() as operator:
        assert await operator.pause(quota=" model ") == Limits(quota="model", paused=True)
        await model.queue("x")
        await operator.set_limits(quota="model", limit=5)
        page = await operator.limits()
        assert page.limits == [Limits(quota="model", paused=True, limit=5)]
        await operator.resume(quota="model")
        assert await model.state("limit", "rate", "paused") == (5, (100, HOUR), False)
        await model.finish("x")
        await operator.set_limits(quota="model", limit=None)
        assert await model.state("limit") == (1,)
        with pytest.raises(InvalidRequest, match="'modle' is unknown; the quotas are: model"):
            await operator.pause(quota="modle")
        with pytest.raises(InvalidRequest, match="is for a group"):
            await operator.set_limits(quota="model", capacity=1)


async def test_pages_of_limits_pass_over_quotas(parking):
    Model(parking)
    parking.quota("search")
    async with parking:
        subjects = [{"quota": "model"}, {"quota": "search"}, {"kind": "ask"}, {"group": "model"}]
        stored = [await parking.set_limits(**each, limit=2) for each in subjects]
        cursor = None
        for each in stored:
            page = await parking.limits(cursor=cursor, limit=1)
            assert page.limits == [each]
            cursor = page.next_cursor


async def test_a_cancel_gives_back_a_slot_or_a_place_in_the_line(service):
    model = Model(service, limit=1)
    async with service:
        await model.start("running")
        for id in ("waiting", "next"):
            await model.queue(id)
        await service.cancel("waiting")
        assert await model.state("running", "waiting") == (1, 1)
        await service.cancel("running")
        await model.finish("next")
        await service.retry("waiting")
        await model.finish("waiting")
    assert model.started == ["running", "next", "waiting"]


async def test_a_shielded_step_keeps_its_place_through_a_cancel(parking):
    model = Model(parking)

    @parking.task
    async def careful(ctx: Context):
        with ctx.shield():
            await ctx.step("call", step(model.started.append, uses="model"), "ran")

    async with parking:
        await parking.pause(quota="model")
        await parking.submit(careful, id="x")
        while await model.state("waiting") != (1,):
            pass
        await parking.cancel("x", wait=0)
        await parking.resume(quota="model")
        await parking.wait("x")
    assert model.started == ["ran"]


async def test_a_paused_kind_keeps_no_slot_from_the_others(parking):
    model = Model(parking, limit=1)
    parking.task(model.ask, name="other")
    async with parking:
        first = await model.start("first")
        await parking.submit("other", {"uses": {"model": 1}, "used": None}, id="paused")
        await waiting(parking, "paused", "quota")
        await model.queue("next")
        await parking.pause(kind="other")
        first.open()
        await model.finish("first")
        assert await model.state("waiting") == (0,)
        await parking.resume(kind="other")
        await model.finish("paused")
    assert model.started == ["first", "next", "paused"]


async def test_timeouts_give_back_a_slot_and_a_place_in_the_line(service):
    model = Model(service, limit=1)

    @service.task
    async def impatient(ctx: Context):
        try:
            async with asyncio.timeout(0.05):
                await ctx.step("call", step(asyncio.sleep, uses="model"), HOUR)
        except TimeoutError:
            await ctx.receive("end")

    async with service:
        await service.submit(impatient, id="ran")
        await waiting(service, "ran", "signal")
        await model.start("first")
        await service.submit(impatient, id="waited")
        await waiting(service, "waited", "signal")
        assert await model.state("running", "waiting") == (1, 0)
        for id in ("ran", "waited"):
            await service.signal(id, "end")
        assert await model.finish("ran", "waited") == ["Succeeded"] * 2


async def test_two_nodes_and_their_branches_share_one_limit(service, address):
    running, counts = set(), []

    @step(uses="model")
    async def call(name):
        running.add(name)
        counts.append(len(running))
        await asyncio.sleep(0.002)
        running.remove(name)

    async def fan(ctx: Context):
        await asyncio.gather(*(ctx.step(f"call-{n}", call, f"{ctx.id} {n}") for n in range(4)))

    nodes = [service, Service(address, grace=0)]
    for node in nodes:
        node.configure(concurrency=2)
        node.quota("model", limit=3)
        node.task(fan)
    async with nodes[0], nodes[1]:
        tasks = await asyncio.gather(*(run(node, "fan") for node in nodes * 3))
    assert [each.state for each in tasks] == ["Succeeded"] * 6
    assert (len(counts), max(counts)) == (24, 3)


async def test_a_waiting_step_outlasts_its_node(service):
    model = Model(service)
    async with service:
        await service.pause(quota="model")
        await model.queue("x")
    async with service:
        assert await model.state("waiting") == (1,)
        await service.resume(quota="model")
        assert await model.finish("x") == ["Succeeded"]


@pytest.mark.parametrize("raiser", ["step", "plain step", "handler"])
async def test_a_retry_holds_the_quota_for_everyone(parking, raiser):
    model = Model(parking)

    def refused():
        raise Retry(HOUR, quota="model")

    @parking.task(retries=1)
    async def limited(ctx: Context):
        if raiser == "handler":
            refused()
        await ctx.step("call", step(refused, retries=1) if raiser == "step" else refused)

    async with parking:
        await parking.submit(limited, id="x")
        task = await waiting(parking, "x", "time")
        await model.queue("other")
        [held_until] = await model.state("held_until")
        assert HOUR <= (held_until - task.accepted_at).total_seconds() < HOUR + 60


async def test_a_step_that_does_not_wait_costs_one_commit_more(parking):
    parking.configure(node_timeout=HOUR)
    parking.quota("model", rate=(100, 60), limit=1)

    @parking.task
    def work(ctx: Context, uses: list[str]):
        for number in range(5):
            ctx.blocking.step(f"call-{number}", step(int, uses=uses))

    async with parking:
        commits = Commits(parking)
        await run(parking, work, ["model"])
    assert sum(Acquire in each for each in commits.kinds) == 5
    assert [Record in each for each in commits.kinds if Free in each] == [True] * 5


async def test_a_service_with_no_quota_sends_nothing_for_them(parking):
    work = parking.task(lambda: None, name="work")
    async with parking:
        commits = Commits(parking)
        await run(parking, work)
    assert not set().union(*commits.kinds) & {Acquire, Free, Offer}


@step(retries=1, backoff=0, uses={"model": lambda text: len(text) / 2})
def summarise(text):
    Context.current().used("model", 3)
    Context.current().blocking.used("model", 1)
    return text[0]


def summarise_all(ctx: Context):
    return [ctx.blocking.step(text, summarise, text) for text in ("a" * 19, "b" * 19)]


def die(ctx: Context):
    ctx.blocking.step("die", step(os._exit, uses="model"), 1)


@pytest.mark.parametrize("process", [False, True])
async def test_threads_and_processes_wait_and_report(process):
    service = Service(":memory:")
    service.quota("model", rate=(10, HOUR))
    service.task(summarise_all, process=process)
    async with Harness(service) as harness:
        task = await harness.run(summarise_all)
        assert task.result == ["a", "b"]
        assert (task.ended_at - task.accepted_at).total_seconds() >= HOUR
        assert (await service.quotas())[0].used == 4


async def test_a_process_that_dies_gives_its_slot_back(sqlite_address):
    model = Model(service := Service(sqlite_address), limit=1)
    service.task(die, process=True, rerun=False)
    async with service:
        assert (await run(service, die)).state == "Failed"
        assert await model.state("running") == (0,)


@pytest.mark.parametrize("replay", [False, True])
async def test_each_try_takes_its_units_and_a_replay_takes_none(replay):
    service, starts = Service(":memory:"), defaultdict(list)
    service.quota("model", rate=(2, HOUR))

    @step(retries=2, backoff=0, uses="model")
    async def flaky(name):
        starts[name].append(service.settings.clock() - time.time())
        if len(starts[name]) < 3:
            raise OSError

    @service.task
    async def work(ctx: Context):
        await asyncio.gather(*(ctx.step(name, flaky, name) for name in "ab"))
        return [each.tries for each in await service.steps(ctx.id)]

    async with Harness(service, replay=replay) as harness:
        assert (await harness.run(work)).result == [3, 3]
    hours = sorted(round(each / HOUR) for times in starts.values() for each in times)
    assert hours == [0, 0, 1, 1, 2, 2]


async def test_a_harness_says_that_a_quota_is_paused():
    model = Model(service := Service(":memory:"))
    async with Harness(service) as harness:
        await service.pause(quota="model")
        await model.submit("x")
        with pytest.raises(RuntimeError, match="until its quota is resumed"):
            await harness.finish("x")


@pytest.mark.parametrize(
    ("uses", "report", "cause"),
    [
        (None, ("model", 1), "outside a step that uses a quota"),
        ("model", ("search", 1), "does not use the quota 'search'"),
        ("model", ("model", -1), "must be a number from 0"),
        ({"model": lambda *_: None}, ("model", 1), "must be a number from 0"),
    ],
)
async def test_misuse_fails_the_task_with_the_cause(uses, report, cause):
    service = Service(":memory:")
    service.quota("model")

    @service.task
    async def work(ctx: Context):
        await ctx.step("call", step(ctx.used, uses=uses), *report)

    async with Harness(service) as harness:
        assert cause in (await harness.run(work)).error.message


def test_a_declaration_that_is_not_valid_is_refused():
    service = Service(":memory:")
    for number in range(100):
        service.quota(f"quota-{number}", limit=1)
    for name, bounds, cause in [
        ("quota-1", {"limit": 2}, "already a quota"),
        ("another", {}, "at most 100"),
        ("two words", {}, "cannot name a quota"),
        ("quota-1", {"rate": 5}, "rate is"),
    ]:
        with pytest.raises(ValueError, match=cause):
            service.quota(name, **bounds)
    with pytest.raises(ValueError, match="units by quota"):
        step(uses=5)


@pytest.mark.parametrize("outer", ["handler", "step of another quota", "step of that quota"])
async def test_a_task_cannot_call_a_function_past_its_quota(outer):
    service, calls = Service(":memory:"), []
    service.quota("model")
    service.quota("search")
    inner = step(calls.append, uses="model")

    @service.task
    async def work(ctx: Context):
        if outer == "handler":
            return inner("in a task")
        uses = "model" if outer == "step of that quota" else "search"
        await ctx.step("outer", step(lambda: inner("in a task"), uses=uses))

    inner("in no task")
    async with Harness(service) as harness:
        task = await harness.run(work)
    if outer == "step of that quota":
        assert calls == ["in no task", "in a task"]
    else:
        assert "append would not wait for the quota 'model'" in task.error.message
        assert calls == ["in no task"]


@pytest.mark.parametrize("way", ["return", "fail", "retry", "restart", "cancel"])
async def test_a_handler_that_moves_on_leaves_no_step_in_the_line(service, way):
    model = Model(service)

    @service.task(retries=1, backoff=HOUR)
    async def racing(ctx: Context, is_first: bool):
        if not is_first:
            return await ctx.receive("end")
        call = asyncio.ensure_future(ctx.step("call", step(model.started.append, uses="model"), 1))
        await ctx.receive("go")
        if way in ("fail", "retry"):
            raise DoNotRetry if way == "fail" else OSError
        call.cancel()
        if way == "restart":
            await ctx.restart(False)

    async with service:
        await service.pause(quota="model")
        await service.submit(racing, True, id="x")
        await waiting(service, "x", "signal")
        while await model.state("waiting") != (1,):
            pass
        await (service.cancel("x") if way == "cancel" else service.signal("x", "go"))
        async for task in service.watch("x"):
            if task.waiting in (Waiting("time"), Waiting("signal", "end")):
                break
        assert await model.state("running", "waiting") == (0, 0)
    assert model.started == []


async def test_a_retry_from_an_earlier_step_takes_the_units_again(parking):
    model = Model(parking, rate=(100, HOUR))

    @parking.task
    async def work(ctx: Context):
        await ctx.step("call", step(model.started.append, uses={"model": 60}), "ran")
        raise OSError

    async with parking:
        await run(parking, work, id="x")
        await parking.retry("x")
        await model.finish("x")
        await parking.retry("x", from_step="call")
        await waiting(parking, "x", "quota")
        assert (await model.state("used"), model.started) == ((60,), ["ran"])


async def test_a_try_that_times_out_keeps_its_slot_until_its_thread_has_ended(parking):
    model, gate = Model(parking, limit=1), Gate()
    loop = asyncio.get_running_loop()

    def stubborn():
        with suppress(BaseException):
            Context.current().sleep(HOUR)
        asyncio.run_coroutine_threadsafe(gate.hold(), loop).result()

    @parking.task
    async def work(ctx: Context):
        await ctx.step("call", step(stubborn, timeout=0.01, uses="model"))

    async with parking:
        await parking.submit(work)
        await gate.reached()
        await model.queue("next")
        gate.open()
        assert await model.finish("next") == ["Succeeded"]


async def test_a_tenant_sees_the_quota_that_it_waits_for_and_nothing_of_its_users(parking):
    model = Model(parking, limit=1)
    parking.configure(authorize=lambda _: Access(group="ann"))
    async with parking, listening(parking.app) as http:
        await model.start("bobs-task")
        await model.queue("mine", group="ann")
        assert (await http.get("/tasks/mine")).json()["waiting"] == {
            "reason": "quota",
            "detail": "model",
        }
        for path in ("/tasks/mine", "/tasks/mine/steps", "/tasks?waiting=quota"):
            assert "bobs" not in (await http.get(path)).raise_for_status().text
        assert (await http.get("/quotas")).status_code == 403
        assert (await http.post("/pause", json={"quota": "model"})).status_code == 403


async def test_a_client_steers_a_quota_and_the_metrics_show_it(parking):
    model = Model(parking, limit=2, rate=(100, HOUR))
    async with parking, listening(parking.app) as http, AsyncClient(str(http.base_url)) as client:
        await model.start("first", 30)
        await client.pause(quota="model")
        await client.set_limits(quota="model", rate=(200, HOUR))
        await model.queue("second")
        assert await client.quotas() == await parking.quotas()
        metrics = (await http.get("/metrics")).text
        shown = dict(re.findall(r'sluicegate_quota_(\w+){quota="model"} (\d+)', metrics))
        assert shown == {
            "running": "1",
            "waiting": "1",
            "limit": "2",
            "used": "30",
            "units": "200",
            "paused": "1",
        }
        assert await client.resume(quota="model") == Limits(quota="model", rate=(200, HOUR))
        assert await model.finish("second") == ["Succeeded"]


async def test_a_transaction_waits_for_its_quota_and_commits_once(postgres_store):
    model = Model(service := Service(postgres_store), rate=(100, HOUR), limit=1)

    @step(uses={"model": lambda: 50})
    async def charge(connection):
        model.started.append("charged")
        Context.current().used("model", 7)

    @asynccontextmanager
    async def begin():
        async with await psycopg.AsyncConnection.connect(postgres_store) as connection:
            yield connection

    @service.task
    async def work(ctx: Context):
        await ctx.transaction("charge", begin, charge)

    async with service:
        await service.pause(quota="model")
        await service.submit(work, id="x")
        await waiting(service, "x", "quota")
        await service.resume(quota="model")
        assert await model.finish("x") == ["Succeeded"]
        assert (await model.state("running", "used"), model.started) == ((0, 7), ["charged"])


async def test_a_wait_for_a_quota_never_rolls_an_earlier_step_back(tmp_path):
    model = Model(service := Service(":memory:"))

    @service.task
    def work(ctx: Context):
        with closing(sqlite3.connect(tmp_path / "app.db", check_same_thread=False)) as database:
            database.execute("CREATE TABLE orders (id)")
            ctx.blocking.step(
                "save", lambda: database.execute("INSERT INTO orders VALUES (1)") and 1
            )
            ctx.blocking.step("call", step(model.started.append, uses="model"), "ran")

    async with Harness(service) as harness:
        error = (await harness.run(work)).error
    assert "uses a quota, may wait, which would roll back the step 'save'" in error.message
    assert model.started == []
