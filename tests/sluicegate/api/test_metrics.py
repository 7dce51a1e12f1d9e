"""The counters of `/metrics` are the store's, so every node gives the same ones."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sluicegate import OutcomeUnknown, TaskRequest, Unavailable
from sluicegate.ownership import upkeep
from sluicegate.store.commands import Renew, Tally
from sluicegate.store.constants import TALLIES_KEPT
from sluicegate.store.statistics import Total
from tests.support import gated
from tests.support.clock import Clock
from tests.support.commits import Commits
from tests.support.servers import listening
from tests.support.stores import commands_of

NO_HEARTBEATS = 43_200
SUCCEEDED = "sluicegate_attempt_seconds_count", "echo", "succeeded"
REFUSED = "sluicegate_refusals_total", "invalid-request"


def node(address, **settings):
    return gated.create_service(address, node_timeout=NO_HEARTBEATS, **settings)


async def scrape(http):
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families((await http.get("/metrics")).text)
        for sample in family.samples
    }


async def run(service, tasks):
    for each in await service.submit_many([TaskRequest("echo", "x")] * tasks):
        await service.wait(each.task.id)


async def test_any_node_gives_the_totals_of_all_across_restarts_and_deletes(address):
    async with node(address, concurrency=0) as web, listening(web.app) as http:
        async with node(address) as worker, listening(worker.app) as other:
            await run(worker, 19)
            await other.post("/tasks", content="{")
            await http.post("/tasks", content="{")
            await worker.poll()  # This is a heartbeat.
            for each in (http, other, http):
                samples = await scrape(each)
                assert (samples[SUCCEEDED], samples[REFUSED]) == (19, 2)
        async with node(address) as worker:
            await run(worker, 22)
        assert await web.delete_many(state="Succeeded") == 41
    async with node(address) as web, listening(web.app) as http:
        samples = await scrape(http)
    assert (samples[SUCCEEDED], samples[REFUSED]) == (41, 2)


async def test_the_histogram_has_each_bucket_and_the_sum(address):
    async with node(address) as service, listening(service.app) as http:
        for seconds in (0.01, 0.5, 0.75, 4000):
            service._node.totals.count_attempt("a", "failed", seconds)
            samples = await scrape(http)
    name = "sluicegate_attempt_seconds"
    buckets = [samples[f"{name}_bucket", "a", bound, "failed"] for bound in upkeep.BUCKETS]
    assert buckets == [1, 1, 1, 3, 3, 3, 3, 3, 3, 3, 4]
    assert samples[f"{name}_sum", "a", "failed"] == 4001.26


@pytest.mark.parametrize("is_stored", [True, False])
async def test_counts_whose_commit_has_no_answer_are_added_once(address, is_stored):
    async with node(address) as service, listening(service.app) as http:
        store = service._node.store

        async def lose_the_answer(commands):
            if not commands_of(Tally, commands):
                return await commit(commands)
            store.commit = commit
            if is_stored:
                await commit(commands)
            raise OutcomeUnknown("cut off")

        commit, store.commit = store.commit, lose_the_answer
        await run(service, 3)
        assert (await scrape(http)).get(SUCCEEDED, 0) == 3 * is_stored
        await run(service, 2)
        assert (await scrape(http))[SUCCEEDED] == 5


async def test_a_scrape_is_answered_while_the_store_cannot_be_written(http, service):
    async def refuse(commands):
        raise Unavailable("the disk is full")

    await run(service, 1)
    await scrape(http)
    await run(service, 1)
    store = service._node.store
    commit, store.commit = store.commit, refuse
    assert (await scrape(http))[SUCCEEDED] == 1
    store.commit = commit


async def test_counts_join_heartbeats_and_no_other_commit():
    async with node(":memory:") as service:
        commits = Commits(service)
        for _ in range(2):
            await run(service, 1)
            await run(service, 1)
            await service.poll()
        await service.poll()
        assert [Renew in each for each in commits.kinds if Tally in each] == [True, True]


async def test_a_connection_stores_its_refusals_though_it_has_no_heartbeat(address, monkeypatch):
    monkeypatch.setattr(upkeep, "FLUSH_INTERVAL", 0)
    async with node(address) as worker, listening(worker.app) as monitor:
        async with node(address).connect() as web, listening(web.app) as http:
            await http.post("/tasks", content="{")
            async with asyncio.timeout(60):
                while REFUSED not in await scrape(monitor):
                    pass
            monkeypatch.setattr(upkeep, "FLUSH_INTERVAL", 3600)
            await http.post("/tasks", content="{")
        assert (await scrape(monitor))[REFUSED] == 2


async def test_the_store_forgets_the_number_of_a_node_that_is_long_gone(address):
    clock, tally = await Clock(address).install(), Tally(1, [Total("refusals", "", "a", "", 1)])

    async def total_after(name):
        await (store := clock.create_store(address, name, None)).open()
        try:
            await store.commit([tally])
            return (await store.totals())[0].events
        finally:
            await store.close()

    assert [await total_after(name) for name in ("old", "old", "new")] == [1, 1, 2]
    clock.advance(TALLIES_KEPT // 1_000_000 + 1)
    assert [await total_after(name) for name in ("newer", "old")] == [3, 4]
