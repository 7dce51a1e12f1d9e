"""Under gevent our loops share one thread, and since Python 3.14 a thread has one current task."""

from tests.support.servers import Process

PROGRAM = """
from gevent import monkey

monkey.patch_all()

import asyncio, threading
from sluicegate.runtime.background_loop import BackgroundLoop

first, second = BackgroundLoop(), BackgroundLoop()
for loop in (first, second):
    threading.Thread(target=loop.run_forever, daemon=True).start()

async def waits_for_the_other_loop():
    task = asyncio.current_task()
    answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "answered"), second).result(10)
    return answer, asyncio.current_task() is task

print(*asyncio.run_coroutine_threadsafe(waits_for_the_other_loop(), first).result())
"""


def test_a_task_that_yields_to_gevent_does_not_stop_the_tasks_of_another_loop():
    with Process("-c", PROGRAM) as program:
        assert program.wait() == 0, program.output
    assert program.output == "answered True\n"
