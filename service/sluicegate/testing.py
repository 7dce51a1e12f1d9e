"""Test your handlers on a real service, with no server, no file and no sleeps."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self, Unpack

from msgspec import UNSET

from sluicegate.models.names import new_id
from sluicegate.models.submits import SubmitOptions
from sluicegate.models.tasks import Submission, Task, TaskId, TaskState, Waiting, Work
from sluicegate.service import Service

__all__ = ["Harness"]

_A_CENTURY = 100 * 365 * 86_400
# By the reason for a wait: what the test has to do, once nothing runs and nothing is due.
_REMEDIES = {
    "signal": "a signal is sent",
    "quota": "its quota is resumed",
    "paused": "its kind or group is resumed",
    **dict.fromkeys(("children", "undo"), "a signal is sent or a pause ends"),
}


class Harness:
    """Runs a service on an empty `:memory:` store, with its schedules off and every queue on.

    Delays, timeouts of signals, retry backoff, rates and quotas take no time: when they are all
    that a call is waiting for, the store's clock jumps ahead.

        async with Harness(service) as harness:
            task = await harness.run(report, order)
    """

    def __init__(self, service: Service, *, replay: bool = False) -> None:
        """With `replay`, a handler starts again after each durable call, unless a step runs."""
        self._replay = replay
        self._service = service
        self._submit: Callable[..., Awaitable[Submission]] = service.submit
        self._skipped = 0.0

    async def __aenter__(self) -> Self:
        service = self._service
        self._saved = service.settings
        service.configure(
            store=":memory:",
            concurrency=service.settings.concurrency or 100,
            queues=None,
            grace=0,
            retention=_A_CENTURY,
            schedules=False,
            linger=0,
            replay=self._replay,
            is_under_test=True,
            clock=lambda: time.time() + self._skipped,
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

    async def run(self, kind: Work, input: Any = UNSET, **options: Unpack[SubmitOptions]) -> Task:
        """Submit a task, with any option of `submit`, and return it when it is done."""
        submission = await self._submit(kind, input, **options)
        return await self.finish(submission.task)

    async def start(self, kind: Work, input: Any = UNSET, **options: Unpack[SubmitOptions]) -> Task:
        """Submit a task and return it once a worker has taken it.

        An `async def` handler has by then run to its first `await`.
        """
        submission = await self._submit(kind, input, **options)
        return await self._advance_until(
            submission.task.id, lambda task: task.state is not TaskState.QUEUED
        )

    async def cancel(self, task: Task | TaskId) -> Task:
        """Cancel a task, and return it when its cleanup has run."""
        return await self.finish(await self._service.cancel(_id(task), wait=0))

    async def signal(self, task: Task | TaskId, name: str, value: Any = None) -> None:
        """Send a signal. It is kept if the task has not yet asked for it."""
        await self._service.signal(_id(task), name, value)

    async def ask(self, task: Task | TaskId, name: str, value: Any = None) -> Any:
        """Send a request, and run the task until it replies. Raises what `service.ask` does.

        Raises `RuntimeError` if nothing is left to happen, or as soon as any task is held.
        """
        service = self._service
        ask = partial(service.ask, _id(task), name, value, signal_id=new_id())
        while True:
            with suppress(TimeoutError):
                return await ask(timeout=0)
            reply, idle = map(asyncio.ensure_future, (ask(), service.poll(until_idle=True)))
            try:
                await asyncio.wait([reply, idle], return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    return reply.result()
            finally:
                reply.cancel()
                idle.cancel()
            with suppress(TimeoutError):
                return await ask(timeout=0)
            if not await self._skip(idle.result()):
                waiting = (await service.get(_id(task))).waiting
                raise RuntimeError(f"{_id(task)!r} has not replied, and cannot go on: {waiting}")

    async def until_signal(self, task: Task | TaskId, name: str) -> Task:
        """Run a task until it waits for this signal, or is done, and return it."""
        wanted = Waiting("signal", name)
        return await self._advance_until(
            _id(task), lambda task: task.done or task.waiting == wanted
        )

    async def finish(self, task: Task | TaskId) -> Task:
        """Run a task to its end. A signal that is not sent times out, if it has a timeout.

        Raises `RuntimeError` if the task waits for a signal with no timeout or is paused, and as
        soon as any task is held. So do `run` and `until_signal`.
        """
        return await self._advance_until(_id(task), lambda task: task.done)

    async def drain(self) -> None:
        """Run every task that can run, and those that they submit, to its end."""
        while await self._skip(await self._service.poll(until_idle=True)):
            pass

    async def _advance_until(self, task_id: TaskId, reached: Callable[[Task], bool]) -> Task:
        service = self._service
        async with aclosing(service.watch(task_id)) as changes:
            while not reached(task := await service.get(task_id)):
                if task.waiting and task.waiting.reason not in ("worker", "node"):
                    # The task may be waiting for another that runs now, and later waits for a time.
                    reason = task.waiting and task.state == "Queued" and task.waiting.reason
                    seconds = await service.poll(until_idle=reason not in ("time", "rate"))
                    if await service.get(task_id) != task or await self._skip(seconds):
                        continue
                    if remedy := _REMEDIES.get(task.waiting.reason):
                        raise RuntimeError(
                            f"{task.id!r} cannot go on until {remedy}: {task.waiting}"
                        )
                await anext(changes, None)
        return task

    async def _skip(self, seconds: float | None) -> bool:
        for task in (await self._service.list(waiting="code", limit=1)).tasks:
            raise RuntimeError(f"{task.id!r} is held: {task.waiting and task.waiting.detail}")
        self._skipped += seconds or 0
        return seconds is not None

    def _restore(self) -> None:
        fields = dataclasses.fields(self._saved)
        self._service.configure(**{each.name: getattr(self._saved, each.name) for each in fields})


def _id(task: Task | TaskId) -> TaskId:
    return task if isinstance(task, str) else task.id
