"""Ways to hold work at a known point, so that tests order events without sleeping."""

import asyncio
import select
import socket
from contextlib import aclosing


class Gate:
    """`await gate.hold()` in a handler stops there until the test calls `open()`."""

    def __init__(self):
        self._reached = asyncio.Event()
        self._opened = asyncio.Event()
        self.arrivals = 0

    async def hold(self):
        self.arrivals += 1
        self._reached.set()
        await self._opened.wait()

    async def reached(self):
        await self._reached.wait()

    def open(self):
        self._opened.set()


class Line:
    """The test's end of one attempt of a handler in `tests.support.gated`."""

    def __init__(self, connection):
        self._connection = connection
        self._lines = connection.makefile("r")
        self.attempt, self.pid = map(int, self.hear().split())

    def hear(self):
        """The handler's next word, or "" once it has returned or its process has died."""
        try:
            return self._lines.readline().strip()
        except ConnectionResetError:
            return ""

    def say(self, word):
        self._connection.sendall(f"{word}\n".encode())

    def finish(self):
        self.say("return")
        self.finish_cleanup()

    def finish_cleanup(self):
        assert self.hear() == "cleaning"
        self.say("go")

    def close(self):
        self._lines.close()
        self._connection.close()


class Switchboard:
    """A gate that works across threads and processes. Its `port` is a gated task's input."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(60)
        self.port = self._listener.getsockname()[1]
        self._lines = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.close()
        for line in self._lines:
            line.close()

    def answer(self):
        """Waits for the next attempt to start."""
        connection, _ = self._listener.accept()
        connection.settimeout(60)
        self._lines.append(Line(connection))
        return self._lines[-1]

    def has_caller(self):
        return bool(select.select([self._listener], [], [], 0)[0])


async def until(service, task_id, **fields):
    """The first snapshot of the task that has these values."""
    async with aclosing(service.watch(task_id)) as snapshots:
        async for task in snapshots:
            if all(getattr(task, name) == value for name, value in fields.items()):
                return task
    raise AssertionError(f"{task_id} ended before it had {fields}")


async def next_commit(service):
    """Returns once the node has claimed whatever it could claim now."""
    await service.poll()


async def until_held(service, task_id):
    async for task in service.watch(task_id):
        if task.waiting and task.waiting.reason == "code":
            return task
    raise AssertionError(task)
