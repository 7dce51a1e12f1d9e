import asyncio
import sys

import uvloop


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}
if sys.version_info >= (3, 12):
    LOOPS["eager"] = eager_loop


async def settle():
    """Give every runnable task more turns than any chain of wake-ups in these tests needs."""
    for _ in range(6):
        await asyncio.sleep(0)


async def start(coroutine):
    """A task that has run until it ended or had to wait."""
    task = asyncio.create_task(coroutine)
    await settle()
    return task


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


def drain(channel):
    elements = []
    while result := channel.try_receive():
        elements.append(result.value)
    return elements
