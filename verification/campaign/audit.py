"""Reads the store into the history: ended tasks before they are pruned, and the rest at the end."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime

from verification.campaign.calls import read
from verification.campaign.cluster import STALL
from verification.campaign.history import Waiting, grouped
from verification.campaign.work import HANG_TIMEOUT, LATE_WRITE, RETENTION


class Audit:
    def __init__(self, cluster):
        self._cluster = cluster
        self._calls = cluster.calls
        self._history = cluster.history
        self._collected_at = time.time()
        self._examined = set()

    @property
    def is_behind(self):
        """Faults must then wait, or tasks would be pruned unread and would seem to be lost."""
        return time.time() - self._collected_at > self._history.retention / 2

    async def keep_collecting(self, is_over):
        while self._history.retention == RETENTION and not is_over.is_set():
            with suppress(TimeoutError):
                due_in = self._collected_at + RETENTION / 4 - time.time()
                await asyncio.wait_for(is_over.wait(), due_in)
            began = time.time()
            # A frozen node's commit shows after its time.
            await self._cluster.list(since=_time(self._collected_at - LATE_WRITE))
            self._collected_at = began
            await self._find_written_off()

    async def close(self):
        """Stops every node, lets a new one finish the work, and reads the whole store from it."""
        cluster, history, node = self._cluster, self._history, self._cluster.nodes[0]
        await asyncio.gather(*(each.terminate() for each in cluster.nodes))
        due_for_pruning = _time(time.time() - history.retention)
        await node.start(with_processes=True)
        async with asyncio.TaskGroup() as group:
            group.create_task(self.keep_collecting(is_settled := asyncio.Event()))
            await self._stop_steering()
            await self._wait_until_settled(node)
            is_settled.set()
        for _ in range(100):
            history.overdue = [
                t.id for t in await cluster.list(roots="true", until=due_for_pruning)
            ]
            if not history.overdue:
                break
            await asyncio.sleep(0.1)
        kept = {task.id: task for task in await cluster.list()}
        history.stored = self._calls.ended | kept
        history.removed = dict.fromkeys(history.stored.keys() - kept.keys(), time.monotonic())
        await self._find_written_off()
        deadline = time.monotonic() + HANG_TIMEOUT  # A dead node's calls wait for its lease to end.
        while history.unannounced and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        await node.terminate()
        if cluster.database:
            history.orders = set(await _ids(cluster.database.address, "orders"))
            history.charges = await _ids(cluster.database.address, "charges")

    async def _stop_steering(self):
        """Ends ticks and pauses. A pause with no answer may have been stored after its resume."""
        for schedule in await self._cluster.insist(self._calls.schedules):
            line = f"POST /schedules/{schedule.name}/pause"
            await self._cluster.insist(self._calls.send, line, until=bool)
        for each in (await self._cluster.insist(read, "/limits"))["limits"]:
            scope = "kind" if each["kind"] else "group"
            resume = (scope, each[scope], "paused", False)
            await self._cluster.insist(self._calls.steer, *resume, until=bool)

    async def _wait_until_settled(self, node):
        before, deadline = None, float("inf")
        settled_looks = 0  # two in a row, as a task can slip from one list to another
        while settled_looks < 2 and time.monotonic() < deadline:
            signalled = self._history.signalled
            unfinished = {
                task
                for state in ("Queued", "Running", "Cancelling")
                for task in await self._cluster.list(state=state)
            }
            for task in [each for each in unfinished if each.waiting == Waiting("signal")]:
                if task.id in signalled:  # Its wake-up was lost, so it will not end.
                    unfinished.remove(task)
                else:
                    await self._calls.signal(node, task.id)
            if unfinished != before:
                before, deadline = unfinished, time.monotonic() + STALL
            settled_looks = 0 if unfinished else settled_looks + 1
            if unfinished:
                await self._calls.get(node, min(task.id for task in unfinished), wait=1)

    async def _find_written_off(self):
        cluster, history = self._cluster, self._history
        cluster.ledger.catch_up()
        freezes = grouped((each for each in history.faults if each.name == "freeze"), _node)
        caught = {
            attempt.id
            for attempt in history.attempts
            for fault in freezes.get(attempt.node, ())
            if attempt.last > fault.began and attempt.first < fault.ended + 1
        }
        for task_id in (caught & self._calls.ended.keys()) - self._examined:
            self._examined.add(task_id)
            history.written_off.update(await cluster.insist(self._calls.crashed_attempts, task_id))


async def _ids(address, table):
    import asyncpg

    connection = await asyncpg.connect(address)
    try:
        return [row["id"] for row in await connection.fetch(f"SELECT id FROM {table}")]
    finally:
        await connection.close()


def _time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _node(fault):
    return fault.node
