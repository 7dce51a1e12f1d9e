"""Accepted, ended and cleaned up are different moments. All of this is on real ports."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from starlette.middleware.base import BaseHTTPMiddleware

from sluicegate import Service
from sluicegate.store import create_store
from tests.support.gates import Gate, Switchboard
from tests.support.servers import listening, serve
from tests.support.stores import admitted_by


class Scene:
    def __init__(self, service):
        self.service, self.work, self.cleanup, self.events = service, Gate(), Gate(), []

        service.configure(store_factory=self._create_store)

        @service.task(default=True)
        async def shout(text: str):
            try:
                await self.work.hold()
                return text.upper()
            finally:
                await self.cleanup.hold()
                self.events.append("cleaned up")

        @service.task
        async def unrelated():
            return "fine"

    def _create_store(self, *arguments):
        self.store = create_store(*arguments)
        return self.store

    async def state(self, query=""):
        return (await self.http.get(f"/tasks/x{query}")).json()["state"]

    @asynccontextmanager
    async def hanging_up(self, path, body=""):
        """Sends a POST, and drops the connection at the end of the block."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        yield reader
        writer.transport.abort()
        await self.http.get("/healthz")  # by its answer, the server has seen the hang-up


TASK = {"id": "x", "text": "hello"}


@pytest.fixture(params=["alone", "behind BaseHTTPMiddleware"])
async def scene(request, sqlite_address):
    scene = Scene(Service(sqlite_address))
    app = scene.service.app
    if request.param != "alone":
        app = BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))
    async with scene.service, listening(app) as scene.http:
        yield scene


async def test_accepted_is_not_succeeded(scene, claim):
    response = await scene.http.post("/tasks", json=TASK)
    await scene.work.reached()
    claim("while the work is gated", (response.status_code, await scene.state()), (202, "Running"))
    scene.work.open()
    scene.cleanup.open()
    claim("once the gate opens", await scene.state("?wait=60"), "Succeeded")


async def test_an_id_is_one_task(scene, claim):
    scene.work.open()
    scene.cleanup.open()
    for what, body, status in [
        ("a new task", TASK, 202),
        ("a duplicate", TASK, 200),
        ("a duplicate with another note", TASK | {"note": "again"}, 200),
        ("the same id with other text", TASK | {"text": "other"}, 409),
        ("an invalid task", {"id": "y", "text": " "}, 400),
    ]:
        claim(what, (await scene.http.post("/tasks?wait=60", json=body)).status_code, status)
    claim("an unknown task", (await scene.http.get("/tasks/y")).status_code, 404)
    claim("runs of the handler", scene.work.arrivals, 1)


async def test_cancelled_means_cleaned_up(scene, claim):
    await scene.http.post("/tasks", json=TASK)
    await scene.work.reached()
    cancel = asyncio.create_task(scene.http.post("/tasks/x/cancel"))
    cancel.add_done_callback(lambda _: scene.events.append("cancel answered"))
    await scene.cleanup.reached()
    other = await scene.http.post("/tasks?wait=60", json={"id": "y", "kind": "unrelated"})
    claim("during an await in finally, the task is", await scene.state(), "Cancelling")
    claim("and an unrelated task is", other.json()["state"], "Succeeded")
    scene.cleanup.open()
    answer = await cancel
    claim("the order of events", scene.events, ["cleaned up", "cancel answered"])
    claim("the answer", (answer.status_code, answer.json()["cleanup"]), (200, "finished"))


async def test_a_client_that_hangs_up_before_the_202(scene, claim):
    store, disk = scene.store, Gate()
    commit = store.commit

    async def held_commit(commands):
        if admitted_by(commands):
            await disk.hold()
        return await commit(commands)

    store.commit = held_commit
    async with scene.hanging_up("/tasks", json.dumps(TASK)):
        await disk.reached()
    for gate in (disk, scene.work, scene.cleanup):
        gate.open()
    again = await scene.http.post("/tasks?wait=60", json=TASK)
    observed = (again.status_code, again.json()["state"], scene.work.arrivals)
    claim(
        "resent after hanging up before the 202: status, state, runs",
        observed,
        (200, "Succeeded", 1),
    )


async def test_a_client_that_hangs_up_after_the_202(scene, claim):
    async with scene.hanging_up("/tasks", json.dumps(TASK)) as reader:
        assert b" 202 " in await reader.readline()
        await scene.work.reached()
    scene.work.open()
    scene.cleanup.open()
    claim("after hanging up on the 202", await scene.state("?wait=60"), "Succeeded")


async def test_a_client_that_hangs_up_during_a_cancel(scene, claim):
    await scene.http.post("/tasks", json=TASK)
    await scene.work.reached()
    async with scene.hanging_up("/tasks/x/cancel"):
        await scene.cleanup.reached()
    scene.cleanup.open()
    observed = (await scene.state("?wait=60"), scene.events)
    claim("after hanging up during a cancel", observed, ("Cancelled", ["cleaned up"]))


def test_accepted_work_survives_kill_9(sqlite_address, claim):
    # With a node timeout of hours, only seeing the death itself can resume the task.
    def start():
        flags = ("--store", sqlite_address, "--concurrency", "1")
        return serve("tests.support.gated", *flags, NODE_TIMEOUT="9999")

    with Switchboard() as board:
        with start() as server:
            server.http.post(
                "/tasks", json={"id": "running", "kind": "coroutine", "input": board.port}
            )
            board.answer()
            server.http.post("/tasks", json={"id": "queued", "text": "hello"})
            server.kill()
        with start() as server:
            board.answer().finish()
            tasks = [
                server.http.get(f"/tasks/{name}?wait=60").json() for name in ("running", "queued")
            ]
    observed = [(task["id"], task["state"], task["attempt"]) for task in tasks]
    claim(
        "after kill -9 and a restart",
        observed,
        [("running", "Succeeded", 2), ("queued", "Succeeded", 1)],
    )
