"""Nothing that can happen thousands of times a second may leave a reference cycle.

A cycle keeps its request, body and all, until the collector stops the event loop to find it.
"""

import asyncio
import gc
import json
from collections import Counter
from itertools import count

import pytest

from sluicegate import Context, InvalidRequest, QueueFull, Service, TaskRequest, Unavailable
from tests.support.gates import next_commit, until


async def garbage_from(action, warm_ups=1):
    """What only the collector can free after a few runs of `action`, by type."""
    for _ in range(warm_ups):  # caches and connections are made once
        await action()
    gc.freeze()  # The collection below then has only the new objects to walk.
    gc.disable()
    try:
        for _ in range(3):
            await action()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return Counter(type(each).__name__ for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()


async def ask(service, target, body=None):
    """The status of one request, made with no server or client to leave garbage of its own."""
    method, _, address = target.partition(" ")
    path, _, query = address.partition("?")
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": method, "path": path, "headers": []}
    await service.app(scope | {"query_string": query.encode()}, incoming.get, send)
    return sent[0]["status"]


def create_service(address, **settings):
    service = Service(address, grace=0, **settings)

    @service.task(default=True)
    async def echo(text: str) -> str:
        return text

    @service.task(retries=1, backoff=0)
    async def fails() -> None:
        raise ValueError("as told")

    @service.task
    async def returns_a_function() -> object:
        return print

    @service.task(timeout=0.001)
    async def times_out() -> None:
        await asyncio.Event().wait()

    @service.task
    async def hangs(ctx: Context) -> None:
        ctx.progress(0.5)
        await asyncio.Event().wait()

    @service.task
    def blocks(ctx: Context) -> None:
        ctx.sleep(600)

    @service.task
    def fails_in_a_thread() -> None:
        raise ValueError("as told")

    return service


@pytest.mark.parametrize(
    ("target", "body", "status"),
    [
        ("POST /tasks", {"id": "kept", "text": "a"}, 200),
        ("POST /tasks", {"id": "kept", "text": "b"}, 409),
        ("POST /tasks", {"id": "other", "text": "a"}, 429),
        ("POST /tasks", {"id": "other", "input": 1}, 400),
        ("POST /tasks", {"id": "other", "text": "a", "kind": "fails"}, 400),
        ("POST /tasks", [], 400),
        ("POST /batches", {"tasks": [{"id": "other", "text": "a"}, {"id": "/"}, 1]}, 200),
        ("GET /tasks/kept", None, 200),
        ("GET /tasks/kept?wait=0.001", None, 200),
        ("GET /tasks/other", None, 404),
        ("GET /tasks/other?wait=1", None, 404),
        ("POST /tasks/other/cancel", None, 404),
        ("POST /tasks/kept/retry", None, 409),
        ("GET /tasks", None, 200),
    ],
)
async def test_an_answer_leaves_no_garbage(address, target, body, status):
    async with create_service(address, capacity=1, concurrency=0) as service:
        await service.submit("echo", "a", id="kept")

        async def request():
            assert await ask(service, target, body) == status

        assert await garbage_from(request) == {}


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        ("echo", "Succeeded"),
        ("fails", "Failed"),
        ("fails_in_a_thread", "Failed"),
        ("returns_a_function", "Failed"),
        ("times_out", "Failed"),
        ("hangs", "Cancelled"),
        ("blocks", "Cancelled"),
    ],
)
async def test_a_task_leaves_no_garbage(address, kind, state):
    ids = map(str, count())
    async with create_service(address, concurrency=1) as service:

        async def run():
            body = {"id": next(ids), "kind": kind} | ({"text": "a"} if kind == "echo" else {})
            assert await ask(service, "POST /tasks", body) == 202
            if state == "Cancelled":
                await until(service, body["id"], state="Running")
                await service.cancel(body["id"])
            assert (await service.wait(body["id"])).state == state
            await next_commit(service)

        assert await garbage_from(run) == {}


async def test_a_refusal_in_python_leaves_no_garbage(address):
    async with create_service(address, capacity=1, concurrency=0) as service:
        await service.submit("echo", "a")

        async def submit():
            with pytest.raises(QueueFull):
                await service.submit("echo", "a")
            answers = await service.submit_many([TaskRequest("echo", "a"), TaskRequest("echo", 1)])
            assert list(map(type, answers)) == [QueueFull, InvalidRequest]

        assert await garbage_from(submit) == {}


async def test_an_unwritable_store_does_not_keep_what_it_refuses(sqlite_address):
    async with create_service(sqlite_address) as service:
        store = service._frontend().store
        await store._writer.run(lambda: store._writing.execute("PRAGMA query_only = ON").close())

        async def submit():
            with pytest.raises(Unavailable):
                await service.submit("echo", "a")

        # The failed commits leave a little, but there are at most five a second.
        assert "_Request" not in await garbage_from(submit, warm_ups=2)
