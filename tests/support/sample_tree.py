"""A tree of three levels, on a node that meets a fault at a chosen commit.

The ledger is a file of lines. "ran X" says that a step or a handler began, and "stored X" that its
result was committed. Run as a module, this forks a node for each line of arguments that it reads.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from unittest.mock import patch

from sluicegate import Context, Service, TaskFailed, Unavailable, Waiting
from sluicegate.store import commands, is_postgres
from sluicegate.store.postgres.driver import PostgresStore
from sluicegate.store.sqlite.driver import SqliteStore
from tests.support.refunds import refund_until as refund_until  # `main` calls it by name.

NO_HEARTBEAT = 43_200


def create_service(address, ledger):
    service = Service(address, concurrency=1, node_timeout=NO_HEARTBEAT, grace=0)
    service.configure(linger=0)

    def note(line):
        with open(ledger, "a") as lines:
            print(line, file=lines)

    async def work(name):
        note(f"ran {name}")
        return name

    @service.task
    async def undo(name: str):
        await work(name)

    @service.task
    async def leaf(name: str, ctx: Context):
        await work(name)
        await ctx.emit("leaf")
        return await ctx.step(f"{name}-step", work, f"{name}-step")

    @service.task
    async def doomed(ctx: Context):
        await ctx.add_undo("undo", undo, "needed-undo")
        raise ValueError("as planned")

    @service.task
    async def middle(name: str, ctx: Context):
        await work(name)
        await ctx.add_undo("undo", undo, "needless-undo")
        return await ctx.map("leaves", leaf, ["a", "b"])

    @service.task
    async def top(name: str, ctx: Context):
        await work(name)
        first = await ctx.step("first", work, "first")
        await ctx.emit("before")
        leaves = await (await ctx.spawn("middle", middle, "middle")).result()
        with suppress(TaskFailed):
            await (await ctx.spawn("doomed", doomed)).result()
        await ctx.emit("after")
        return [first, *leaves, await ctx.receive("go")]

    service.state.note = note
    service.state.step = os.getpid

    @service.task
    async def whose(ctx: Context):
        return await ctx.step("whose", service.state.step)

    return service


@asynccontextmanager
async def running(service, moment=None, is_chosen=None, fault=None):
    """Calls `fault` just "before" or just "after" each commit whose changes are chosen."""
    store_type = PostgresStore if is_postgres(service.settings.store) else SqliteStore
    honest_commit, names = store_type.commit, {}

    def meet_fault(now, changes):
        if now == moment and is_chosen(changes):
            fault()

    async def commit(store, sent):
        changes = [change for command in sent for change in _changes(command, names)]
        meet_fault("before", changes)
        receipt = await honest_commit(store, sent)
        for command, result in zip(sent, receipt.results, strict=True):
            _note_stored(service.state.note, names, command, result)
            if isinstance(command, commands.Claim):
                changes += [f"claim {names[task.seq]} {task.claim}" for task in result.tasks]
            elif isinstance(command, commands.Advance) and result.unwound:
                changes.append("review")
        meet_fault("after", changes)
        return receipt

    with patch.object(store_type, "commit", commit):
        async with service:
            yield


def untried(path):
    """Chooses a commit with a change that is not yet in this file, and adds its changes there.

    A commit's number would not do, as changes share commits differently from run to run.
    """

    def is_chosen(changes):
        with open(path, "r+") as tried:
            new = set(changes) - set(tried.read().splitlines())
            tried.writelines(f"{change}\n" for change in new)
        return bool(new)

    return is_chosen


def _changes(command, names):
    match command:
        case commands.Record(records=items) | commands.Spawn(groups=items):
            return [f"record {names[each.seq]} {each.name}" for each in items]
        case commands.Emit():
            return [f"emit {names[each.seq]} {each.value}" for each in command.chunks]
        case commands.Park():
            return [f"park {names[each.seq]} {each.detail}" for each in command.parkings]
        case commands.Succeed():
            return [f"succeed {names[seq]}" for seq, *_ in command.results]
        case commands.Admit() | commands.Signal() | commands.Settle():
            return [type(command).__name__]
    return []


def _note_stored(note, names, command, result):
    match command:
        case commands.Claim():
            names |= {task.seq: task.input.partition("\n")[0].strip('"') for task in result.tasks}
        case commands.Record():
            for record, is_allowed in zip(command.records, result, strict=True):
                if record.type == "step":
                    note(f"{'stored' if is_allowed else 'refused'} {record.name}")
        case commands.Succeed():
            for seq, *_ in command.results:
                note(f"stored {names[seq]}")


async def finish(service, task_id):
    """Takes the tree from wherever it is to its end, as a client that resends would."""
    await _until_answered(service.submit, "top", "top", id=task_id)
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if task.waiting == Waiting("signal", "go"):
                await _until_answered(service.signal, task_id, "go", "signal", signal_id="once")
    return task


async def _until_answered(call, *arguments, **options):
    while True:
        with suppress(Unavailable):
            return await call(*arguments, **options)
        await asyncio.sleep(0)


async def die(address, ledger, task_id, moment, tried):
    service = create_service(address, ledger)
    async with running(service, moment, untried(tried), partial(_signal_self, signal.SIGKILL)):
        await finish(service, task_id)


async def freeze(address, ledger, task_id):
    """It stops between its step and the step's commit, and exits once its run has ended."""

    def has_the_step(changes):
        return any(each.startswith("record") for each in changes)

    service = create_service(address, ledger)
    async with running(service, "before", has_the_step, partial(_signal_self, signal.SIGSTOP)):
        await service.submit("whose", id=task_id)
        await service.poll(until_idle=True)


def _signal_self(number):
    os.kill(os.getpid(), number)


def main():
    """Prints the pid and the wait status of a node when it stops, and when it ends."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if not (pid := os.fork()):
            asyncio.run(globals()[name](*arguments))
            os._exit(0)
        while True:
            _, status = os.waitpid(pid, os.WUNTRACED)
            print(pid, status, flush=True)
            if not os.WIFSTOPPED(status):
                break


if __name__ == "__main__":
    main()
