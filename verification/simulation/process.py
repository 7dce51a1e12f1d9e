"""One life of one process: a `Service` on its own loop, from its start until it exits or dies."""

import asyncio
from copy import copy

from sluicegate import Service, StoreError

from .handlers import handlers
from .loop import Loop
from .store import SimulatedStore


def declare_service(setup, role):
    own = {"concurrency": role.concurrency, "queues": role.queues}
    service = Service("simulated", **own, **setup.settings)
    service.configure(linger=setup.linger, replay=setup.replay)
    service.include(handlers)
    if setup.has_quota:
        service.quota("model", rate=(4, 0.3), limit=1)
    if setup.declares_a_schedule:
        service.schedule(every=1, name="declared", input="return", catch_up=1)("plain")
    return service


class Process:
    def __init__(self, world, name, role):
        self.world, self.name, self.role = world, name, role
        self.loop = Loop(world.timeline, world.raise_failure, world.fail)
        self.writer = self.on_hint = None  # Its store sets these.
        self.has_started = self.is_hinted = False
        self.excused_until = -1  # Until then, its handlers may outlast their claims.
        self.calls = 0
        self._must_stop = asyncio.Event()
        self._tasks = []  # A loop keeps none alive.

        self.service = copy(world.services[role])  # It is as a fork would find it.
        self.service.state = self
        self.service.configure(store_factory=self._create_store)
        self.run(self._serve)

    @property
    def is_stopping(self):
        return self._must_stop.is_set()

    def run(self, function, *arguments):
        def start():
            self._tasks.append(task := self.loop.create_task(function(*arguments)))
            task.add_done_callback(self._check_ending)

        self.loop.call_soon(start)

    def stop(self):
        self._must_stop.set()

    def hint(self):
        self.is_hinted = False
        self.loop.call_soon(self.on_hint)

    def _create_store(self, address, node, on_change, *_):
        return SimulatedStore(self, on_change)

    async def _serve(self):
        try:
            async with self.service.connect() if self.role.only_connects else self.service:
                self.has_started = True
                await self._must_stop.wait()
        except StoreError as error:
            self.world.history.add(self.name, f"cannot start: {error}")
        self.world.remove(self, "exits")

    def _check_ending(self, task):
        if task.cancelled():
            self.world.fail("a caller was cancelled, though nobody asked for that")
        elif error := task.exception():
            self.world.fail("a caller got an error that no call is meant to raise", error)
