"""Runs one handler to its end, as a coroutine, in a thread or in a process."""

import functools

import pytest

from sluicegate import Service
from sluicegate.testing import Harness

everywhere = pytest.mark.parametrize("place", ["coroutine", "thread", "process"])


def declare(service, function, place="thread", name="work", **options):
    """`function` is a plain def. As a coroutine, it must not block."""

    @functools.wraps(function)
    async def on_the_loop(*arguments):
        return function(*arguments)

    handler = on_the_loop if place == "coroutine" else function
    service.task(name=name, process=place == "process", **options)(handler)


async def run(function, place="thread", *input, submit=None, **options):
    """Returns the task and its attempts."""
    service = Service(":memory:")
    declare(service, function, place, **options)
    async with Harness(service) as harness:
        task = await harness.run("work", *input, **(submit or {}))
        return task, await service.attempts(task.id)
