"""Answers the calls about a task's children and undos, and makes a parent wait for its children."""

import asyncio
from typing import Any

import msgspec
from msgspec import Raw

from sluicegate.durable.journal import Suspension
from sluicegate.durable.order import PendingCall
from sluicegate.durable.replay import Caller, Replay
from sluicegate.errors import TaskCancelled, TaskFailed, no_result
from sluicegate.handlers.endings import Ending, classes_of
from sluicegate.models.records import RESULT, blame
from sluicegate.models.tasks import Task, TaskError, TaskId
from sluicegate.models.text import NOTES

Work = list[tuple[Any, Any]]  # A handler and an input for each child.


async def spawn(
    replay: Replay, caller: Caller, name: str, work: Work, options: dict[str, Any]
) -> TaskId:
    record = replay.claim_name(name, "spawn")
    is_new = not (record and record.is_whole)

    async def add(call: PendingCall) -> TaskId:
        await replay.children.add(name, "spawn", work, options, fails_fast=False)
        if is_new:
            await replay.replay_if_asked(call)
        return _child_id(replay, name)

    return await replay.perform(
        caller, f"spawn {name}", (name, 0), add, is_recorded=not is_new, is_new=is_new
    )


async def map(
    replay: Replay, caller: Caller, name: str, work: Work, options: dict[str, Any], fails_fast: bool
) -> list[Any]:
    record, key = replay.claim_name(name, "map"), (name, 0)
    is_new = not (record and record.is_whole)

    async def add(call: PendingCall) -> list[Any]:
        await replay.children.add(name, "map", work, options, fails_fast)
        if is_new:
            await replay.replay_if_asked(call)
        ended = await replay.until_done(call, key)
        if ended.first_failure and (ended.fails_fast or fails_fast):
            raise blame(no_result(await replay.children.get(ended.first_failure)), key)
        return await _results(replay, name)

    is_done = not is_new and replay.is_done(key)
    return await replay.perform(caller, f"map {name}", key, add, is_recorded=is_done, is_new=is_new)


async def result(replay: Replay, caller: Caller, name: str) -> Any:
    replay.awaited_children.add(name)

    async def read(call: PendingCall) -> Any:
        await replay.until_done(call, (name, 0))
        [result] = await _results(replay, name)
        if isinstance(result, TaskFailed | TaskCancelled):
            raise result
        return result

    key, is_done = replay.numbered(f"result {name}"), replay.is_done((name, 0))
    return await replay.perform(caller, key, (name, 0), read, is_recorded=is_done, is_new=False)


async def cancel(replay: Replay, caller: Caller, name: str) -> Task:
    replay.awaited_children.add(name)
    replay.redo.known_failures.add((name, 0))

    async def stop(call: PendingCall) -> Task:
        if not replay.is_done((name, 0)):
            await replay.children.cancel(_child_id(replay, name))
        await replay.until_done(call, (name, 0))
        return await replay.children.get(_child_id(replay, name))

    key, is_new = replay.numbered(f"cancel {name}"), not replay.is_done((name, 0))
    return await replay.perform(caller, key, (name, 0), stop, is_recorded=not is_new, is_new=is_new)


async def add_undo(replay: Replay, caller: Caller, name: str, handler: Any, input: Any) -> None:
    is_new = replay.claim_name(name, "undo") is None

    async def add(call: PendingCall) -> None:
        await replay.children.add_undo(name, handler, input)
        if is_new:
            await replay.replay_if_asked(call)

    key = f"undo {name}"
    await replay.perform(caller, key, (name, 0), add, is_recorded=not is_new, is_new=is_new)


async def join(
    replay: Replay, ending: Ending, is_cancelled: bool, digest: str | None = None
) -> Ending | Suspension:
    """A parent that returns first waits for its children, and fails if one fails unnoticed."""
    journal = replay.journal
    children = [each for each in journal.records.values() if each.type in ("spawn", "map")]
    if any(each.ended_at is None for each in children):
        await journal.refresh()
        children = [journal.records[each.name, 0] for each in children]
    # A map that was given up while it was being stored never ends, though its children do.
    if any(each.unfinished and each.ended_at is None for each in children) and not is_cancelled:
        result, *notes = (ending.result or "").split(NOTES, 1)
        kept = msgspec.json.encode([Raw(result), replay.awaited_children, *notes]).decode()
        try:
            await journal.write(RESULT, "result", kept, digest=digest)
        except asyncio.CancelledError:  # The store decides between the cancel and the result.
            return ending
        return Suspension([journal.records[RESULT]])
    if children and (failures := await replay.unnoticed_failures()):
        first, task = next(iter(failures.items()))
        error = TaskError("TaskFailed", f"the child {first!r}: {no_result(task)}")
        failed = [*((name, 0) for name in failures), RESULT]
        return Ending(error=error, error_classes=[classes_of(TaskFailed)], failed_records=failed)
    return ending


def earlier_return(replay: Replay) -> Ending | None:
    """The result that `join` kept in an earlier run. With one, the handler need not run again."""
    record = replay.journal.records.get(RESULT)
    if record is None or record.is_void or record.value is None:
        return None
    result, awaited, *notes = msgspec.json.decode(record.value, type=list[Raw])
    replay.awaited_children = msgspec.json.decode(awaited, type=set[str])
    parts = [bytes(result).decode(), *(msgspec.json.decode(each) for each in notes)]
    return Ending(result=NOTES.join(parts))


async def _results(replay: Replay, name: str) -> list[Any]:
    results = await replay.children.results(name)
    for each in results:
        if isinstance(each, TaskFailed | TaskCancelled):
            blame(each, (name, 0))
    return results


def _child_id(replay: Replay, name: str) -> TaskId:
    return replay.journal.records[name, 0].value or ""
