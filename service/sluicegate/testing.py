"""Test your handlers on a real service, with no server, no file and no sleeps."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from msgspec import UNSET

from sluicegate._settings import MAX_SECONDS
from sluicegate._time import system_clock
from sluicegate.service import Service
from sluicegate.store.sqlite import SqliteStore
from sluicegate.tasks import Task, TaskId, TaskState

__all__ = ["Harness"]


class Harness:
    """Runs a service on an empty `:memory:` store, with its schedules off.

    Delays, retry backoff and rates take no time: when they are all that a call is waiting for, the
    store's clock jumps ahead.

        async with Harness(service) as harness:
            task = await harness.run(report, order)
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._skipped = 0

    async def __aenter__(self) -> Self:
        service = self._service
        service._check_not_started()
        self._saved = service._settings, service._schedules, service._create_store
        service._schedules = {}
        service._create_store = partial(SqliteStore, clock=self._clock)
        service._override(
            store=":memory:",
            concurrency=service._settings.concurrency or 100,
            grace=0,
            retention=MAX_SECONDS,
        )
        try:
            await service.__aenter__()
        except BaseException:
            self._restore()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._service.__aexit__()
        finally:
            self._restore()

    async def run(self, kind: str | Callable[..., Any], input: Any = UNSET, **options: Any) -> Task:
        """Submit a task, with any option of `submit`, and return it when it is done."""
        submission = await self._service.submit(kind, input, **options)
        return await self._advance_until(submission.task.id, lambda task: task.done)

    async def start(
        self, kind: str | Callable[..., Any], input: Any = UNSET, **options: Any
    ) -> Task:
        """Submit a task and return it once a worker has taken it.

        An `async def` handler has by then run to its first `await`.
        """
        submission = await self._service.submit(kind, input, **options)
        return await self._advance_until(
            submission.task.id, lambda task: task.state is not TaskState.QUEUED
        )

    async def cancel(self, task: Task | TaskId) -> Task:
        """Cancel a task, and return it when its cleanup has run."""
        return await self._service.cancel(task if isinstance(task, str) else task.id, wait=None)

    async def drain(self) -> None:
        """Run every task that can run, and those that they submit, to its end."""
        registry = self._service._running_node().registry
        while registry or await self._skip_ahead(only_if_idle=True):
            await registry.idle.wait()

    async def _advance_until(self, task_id: TaskId, reached: Callable[[Task], bool]) -> Task:
        node = self._service._running_node()
        with node.desk.watch(task_id) as snapshots:
            while not reached(task := await self._service.get(task_id)):
                if task.waiting_for == "key":
                    await node.registry.idle.wait()  # the task that holds it may wait for a time
                if not (task.waiting_for in ("time", "rate", "key") and await self._skip_ahead()):
                    await snapshots.receive()
        return task

    async def _skip_ahead(self, *, only_if_idle: bool = False) -> bool:
        """Moves the clock to the next due time. False if there is nothing to wait for."""
        node = self._service._running_node()
        receipt = await node.committer.write()
        if only_if_idle and node.registry:
            return True
        if receipt.due_at is None:
            return False
        self._skipped += receipt.due_at - receipt.now
        node.renew_early()  # the jump may have outlasted its lease
        await node.committer.write()
        return True

    def _clock(self) -> int:
        return system_clock() + self._skipped

    def _restore(self) -> None:
        service = self._service
        service._settings, service._schedules, service._create_store = self._saved
        service._override()
