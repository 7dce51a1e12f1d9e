"""A service for other processes to import. Its hooks hold a lock, so they cannot be pickled."""

import asyncio
import multiprocessing
import os
import threading
from contextlib import contextmanager
from contextvars import ContextVar

from sluicegate import Hooks, Service

entered_in = ContextVar("entered_in", default=None)


class Marks(Hooks):
    @contextmanager
    def running(self, ctx):
        token = entered_in.set([os.getpid(), threading.get_ident()])
        yield
        entered_in.reset(token)  # This raises in any other context.


class LockedMarks(Marks):
    def __init__(self):
        self.lock = threading.Lock()


service = Service("declared.db", hooks=[LockedMarks()])
neighbour = Service("declared.db")


@service.task
@neighbour.task
def echo(text: str) -> str:
    return text


@service.task(process=True)
def is_inside_hook() -> bool:
    return entered_in.get() == [os.getpid(), threading.get_ident()]


@service.task(process=True)
def submits(folder: str) -> str:
    neighbour.blocking.submit(echo, "next door", id="neighbour")
    os.chdir(folder)
    return service.blocking.result(service.blocking.submit(echo, "from a process"), 60)


@service.task(process=True)
def connects() -> str:
    return asyncio.run(_connect())


async def _connect():
    async with service.connect():
        return await service.result(await service.submit(echo, "from a loop"), 60)


@service.task
def forks() -> list[str]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(_ask, ["a", "b"])


def _ask(text):
    return service.blocking.result(service.blocking.submit(echo, text), 60)
