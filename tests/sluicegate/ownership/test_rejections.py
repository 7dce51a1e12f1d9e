"""Whatever the store rejects an item for, that item fails alone."""

import asyncio
import gc
import sqlite3
from contextlib import closing

import psycopg
import pytest

from sluicegate import Context, InvalidRequest, Service, Submission, TaskRequest
from sluicegate.errors import InvalidCall
from sluicegate.store import is_postgres
from tests.support.gates import Gate

COLUMNS = {
    "tasks": "input",
    "endings": "result",
    "attempts": "error",
    "reports": "progress",
    "records": "value",
    "chunks": "value",
    "signals": "value",
}


async def reject_poison(service, address):
    """The rules take anything that passes our checks, so the database gets a rule of its own."""
    await service.migrate()
    for table, column in COLUMNS.items():
        if is_postgres(address):
            with psycopg.connect(address) as database:
                database.execute(f"ALTER TABLE sluicegate.{table} ADD CHECK ({column} !~ 'poison')")
        else:
            with closing(sqlite3.connect(address)) as database:
                database.execute(
                    f"""CREATE TRIGGER no_poison_in_{table} BEFORE INSERT ON {table}
                    WHEN instr(new.{column}, 'poison') BEGIN SELECT RAISE(ABORT, 'no'); END"""
                )


@pytest.fixture
async def service(address):
    service, gate = Service(address), Gate()
    service.state.gate = gate

    @service.task
    async def echo(text: str) -> str:
        return text

    @service.task
    async def write(ctx: Context, where: str, is_bad: bool) -> str:
        text = "poison" if is_bad else "fine"
        await gate.hold()  # All write in the same commit.
        match where:
            case "result":
                return text
            case "error" if is_bad:
                raise ValueError(text)
            case "progress":
                ctx.progress(0.5, text)
                await service.poll()
            case "step":
                await ctx.step("step", lambda: text)
            case "emit":
                await ctx.emit(text)
            case "child":
                await (await ctx.spawn("child", echo, text)).result()
        return "fine"

    @service.task
    async def listen(ctx: Context) -> str:
        return await ctx.receive("word", str)

    @service.task
    async def fetch(ctx: Context, item: str) -> None:
        try:
            await ctx.step(f"fetch-{item}", lambda: 1)
        except InvalidCall as error:
            await ctx.emit(str(error))

    @service.task
    async def abandon(ctx: Context) -> None:
        async def cancel_the_write():
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            return "poison"

        await asyncio.wait([asyncio.ensure_future(ctx.step("step", cancel_the_write))])

    await reject_poison(service, address)
    async with service:
        yield service
        assert service._node.not_ready_because is None


async def test_a_rejected_submit_fails_alone(service):
    texts = ["a", "b", "poison", "c", "d"]
    submits = (service.submit("echo", text) for text in texts)
    answers = await asyncio.gather(*submits, return_exceptions=True)
    assert [type(each) for each in answers] == [
        *[Submission] * 2,
        InvalidRequest,
        *[Submission] * 2,
    ]
    assert [await service.result(each) for each in answers[:2] + answers[3:]] == list("abcd")


async def test_a_rejected_task_leaves_the_rest_of_its_batch_stored_in_order(service):
    texts = ["a", "poison", "b", "c", "poison 2"]
    answers = await service.submit_many([TaskRequest("echo", text) for text in texts])
    assert [isinstance(each, InvalidRequest) for each in answers] == [0, 1, 0, 0, 1]
    assert [task.input for task in (await service.list()).tasks] == ["c", "b", "a"]


async def test_the_lease_is_renewed_while_a_rejected_commit_is_split(service, monkeypatch):
    node, commits = service._node, []
    commit = node.store.commit

    async def commit_slowly(commands):
        commits.append({type(each).__name__ for each in commands})
        for _ in range(2):  # As if two heartbeats fell due meanwhile.
            node.lease.renew_early()
        return await commit(commands)

    with monkeypatch.context() as patch:
        patch.setattr(node.store, "commit", commit_slowly)
        submits = (service.submit("echo", "poison") for _ in range(4))
        answers = await asyncio.gather(*submits, return_exceptions=True)
    assert {type(each) for each in answers} == {InvalidRequest}
    pieces = [place for place, each in enumerate(commits) if each == {"Admit"}]
    assert len(pieces) >= 6 and all(commits[place - 1] == {"Renew"} for place in pieces[1:])


async def test_a_rejected_signal_fails_alone(service):
    ids = [(await service.submit("listen")).task.id for _ in range(2)]
    signals = map(service.signal, ids, ["word"] * 2, ["poison", "fine"])
    refused, stored = await asyncio.gather(*signals, return_exceptions=True)
    assert (type(refused), stored) == (InvalidRequest, True)
    assert await service.result(ids[1]) == "fine"


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("result", "InvalidResult"),
        ("error", "InvalidResult"),
        ("progress", None),
        ("step", "InvalidCall"),
        ("emit", "InvalidCall"),
        ("child", "InvalidCall"),
    ],
)
async def test_a_rejected_write_fails_only_the_task_that_made_it(service, where, error):
    inputs = [{"where": where, "is_bad": number == 2} for number in range(5)]
    answers = await service.submit_many([TaskRequest("write", each) for each in inputs])
    await service.state.gate.reached()
    service.state.gate.open()
    tasks = [await service.wait(each.task.id) for each in answers]
    assert [task.error and task.error.type for task in tasks] == [None, None, error, None, None]
    assert {task.attempt for task in tasks} == {1}


async def test_a_rejected_step_whose_caller_has_gone_leaves_no_unread_error(service, caplog):
    await service.wait((await service.submit("abandon")).task.id)
    gc.collect()
    assert "left out of a commit" in caplog.text
    assert "never retrieved" not in caplog.text


async def test_a_refused_name_does_not_reach_the_store_with_the_next_emit(service):
    task = await service.wait((await service.submit("fetch", "a\0b")).task.id)
    [chunk] = [chunk async for chunk in service.output(task.id)]
    assert (task.error, "cannot name a durable call" in chunk.value) == (None, True)
