"""A program that any release can run. Each line of its input names one of these functions."""

import asyncio
import json
import logging
import sys
import traceback
from contextlib import aclosing
from pathlib import Path

import asyncpg
import msgspec

import sluicegate
from sluicegate import Service, SluicegateError, TaskRequest, TaskState
from sluicegate.client import AsyncClient, Client
from sluicegate.store import create_store
from tests.releases import app, surface
from tests.support.error_types import TYPES, fail_as

_caller = {}


async def package():
    return str(Path(sluicegate.__file__).parent)


async def describe_surface():
    return surface.describe()


async def connect(address):
    _caller.update(address=address, connection=await asyncpg.connect(address), queries=[])
    _caller["connection"].add_query_logger(_caller["queries"].append)


async def disconnect():
    """Answers with the first statement that went through the connection, and its arguments."""
    await _caller.pop("connection").close()
    return [_caller["queries"][0].query, *_caller["queries"][0].args]


async def stage(id, kind, **options):
    service = app.create_service(_caller["address"])
    await service.submit(kind, None, id=id, connection=_caller["connection"], **options)


async def fail_with_every_type(address):
    service = Service(address)
    service.task(name="ends")(fail_as)
    service.task(name="waits", retries=1, backoff=3600)(fail_as)
    async with service:
        for number, name in enumerate(TYPES):
            for kind in ("ends", "waits"):
                await service.submit(kind, name, id=f"{kind}{number}")
                while not (await service.get(f"{kind}{number}")).error:
                    pass


async def read_format_1(address):
    """Every answer of a store. It starts no node, which would recover the Running tasks."""
    store = create_store(address, "reader", lambda: None)
    await store.open()
    try:
        pages = []
        for state, kind in [(each, None) for each in (None, *TaskState)] + [(None, "echo")]:
            before = 2**62
            while before:
                page = await store.page(state, kind, before, 4, payloads=True)
                pages.append({"asked": [state, kind, before, 4], "page": page})
                before = page.next_cursor and int(page.next_cursor)
        listed = {task.id for each in pages for task in each["page"].tasks}
        tasks = await store.get([*listed, "staged", "staged_behind", "staged_later"])
        return {
            "tasks": tasks,
            "attempts": {id: await store.attempts(id) for id in tasks},
            "pages": pages,
            "counts": sorted((await store.census()).counts),
        }
    finally:
        await store.close()


async def read_trees(address):
    """Every task with its attempts and steps. It starts no node."""
    async with app.create_service(address).connect() as service:
        tasks = (await service.list(limit=200)).tasks
        return {
            "tasks": {task.id: await service.get(task.id) for task in tasks},
            "attempts": {task.id: await service.attempts(task.id) for task in tasks},
            "steps": {task.id: await service.steps(task.id) for task in tasks},
        }


async def prune_the_newest_of_format_1(address):
    """Leaves the first of three tasks, and answers with the last one's sequence number."""
    from sluicegate.tasks import TaskDraft

    from sluicegate.store.interface import Batch, NewTask

    store = create_store(address, "writer", lambda: None)
    await store.open()
    tasks = [NewTask(id, TaskDraft("echo", "null")) for id in "abc"]
    await store.commit(Batch(submissions=tasks, capacity=3))
    newest = (await store.page(None, None, 2**62, 1, payloads=False)).next_cursor
    assert (await store.commit(Batch(cancels=["b", "c"], retention=0))).pruned == 2
    await store.close()
    return int(newest)


async def use_client(url):
    with Client(url) as client:
        blocking = [client.submit("echo", 1, id="blocking").accepted, client.wait("blocking")]
        blocking.append(list(client.watch("blocking")))
    async with AsyncClient(url, patience=0) as client:
        return [blocking, await _use(client)]


async def use_service():
    async with app.create_service(capacity=3) as service:
        return await _use(service)


async def _use(api):
    """Every operation and every common refusal, by the names that `Service` and a client share."""
    answers = []

    async def note(call):
        try:
            answers.append(await call)
        except (SluicegateError, TimeoutError) as error:
            answers.append(type(error).__name__)

    options = {"note": "é", "priority": 2, "delay": 3600, "run_at": None, "key": "k"}
    await note(api.submit("echo", {"a": [1, 2.5]}, id="later", **options))
    await note(api.submit("echo", {"a": [1, 2.5]}, id="later"))
    await note(api.submit("echo", "another", id="later"))
    await note(api.submit("no such kind", 1))
    await note(api.wait("later", timeout=0))
    await note(api.retry("later"))
    for id, kind in [("good", "echo"), ("bad", "fail_twice")]:
        await api.submit(kind, "text", id=id)
        await note(api.wait(id))
        await note(api.attempts(id))
    batch = await api.submit_many([TaskRequest("echo", 1, id, key="k") for id in "abc"])
    answers.append([each if hasattr(each, "task") else type(each).__name__ for each in batch])
    await note(api.submit("echo", 1, id="full"))
    await note(api.cancel("b", wait=5))
    await note(api.retry("b"))
    await note(api.get("a"))
    await note(api.get("missing"))
    first = await api.list(state="Queued", kind="echo", limit=2)
    answers += [first.tasks, (await api.list(state="Queued", cursor=first.next_cursor)).tasks]
    if isinstance(api, AsyncClient):
        async with aclosing(api.watch("bad")) as snapshots:
            answers.append([task async for task in snapshots])
    return answers


if __name__ == "__main__":
    logging.disable()
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            function, arguments, options = json.loads(line)
            try:
                answer = {"value": runner.run(globals()[function](*arguments, **options))}
            except Exception:
                answer = {"traceback": traceback.format_exc()}
            print(msgspec.json.encode(answer).decode(), flush=True)
