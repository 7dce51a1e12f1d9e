"""Runs enqueued tasks in a project's own tests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator
from functools import wraps
from inspect import iscoroutinefunction
from itertools import cycle
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async

from sluicegate.django import options, savepoints, services
from sluicegate.django.backend import backends

__all__ = ["run_tasks"]

_Test = TypeVar("_Test", bound=Callable[..., Any])


class run_tasks(ContextDecorator):
    """When the block ends, a real worker runs every task that this test has enqueued.

    Delays, backoff and rates take no time, unless `skip_time` is false: then a task that is not due
    stays as it is. In an `async def` test, write `async with`. Raises `RuntimeError` outside a test
    run, or if a task is held.
    """

    def __init__(self, *, skip_time: bool = True) -> None:
        self._skip_time = skip_time

    def __call__(self, test: _Test) -> _Test:
        if not iscoroutinefunction(test):
            return super().__call__(test)

        @wraps(test)
        async def inside(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await test(*args, **kwargs)

        return cast(_Test, inside)

    def __enter__(self) -> None:
        if not options.is_testing():
            raise RuntimeError("run_tasks works only under Django's test runner or pytest-django")

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            return
        registries = [services.of(each) for each in backends()]
        # The test may be async, and so have a loop already.
        with savepoints.shared_with_new_threads(), ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, self._run(registries)).result()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await sync_to_async(self.__exit__)(*exception)  # That thread has the test's transaction.

    async def _run(self, registries: list[services.Registry]) -> None:
        """A task may enqueue to another backend, so they take turns until none has a new one."""
        counts: dict[services.Registry, int] = {}
        for registry in cycle(registries):
            if registry in counts and all([counts[each] == await _count(each) for each in counts]):
                return
            counts[registry] = await self._drain(registry)

    async def _drain(self, registry: services.Registry) -> int:
        """Returns how many tasks the store then has."""
        assert registry.test_store
        async with registry.service as service:
            while True:
                seconds = await service.poll(until_idle=True)
                for task in (await service.list(waiting="code", limit=1)).tasks:
                    raise RuntimeError(
                        f"{task.kind} is held: {task.waiting and task.waiting.detail}"
                    )
                if seconds is None or not self._skip_time:
                    return await service.count()
                registry.test_store.skipped += seconds


async def _count(registry: services.Registry) -> int:
    async with registry.service.connect() as service:
        return await service.count()
