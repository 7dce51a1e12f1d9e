"""Works a node at each limit in docs/reference/limits.md, and checks the outcomes.

A test and the benchmark share this. Each exercise yields the name of an operation as that ends.
"""

import asyncio
from collections import Counter
from contextlib import contextmanager

from msgspec.structs import replace

from sluicegate import Context, MailboxFull, ScheduleRefused, Service, TaskRequest, TooLarge
from sluicegate.models.tasks import TaskDraft
from sluicegate.ownership.committer import ITEMS_PER_COMMAND
from sluicegate.schedules.schedule import Schedule
from sluicegate.store import constants, create_store
from sluicegate.store.commands import SCHEDULES, Define

MIB = 2**20
LARGEST = "x" * (MIB - 100)
BATCH = 1000
DURABLE_CALLS = 10_000
BACKLOG = 10_000
HOUR = 3600
YEAR = 365 * 24 * HOUR


class Limits:
    """With a `share` below 1, the largest counts are smaller, and so reach no limit."""

    def __init__(self, address, share=1.0):
        self.service = service = Service(address, capacity=10**6, grace=0)
        self._address = address
        self._share = share
        self._runs = Counter()
        for handler in _handlers(self._runs):
            retries = constants.KEPT_ATTEMPTS if handler.__name__ == "fail" else 0
            service.task(retries=retries, backoff=0)(handler)

    async def exercise(self):
        """The service must be running."""
        for each in (
            self._payloads,
            self._batches,
            self._backlogs,
            self._signals,
            self._journals,
            self._deep_tree,
            self._wide_tree,
            self._schedules,
        ):
            async for name in each():
                yield name

    async def _payloads(self):
        service, nested = self.service, LARGEST[:-200]
        for _ in range(62):
            nested = [nested]
        names = dict.fromkeys(("id", "key", "group"), "n" * 200)
        extras = {"note": "n" * 2000, "meta": {"m": "m" * 4000}, "priority": 2**31 - 1}
        await service.submit("echo", nested, expires=100 * YEAR, **names, **extras)
        assert await service.result(names["id"]) == nested
        yield "the largest task"

        await service.submit("fail", id="failing")
        assert (await service.wait("failing")).state == "Failed"
        assert len(await service.attempts("failing")) == constants.KEPT_ATTEMPTS
        yield "the most attempts, with the longest errors"

        requests = [TaskRequest("echo", LARGEST, id=f"large-{n}", key="large") for n in range(34)]
        for request in requests:
            await service.submit_many([request])
        await service.wait("large-33")
        await service.submit("idle", LARGEST, id="repeated", key="repeated", delay=HOUR)
        answers = await self._send([TaskRequest("idle", key="repeated", unique=True)] * BATCH)
        assert 0 < sum(not isinstance(each, TooLarge) for each in answers) <= 32
        assert 1 < len((await service.list(key="large", limit=200)).tasks) < 34
        assert await service.delete_many(key="large") == 34
        yield "the largest answers"

    async def _batches(self):
        service, ids = self.service, [f"batch-{n}" for n in range(BATCH)]
        await service.pause(kind="idle")
        await self._accept([TaskRequest("idle", "x" * 3990, id=id) for id in ids])
        with _refused(TooLarge):
            await service.submit_many([TaskRequest("idle", "x" * 4001)] * BATCH)
        yield "the largest batch"

        for act in (service.cancel_many, service.retry_many, service.cancel_many):
            assert await act(ids=ids) == BATCH
        assert await service.delete_many(ids=ids) == BATCH
        yield "bulk calls with 1,000 ids"

        debounced = TaskRequest("idle", key="one", debounce=HOUR)
        await self._accept([*[TaskRequest("idle")] * (BATCH - 1), debounced])
        yield "a batch with one debounced task"

        await self._accept([TaskRequest("idle", key=id, debounce=HOUR) for id in ids])
        await self._accept([debounced] * BATCH)
        assert await service.count(error="Superseded") == BATCH
        yield "batches of 1,000 debounced tasks"

    async def _backlogs(self):
        service, batches = self.service, self._scaled(BACKLOG) // BATCH
        for _ in range(batches):
            await self._accept([TaskRequest("idle", key="long")] * BATCH)
        answers = await self._send([TaskRequest("idle", key="long", unique=True)] * BATCH)
        assert len({each.task.id for each in answers}) == 1
        yield "1,000 unique tasks behind a key's backlog"

        await service.submit("idle", key="long", debounce=HOUR)
        assert await service.count(key="long", state="Queued") == 1
        yield "a debounce that supersedes a key's backlog"

        for _ in range(batches):
            await self._accept([TaskRequest("stale")] * BATCH)
        await self._until(batches * BATCH, kind="stale", state="Succeeded")
        yield "a drain"

        await service.pause(kind="stale")
        first = (await service.submit("stale", delay=batches / 5)).task
        for _ in range(batches):
            await self._accept([TaskRequest("stale", run_at=first.run_at, expires=0.5)] * BATCH)
        await self._until(batches * BATCH, kind="stale", state="Failed")
        yield "tasks that fall due together, and expire together"

    async def _signals(self):
        service = self.service
        await service.submit("idle", id="mailbox")
        values = [LARGEST] * 20 + ["x"] * (constants.UNREAD_SIGNALS - 20)
        await asyncio.gather(*(service.signal("mailbox", "news", value) for value in values))
        with _refused(MailboxFull):
            await service.signal("mailbox", "news", "x")
        await service.cancel("mailbox")
        assert await service.delete_many(ids=["mailbox"]) == 1
        yield "a full mailbox, and its deletion"

    async def _journals(self):
        service, calls = self.service, self._scaled(DURABLE_CALLS)
        await service.submit("fill_journal", calls, id="journal")
        assert await service.result("journal") == calls
        assert await service.delete_many(ids=["journal"]) == 1
        yield "the most steps, records and output, and their deletion"

        parents = self._scaled(BATCH)
        await service.submit("fan_out", ["undoable", parents], id="undone")
        await self._until(parents, kind="undoable", waiting="signal")
        assert (await service.cancel("undone", wait=None)).undo == "finished"
        assert self._runs["undo"] == parents
        yield "cancelling children that have undos"

    async def _deep_tree(self):
        service, levels = self.service, constants.LEVELS_IN_A_TREE
        await service.submit("descend", levels, id="deep")
        await self._until(1, kind="descend", waiting="signal")
        assert (await service.cancel("deep", wait=None)).state == "Cancelled"
        assert await service.count(kind="descend", state="Cancelled") == levels
        yield "the deepest tree, and its cancel"

    async def _wide_tree(self):
        service, children = self.service, self._scaled(constants.TASKS_IN_A_TREE) - 1
        await service.pause(kind="leaf")
        await service.submit("fan_out", ["leaf", children], id="wide")
        await self._until(children, kind="leaf", state="Queued")
        yield "the largest map"

        await service.cancel("wide", wait=0)
        await service.resume(kind="leaf")
        assert (await service.wait("wide")).state == "Cancelled"
        assert await service.count(kind="leaf", state="Cancelled") == children
        yield "cancelling the largest map"

        await service.pause(kind="leaf")
        await service.retry("wide")
        await self._until(children, kind="leaf", state="Queued")
        yield "retrying the largest map"

        [last] = (await service.list(parent="wide", limit=1)).tasks
        await service.cancel(last.id)
        await service.resume(kind="leaf")
        assert (await service.wait("wide")).state == "Failed"
        assert await service.count(kind="leaf", state="Cancelled") == children
        assert not self._runs["leaf"]
        yield "a failure in the largest map"

        assert await service.delete_many(ids=["wide"]) == 1
        assert await service.count(kind="leaf") == 0
        yield "deleting the largest tree"

    async def _schedules(self):
        service, count = self.service, self._scaled(SCHEDULES)
        await service.set_schedule("s" * 150, "idle", "x" * 16_000, every=YEAR)
        names = map(str, range(1, 1000))
        await asyncio.gather(*(service.set_schedule(name, "idle", every=YEAR) for name in names))

        # The rest skip the API, which reads each one back, but come in commits of the same size.
        yearly = Schedule.checked("yearly", TaskDraft("idle", "null"), every=YEAR).to_set()
        store = create_store(self._address, "scheduler", None)
        await store.open()
        try:
            for first in range(1000, count, ITEMS_PER_COMMAND):
                numbers = range(first, first + ITEMS_PER_COMMAND)
                await store.commit([Define([replace(yearly, name=f"{n}") for n in numbers])])
        finally:
            await store.close()
        if count == SCHEDULES:
            with _refused(ScheduleRefused):
                await service.set_schedule("more", "idle", every=HOUR)
        yield "the most schedules"

    def _scaled(self, count):
        return int(count * self._share)

    async def _send(self, requests):
        answers = await self.service.submit_many(requests)
        assert len(answers) == len(requests)
        return answers

    async def _accept(self, requests):
        assert all(each.accepted for each in await self._send(requests))

    async def _until(self, count, **filters):
        while await self.service.count(**filters) < count:
            await asyncio.sleep(0.05)


@contextmanager
def _refused(error):
    """The benchmark's environment has no pytest."""
    try:
        yield
    except error:
        return
    raise AssertionError(f"{error.__name__} was not raised")


def _handlers(runs):
    async def echo(value=None):
        return value

    async def idle(value=None):
        pass

    async def stale():
        pass

    async def leaf(number: int):
        runs["leaf"] += 1

    async def undo():
        runs["undo"] += 1

    async def fail(ctx: Context):
        ctx.progress(0.5, "p" * 1000)
        raise ValueError("e" * 10_000)

    async def fan_out(work: tuple[str, int], ctx: Context):
        await ctx.map("children", work[0], range(work[1]))

    async def undoable(number: int, ctx: Context):
        await ctx.add_undo("undo", undo)
        await ctx.receive("never")

    async def descend(levels: int, ctx: Context):
        await (ctx.map("below", descend, [levels - 1]) if levels > 1 else ctx.receive("never"))

    async def fill_journal(calls: int, ctx: Context):
        large = 45
        for number in range(large):
            await ctx.step(f"large-{number}", echo, LARGEST * (1 if number else 16))
        await asyncio.gather(*(ctx.step(f"small-{n}", echo, n) for n in range(calls - large)))
        for _ in range(16):
            await ctx.emit(LARGEST)
        return calls

    return echo, idle, stale, leaf, undo, fail, fan_out, undoable, descend, fill_journal
