"""Gives the latest snapshot of a task to each caller that watches it.

All watchers share the reads, and a slow watcher delays no other. A task's input is read only once,
however often its progress changes.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

from kchannel import CONFLATED, Channel
from sluicegate.context import current_context
from sluicegate.errors import Unavailable, not_found
from sluicegate.models.tasks import Task, TaskId
from sluicegate.ownership.replies import READ_BATCH, Replies
from sluicegate.store.interface import Store
from sluicegate.store.rows import StoredTask

RETRY_INTERVAL = 0.2


@dataclass(slots=True, eq=False)
class _Watch:
    snapshots: Channel[Task]
    outlasts_drain: bool
    follows_output: bool
    seen: object = None


class Watchers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watches: dict[TaskId, dict[_Watch, None]] = {}  # Each in order of arrival.
        self._latest: dict[TaskId, StoredTask] = {}
        self._stale: dict[TaskId, None] = {}
        self._has_stale = asyncio.Event()
        self._needs_sweep = asyncio.Event()
        self._is_draining = False
        self._stopped = False
        self.replies = Replies(store)
        self.joined = self.replies.joined

    def __len__(self) -> int:
        return len(self._watches) + len(self.replies)

    @contextmanager
    def watch(self, task_id: TaskId, *, output: bool = False) -> Iterator[Channel[Task]]:
        """A channel of snapshots, each newer than the last, and the first read after this call.

        The channel closes when the service stops, and with an error if there is no snapshot to
        give. With `output`, a new chunk also brings a snapshot.
        """
        if self._stopped:
            raise Unavailable("the service has stopped")
        # A drain ends the watches of callers, but a handler may wait for a task until its end.
        watch = _Watch(Channel(CONFLATED), current_context.get() is not None, output)
        self._watches.setdefault(task_id, {})[watch] = None
        self.changed([task_id])
        self.joined.set()
        try:
            yield watch.snapshots
        finally:
            del self._watches[task_id][watch]
            if not self._watches[task_id]:
                del self._watches[task_id]
                self._latest.pop(task_id, None)

    def changed(self, ids: Iterable[TaskId]) -> None:
        for task_id in ids if self._watches or self.replies else ():
            self.replies.changed(task_id)
            if task_id in self._watches:
                self._stale[task_id] = None
                self._has_stale.set()

    def anything_changed(self) -> None:
        if self:
            self._needs_sweep.set()

    def begin_drain(self) -> None:
        """From now on, each caller gets one more snapshot and then its channel closes."""
        self._is_draining = True
        self.replies.begin_drain()
        self.changed(list(self._watches))

    async def refresh(self) -> None:
        """Reads and sends the tasks that changed. As the only sender, it keeps them in order."""
        try:
            while True:
                await self._has_stale.wait()
                self._has_stale.clear()
                while self._stale:
                    await self._refresh(list(islice(self._stale, READ_BATCH)))
        finally:
            self._stopped = True
            for watches in self._watches.values():
                for watch in watches:
                    self._close(watch, "the service has stopped")

    async def sweep(self) -> None:
        """Finds what other nodes changed, without reading any payload."""
        loop = asyncio.get_running_loop()
        while True:
            await self._needs_sweep.wait()
            self._needs_sweep.clear()
            started, ids = loop.time(), list(self._watches)
            with suppress(Unavailable):  # The next heartbeat causes another sweep.
                await self.replies.sweep()
                tasks = await self._store.get(ids, "none")
                self.changed(
                    task_id
                    for task_id in ids
                    for watch in self._watches.get(task_id, ())
                    if task_id not in tasks or watch.seen != _status(tasks[task_id], watch)
                )
            # The pause keeps sweeps to about a quarter of a core.
            await asyncio.sleep(min(3 * (loop.time() - started), 1))

    async def _refresh(self, ids: list[TaskId]) -> None:
        # A watcher that joins during this read waits for the next, as this may predate its write.
        audience = {task_id: list(self._watches.get(task_id, ())) for task_id in ids}
        for task_id in ids:
            del self._stale[task_id]
        try:
            tasks = await self._read(ids)
        except Unavailable as fault:
            for watches in audience.values():
                for watch in watches:
                    if watch.seen is None or self._must_end(watch):
                        self._close(watch, str(fault))
            await asyncio.sleep(RETRY_INTERVAL)
            self.changed(ids)
            return
        for task_id, watches in audience.items():
            for watch in watches:
                self._deliver(watch, task_id, tasks.get(task_id))

    async def _read(self, ids: list[TaskId]) -> dict[TaskId, StoredTask]:
        earlier = {task_id: self._latest[task_id] for task_id in self._latest.keys() & ids}
        found = {}
        async for stored in self._store.read(list(earlier), "result"):
            known = earlier[stored.task.id]
            # The known input stands, unless the task has restarted or its id is now another's.
            if (stored.seq, stored.task.restarts) == (known.seq, known.task.restarts):
                stored.task = replace(stored.task, input=known.task.input, note=known.task.note)
                found[stored.task.id] = stored
        found |= await self._store.get([task_id for task_id in ids if task_id not in found])
        self._latest |= {task_id: found[task_id] for task_id in found.keys() & self._watches}
        return found

    def _deliver(self, watch: _Watch, task_id: TaskId, stored: StoredTask | None) -> None:
        if stored is None:
            watch.snapshots.close(not_found(task_id))
            return
        if watch.seen != (status := _status(stored, watch)):
            watch.seen = status
            watch.snapshots.try_send(stored.task)
        if self._must_end(watch):
            watch.snapshots.close()

    def _must_end(self, watch: _Watch) -> bool:
        return self._is_draining and not watch.outlasts_drain

    def _close(self, watch: _Watch, reason: str) -> None:
        watch.snapshots.close(Unavailable(reason) if watch.seen is None else None)


def _status(stored: StoredTask, watch: _Watch) -> object:
    task, chunks = stored.task, watch.follows_output and stored.chunks
    times = task.run_at, task.ended_at
    return (
        task.state,
        task.attempt,
        task.progress,
        task.waiting,
        task.undo,
        times,
        chunks,
        task.restarts,
    )
