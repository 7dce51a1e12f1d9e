import asyncio
import json
import re
import resource
import socket
from collections import Counter
from contextlib import ExitStack

import msgspec
import pytest

from sluicegate import Context, Service
from sluicegate.api import streams
from tests.support.gates import Gate, Switchboard, next_commit
from tests.support.servers import listening, serve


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
    monkeypatch.setattr(streams, "KEEP_ALIVE_INTERVAL", 0.01)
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


async def test_a_result_with_line_breaks_in_its_json_is_one_event():
    service = Service(":memory:")
    service.task(name="raw")(lambda: msgspec.Raw(b'[\r\n"a\\nb"\n]'))
    async with service, listening(service.app) as http:
        await service.wait((await service.submit("raw", id="x")).task.id)
        [data] = re.findall("data: (.*)", (await http.get("/tasks/x/events")).text)
    assert json.loads(data)["result"] == ["a\nb"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
@pytest.mark.parametrize("path", ["/tasks/x/events", "/tasks/x?wait=600"])
def test_watchers_leave_half_of_the_open_files_for_running_work(sqlite_address, path):
    with (
        Switchboard() as board,
        serve("tests.support.gated", "--store", sqlite_address) as server,
        ExitStack() as stack,
    ):
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (128, 128))
        server.http.post("/tasks", json={"id": "x", "kind": "coroutine", "input": board.port})
        line, watchers = board.answer(), []
        for _ in range(150):
            place = ("127.0.0.1", server.http.base_url.port)
            watchers.append(stack.enter_context(socket.create_connection(place, 60)))
            watchers[-1].sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert server.http.get("/tasks/x").status_code == 200  # The watcher is served first.
        assert b" 503 " in watchers[-1].recv(100)
        line.finish()
        statuses = Counter(watcher.recv(12)[9:] for watcher in watchers[:-1])
        assert (statuses[b"200"], server.http.get("/tasks/x").json()["attempt"]) == (64, 1)
