"""A cancel at any await lets every cleanup run, and `finished` is reported only after that."""

import asyncio
import contextvars
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from sluicegate import Context, Service
from tests.support.gates import Gate, next_commit

# These are all the awaits of `Sample.run`, in order.
POINTS = [
    "start",
    "enter",
    "work",
    "thread",
    "inner finally",
    "finally in a finally",
    "generator's exit",
    "stack's callback",
    "exit",
    "between blocks",
    "outer finally",
    "thread in a finally",
    "end of the finally",
]
WORK = ["start", "enter", "work", "between blocks"]  # A cancel ends these at once.
THREADS = ["thread", "thread in a finally"]


class Sample:
    """Stops at one point until it is released. `owed` has the cleanups and threads yet to end."""

    def __init__(self, service, stop):
        self.gate, self.passed, self.owed = Gate(), [], set()
        self._service, self._stop = service, stop
        self._loop = asyncio.get_running_loop()

    async def run(self):
        await self._at("start")
        self.owed |= {"outer finally", "thread in a finally", "end of the finally"}
        try:
            async with self, AsyncExitStack() as stack:
                self.owed.add("stack's callback")
                stack.push_async_callback(self._at, "stack's callback")
                async with self._resource():
                    self.owed |= {"inner finally", "finally in a finally"}
                    try:
                        await self._at("work")
                        self.owed.add("thread")
                        await asyncio.to_thread(self._in_thread, "thread")
                    finally:
                        try:
                            await self._at("inner finally")
                        finally:
                            await self._at("finally in a finally")
            await self._at("between blocks")
        finally:
            await self._at("outer finally")
            await asyncio.to_thread(self._in_thread, "thread in a finally")
            await self._at("end of the finally")

    async def __aenter__(self):
        await self._at("enter")
        self.owed.add("exit")

    async def __aexit__(self, *exception):
        await self._at("exit")

    @asynccontextmanager
    async def _resource(self):
        self.owed.add("generator's exit")
        try:
            yield
        finally:
            await self._at("generator's exit")

    async def _at(self, point):
        """Each point lasts a commit, which is time enough for the task to be ended too early."""
        await (self.gate.hold() if point == self._stop else next_commit(self._service))
        self.passed.append(point)
        self.owed.discard(point)

    def _in_thread(self, point):
        done = threading.Event()

        def pass_the_point():
            self._passing = asyncio.ensure_future(self._at(point))
            self._passing.add_done_callback(lambda _: done.set())

        # The point's task must not belong to the handler, or it could stand in for the thread.
        self._loop.call_soon_threadsafe(pass_the_point, context=contextvars.Context())
        done.wait(60)


async def alone(sample, sibling):
    await sample.run()


async def under_gather(sample, sibling):
    await asyncio.gather(sibling.run(), sample.run())


async def under_a_task_group(sample, sibling):
    async with asyncio.TaskGroup() as group:
        group.create_task(sibling.run())
        group.create_task(sample.run())


everywhere = pytest.mark.parametrize("arrange", [alone, under_gather, under_a_task_group])


@asynccontextmanager
async def cancelled_at(point, arrange, kill_after=60):
    """The task "x" has been told of its cancel. Any sibling was in the middle of its work."""
    service = Service(":memory:", kill_after=kill_after, grace=0)
    sample, sibling = Sample(service, point), Sample(service, "work")

    @service.task
    async def work(ctx: Context):
        await arrange(sample, sibling)
        await asyncio.Event().wait()

    @service.task
    async def successor():
        return sorted(sample.owed | sibling.owed)

    async with service:
        try:
            await service.submit(work, id="x", key="account")
            await service.submit(successor, id="next", key="account")
            await sample.gate.reached()
            if arrange is not alone:
                await sibling.gate.reached()
            await service.cancel("x", wait=0)
            await next_commit(service)
            yield service, sample, sibling
        finally:
            sample.gate.open()


async def assert_goes_on_cancelling(service):
    for _ in range(2 * len(POINTS)):  # All the other points together take fewer commits.
        await next_commit(service)
    assert (await service.get("x")).state == "Cancelling"


async def test_the_points_are_every_await_of_the_sample():
    async with Service(":memory:") as service:
        await (sample := Sample(service, None)).run()
    assert (sample.passed, sample.owed) == (POINTS, set())


@everywhere
@pytest.mark.parametrize("point", POINTS)
async def test_finished_is_reported_only_when_every_cleanup_has_run(point, arrange):
    async with cancelled_at(point, arrange) as (service, sample, sibling):
        if point not in WORK:
            await assert_goes_on_cancelling(service)
            sample.gate.open()
        task = await service.wait("x")
        assert sample.owed | sibling.owed == set()
        assert (task.state, task.cleanup) == ("Cancelled", "finished")
        assert await service.result("next") == []
    assert (point in sample.passed) == (point not in WORK)


@everywhere
@pytest.mark.parametrize("point", ["inner finally", "generator's exit", "exit"])
async def test_a_cleanup_that_is_cut_after_kill_after_reports_killed(point, arrange):
    async with cancelled_at(point, arrange, kill_after=0.01) as (service, sample, _):
        task = await service.wait("x")
        assert (task.state, task.cleanup) == ("Cancelled", "killed")
        assert point in sample.owed


@everywhere
@pytest.mark.parametrize("point", THREADS)
async def test_a_thread_keeps_its_task_and_its_key_past_kill_after(point, arrange):
    async with cancelled_at(point, arrange, kill_after=0) as (service, sample, _):
        await assert_goes_on_cancelling(service)
        assert (await service.get("next")).state == "Queued"
        sample.gate.open()
        assert (await service.wait("x")).state == "Cancelled"
        assert point not in await service.result("next")
