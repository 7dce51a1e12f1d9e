import asyncio
import json

import pytest

from sluicegate import Context, Service
from sluicegate.api import events
from tests.support.gates import Gate, next_commit


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
async def service(gate):
    service = Service(":memory:", grace=0)

    @service.task
    async def work(ctx: Context):
        service.state.context = ctx
        await gate.hold()
        return "done"

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        yield service


async def fields(response):
    async for line in response.aiter_lines():
        if line:
            yield tuple(line.split(": ", 1))


async def test_the_current_snapshot_comes_first_the_final_last_and_then_204(http, service, gate):
    seen = []
    async with http.stream("GET", "/tasks/x/events") as response:
        assert response.headers["content-type"] == "text/event-stream"
        async for name, value in fields(response):
            if name == "id":
                last_id = value
                continue
            task = json.loads(value)
            seen.append((task["state"], task["progress"] and task["progress"]["message"]))
            gate.open() if task["progress"] else service.state.context.progress(0.5, "a\n\nb")
    assert seen == [("Running", None), ("Running", "a\n\nb"), ("Succeeded", "a\n\nb")]

    assert (
        await http.get("/tasks/x/events", headers={"last-event-id": last_id})
    ).status_code == 204
    latecomer = await http.get("/tasks/x/events", headers={"last-event-id": "live"})
    assert latecomer.text.count("data: ") == 1


async def test_a_silent_task_sends_keep_alives(http, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_INTERVAL", 0.01)
    async with http.stream("GET", "/tasks/x/events") as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(4)][-1] == ": keep-alive"
        await lines.aclose()


async def test_head_does_not_stream(http):
    for _ in range(2):  # on one connection, which the first must have freed
        assert (await http.head("/tasks/x/events")).status_code == 200


@pytest.mark.parametrize("path", ["/tasks/x/events", "/tasks/x?wait=600"])
async def test_dropped_watchers_leave_nothing_behind(http, service, path):
    watches, before = service._node.watchers._watches, len(asyncio.all_tasks())
    clients = [await asyncio.open_connection("127.0.0.1", http.base_url.port) for _ in range(50)]
    for _, writer in clients:
        writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    while len(watches.get("x", ())) < 50:
        await next_commit(service)
    for _, writer in clients:
        writer.transport.abort()
    while len(asyncio.all_tasks()) > before:
        await next_commit(service)
    assert watches == {}


async def test_a_reader_that_never_reads_holds_one_snapshot_and_slows_no_one(service, gate):
    operations = service._node.operations
    with operations.watch("x") as slow, operations.watch("x") as quick:
        for step in range(20):
            service.state.context.progress(step / 20)
            await next_commit(service)
            while (task := await quick.receive()).progress is None:
                pass
            assert task.progress.fraction <= step / 20
        gate.open()
        while not (await quick.receive()).done:
            pass
        assert (len(slow), (await slow.receive()).done) == (1, True)
