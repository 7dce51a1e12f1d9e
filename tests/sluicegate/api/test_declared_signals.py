"""The sender of a signal that its task does not declare is refused, however it is sent."""

import asyncio
import sys
from uuid import UUID, uuid4

import pydantic
import pytest

from sluicegate import Context, InvalidRequest, Service, TaskNotFound
from sluicegate.client import AsyncClient
from sluicegate.testing import Harness
from tests.support.servers import listening


class Note(pydantic.BaseModel):
    text: str
    id: UUID = pydantic.Field(default_factory=uuid4)


WRONG = [
    ("aproval", True, "name"),
    ("approval", "yes", "value"),
    ("note", {"text": "a", "txet": "b"}, "value.txet"),
]


def declare(service):
    @service.task(signals={"approval": bool, "note": Note})
    async def book(ctx: Context):
        return await ctx.receive("approval", bool)

    @service.task
    async def free(ctx: Context):
        return await ctx.receive("anything")

    return service


async def test_python_and_the_harness_are_refused(address):
    service = declare(Service(address))
    async with Harness(service) as harness:
        book, free = [(await service.submit(kind)).task for kind in ("book", "free")]
        for name, value, field in WRONG:
            with pytest.raises(InvalidRequest) as refusal:
                await harness.signal(book, name, value)
            assert refusal.value.field == field
            with pytest.raises(InvalidRequest):
                await asyncio.to_thread(service.blocking.signal, book.id, name, value)
            assert await service.signal(free.id, name, value)
        with pytest.raises(TaskNotFound):
            await service.signal("unknown", "approval", True)
        await harness.signal(book, "approval", False)
        assert (await harness.finish(book)).result is False


async def test_a_client_and_the_command_line_are_refused_and_openapi_has_each_signal():
    service = declare(Service(":memory:"))
    async with (
        service,
        listening(service.app) as http,
        AsyncClient(url := str(http.base_url)) as client,
    ):
        await client.submit("book", id="b")
        await client.submit("free", id="f")
        for name, value, field in WRONG:
            answer = await http.post(f"/tasks/b/signals/{name}", json=value)
            assert (answer.status_code, answer.json()["field"]) == (400, field)
            with pytest.raises(InvalidRequest):
                await client.signal("b", name, value)
        with pytest.raises(InvalidRequest, match="secret"):
            await client.signal("f", "anything", pydantic.SecretStr("hunter2"))
        command = ["-m", "sluicegate", "signal", "b", "approval", "--text", "yes", "--url", url]
        cli = await asyncio.create_subprocess_exec(
            sys.executable, *command, stderr=asyncio.subprocess.PIPE
        )
        assert b"Expected `bool`" in (await cli.communicate())[1]

        assert await client.signal("b", "note", Note(text="a"))
        await service.signal("f", "anything", (1, 2))
        await service.wait("f")
        assert (await http.get("/tasks/f")).json()["result"] == [1, 2]
        assert (await client.steps("f"))[0].result == [1, 2]
        assert [each.result async for each in client.watch("f")] == [[1, 2]]
        document = (await http.get("/openapi.json")).json()
    body = document["paths"]["/tasks/{id}/signals/approval"]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][name] == {"type": "boolean"}
    assert "/tasks/{id}/signals/note" in document["paths"]


async def test_a_default_factory_gives_a_declared_signal_one_value_for_all_runs():
    service, seen = Service(), []

    @service.task(signals={"note": Note})
    async def work(ctx: Context):
        seen.append(await ctx.receive("note", Note))
        await ctx.delay("pause", 3600)

    async with Harness(service) as harness:
        task = (await service.submit(work)).task
        await harness.signal(task, "note", {"text": "a"})
        await harness.finish(task)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("signals", [["approval"], {"": bool}, {"approval": Service}])
def test_a_wrong_declaration_is_refused(signals):
    with pytest.raises((TypeError, ValueError), match=r"work: .*signal"):
        Service().task(name="work", signals=signals)(lambda: None)
