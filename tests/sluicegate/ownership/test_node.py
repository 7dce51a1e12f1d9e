"""Group commit, leases, supervision and stopping, within one process."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from sluicegate import Context, OutcomeUnknown, Service, TaskRequest, Unavailable
from sluicegate.ownership import admission
from tests.support import gated
from tests.support.gates import Gate, next_commit, until
from tests.support.stores import admitted_by, claimed_by


def intercept(service, replacement):
    """Sends the node's commits through `replacement(commit, commands)`."""
    store = service._node.store
    commit = store.commit
    store.commit = lambda commands: replacement(commit, commands)


def held_service(*arguments, **settings):
    service, gate = Service(*arguments, **settings), Gate()
    service.task(name="held")(gate.hold)
    return service, gate


@pytest.mark.parametrize(("waiting", "groups"), [(16, [16]), (63, [32, 31])])
async def test_no_answer_precedes_its_commit_and_those_who_wait_share_the_next(waiting, groups):
    disk, sizes = Gate(), []

    async def slow(commit, commands):
        await disk.hold()
        sizes.append(len(admitted_by(commands)))
        return await commit(commands)

    async with gated.create_service(concurrency=0) as service:
        intercept(service, slow)
        submits = [asyncio.create_task(service.submit("echo", "first"))]
        await disk.reached()
        submits += [asyncio.create_task(service.submit("echo", "later")) for _ in range(waiting)]
        await asyncio.sleep(0)
        assert not any(each.done() for each in submits)
        disk.open()
        await asyncio.gather(*submits)
    assert [size for size in sizes if size] == [1, *groups]


async def test_a_burst_at_an_idle_node_is_one_commit():
    async with gated.create_service(concurrency=0) as service:
        answers = await asyncio.gather(*(service.submit("echo", "x") for _ in range(500)))
    assert len({answer.task.accepted_at for answer in answers}) == 1


async def test_a_cancel_does_not_wait_behind_a_flood_of_submissions(monkeypatch):
    monkeypatch.setattr(admission, "INBOX_SIZE", 8)
    monkeypatch.setattr(admission, "TASKS_PER_COMMIT", 2)
    async with gated.create_service(concurrency=0) as service:
        await service.submit("echo", "x", id="x")
        flood = [asyncio.create_task(service.submit("echo", "x")) for _ in range(400)]
        await asyncio.sleep(0)
        assert len(service._node.admission._inbox) == 8
        await service.cancel("x")
        assert sum(each.done() for each in flood) < 200
        assert all(each.accepted for each in await asyncio.gather(*flood))


async def test_a_claim_whose_answer_was_lost_is_found_and_runs_once():
    lost = []

    async def lose_the_first_claim(commit, commands):
        receipt = await commit(commands)
        if claimed_by(receipt) and not lost:
            lost.append(receipt)
            raise OutcomeUnknown("cut")
        return receipt

    async with gated.create_service() as service:
        intercept(service, lose_the_first_claim)
        with pytest.raises(OutcomeUnknown):
            await service.submit("echo", "x", id="x")
        assert (await service.wait("x")).attempt == 1
        assert not (await service.submit("echo", "x", id="x")).accepted


@pytest.mark.parametrize(("rerun", "outcomes"), [(True, ["lost", "succeeded"]), (False, ["lost"])])
async def test_a_node_that_cannot_renew_stops_its_own_work(rerun, outcomes):
    service = Service(":memory:", node_timeout=1, hang_timeout=0)  # SQLite sees that it lives.
    started, stopped = Gate(), asyncio.Event()

    @service.task(rerun=rerun)
    async def work():
        if not stopped.is_set():
            try:
                await started.hold()
            finally:
                stopped.set()

    async def out_until_the_work_stops(commit, commands):
        if not stopped.is_set():
            raise Unavailable("out")
        return await commit(commands)

    async with service:
        await service.submit(work, id="x")
        await started.reached()
        intercept(service, out_until_the_work_stops)
        await service.wait("x")
        assert [each.outcome for each in await service.attempts("x")] == outcomes


async def test_if_the_committer_dies_the_service_stops_accepting_and_working(caplog):
    async def broken(commit, commands):
        raise RuntimeError("a bug")

    service, gate = held_service(":memory:", kill_after=0)
    async with service:
        await service.submit("held", id="running")
        await gate.reached()
        [run] = service._node.dispatcher._runs.values()
        intercept(service, broken)
        with pytest.raises(Unavailable):
            await service.submit("held")
        await service._node.stopping.wait()
        with pytest.raises(Unavailable, match="needs a restart"):
            await service.submit("held")
        assert (run.interruption, bool(service._node.not_ready_because)) == ("lost", True)
    assert "a bug" in caplog.text


async def test_stopping_refuses_releases_and_drains_but_claims_nothing(sqlite_address, caplog):
    caplog.set_level(logging.INFO)
    service, gate = held_service(sqlite_address, concurrency=1)
    async with service:
        await service.submit_many([TaskRequest("held", id=name) for name in ("running", "queued")])
        await gate.reached()
        waiting = asyncio.create_task(service.wait("queued"))
        await next_commit(service)
        service.stop()
        for refused in (waiting, service.submit("held")):
            with pytest.raises(Unavailable, match="stopping"):
                await refused
        gate.open()
        await service.stopped()
        assert [task.state for task in (await service.list()).tasks] == ["Queued", "Succeeded"]
    assert "1 drained, 0 given back" in caplog.text


async def test_a_draining_handler_can_still_submit_its_follow_up(sqlite_address):
    service, gate = held_service(sqlite_address)

    @service.task
    async def parent():
        await gate.hold()
        return (await service.submit("held", id="child")).accepted

    async with service:
        await service.submit(parent, id="parent")
        await gate.reached()
        service.stop()
        gate.open()
    async with service:
        assert (await service.get("parent")).result is True
        assert (await service.wait("child")).state == "Succeeded"


async def test_a_claim_that_arrives_while_stopping_is_given_back_unstarted(sqlite_address):
    service, gate = held_service(sqlite_address)

    async def stop_during_the_claim(commit, commands):
        receipt = await commit(commands)
        if claimed_by(receipt):
            service.stop()
        return receipt

    async with service:
        intercept(service, stop_during_the_claim)
        await service.submit("held", id="x")
    async with Service(sqlite_address) as observer:
        task = await observer.get("x")
    assert (task.state, task.attempt, gate.arrivals) == ("Queued", 0, 0)


async def test_cancelling_the_host_while_it_drains_still_runs_the_cleanup(sqlite_address):
    service, gate = held_service(sqlite_address, grace=600)

    async def host():
        async with service:
            await service.submit("held", id="x")
            await gate.reached()

    hosting = asyncio.create_task(host())
    await gate.reached()
    await service._node.stopping.wait()
    hosting.cancel()
    await asyncio.wait([hosting])
    async with Service(sqlite_address) as observer:
        [attempt] = await observer.attempts("x")
    assert (hosting.cancelled(), attempt.outcome, attempt.cleanup) == (True, "shutdown", "finished")


async def test_a_stopped_service_leaves_no_task_behind(address):
    before = asyncio.all_tasks()
    service, _ = held_service(address, grace=0)
    async with service:
        await service.submit("held", id="x")
        await until(service, "x", state="Running")
    assert asyncio.all_tasks() == before


async def test_handlers_reach_resources_that_outlast_them():
    events = []

    @asynccontextmanager
    async def resources(service):
        service.state.pool = events
        yield
        events.append("closed")

    service = Service(":memory:", resources=resources, grace=0)

    @service.task
    async def work(ctx: Context):
        try:
            await asyncio.Event().wait()
        finally:
            ctx.state.pool.append("used")

    async with service:
        await service.submit(work, id="x")
        await until(service, "x", state="Running")
    assert events == ["used", "closed"]
