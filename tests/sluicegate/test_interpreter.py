"""What `runtime/interpreter.py` assumes of CPython and asyncio holds on this Python."""

import asyncio
import sys
import threading
import types
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress

import pytest

from sluicegate.runtime import interpreter


@types.coroutine
def pause(label=None):
    yield label


def cleanup_at_each_pause(coroutine):
    seen = []
    with suppress(StopIteration, KeyError):
        while True:
            label = coroutine.send(None)
            seen.append((label, interpreter.is_cleaning_up(interpreter.frames_of(coroutine))))
    return seen


async def forever():
    await asyncio.Event().wait()


@pytest.fixture
async def blocked():
    """Starts a task, and returns it once it and the tasks that it starts are blocked."""
    tasks = []

    async def start(coroutine):
        tasks.append(task := asyncio.create_task(coroutine))
        for _ in range(3):
            await asyncio.sleep(0)
        return task

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def test_frames_are_followed_through_generators_and_awaitables():
    class Awaitable:
        def __await__(self):
            return inner().__await__()

    async def inner():
        await pause()

    async def generator():
        yield await Awaitable()

    async def outer():
        await anext(generator(), None)

    coroutine = outer()
    coroutine.send(None)
    names = [frame.f_code.co_name for frame in interpreter.frames_of(coroutine)]
    coroutine.close()
    assert names == ["outer", "generator", "inner", "pause"]
    assert interpreter.frames_of(coroutine) == []


def test_a_stack_begins_below_whatever_calls_handlers():
    def handler():
        return helper()

    def helper():
        return [frame.f_code.co_name for frame in interpreter.stack_of(sys._getframe())]

    caller = {"__name__": "sluicegate.execution.invocation", "handler": handler}
    assert eval("handler()", caller) == ["handler", "helper"]


@pytest.mark.parametrize("fails", [False, True])
def test_only_finally_blocks_and_exits_are_cleanup(fails):
    class Resource:
        async def __aenter__(self):
            await pause("work")

        async def __aexit__(self, *exception):
            await pause("cleanup")

    @asynccontextmanager
    async def managed():
        await pause("work")
        with suppress(OSError):
            yield
        await pause("cleanup")

    async def sample():
        await pause("work")
        try:
            try:
                await pause("work")
                raise OSError
            except OSError:
                await pause("work")
            try:
                raise OSError
            except* OSError:
                await pause("work")
            async with Resource(), managed(), AsyncExitStack() as stack:
                stack.push_async_callback(pause, "cleanup")
                await pause("work")
            if fails:
                raise KeyError
        finally:
            await pause("cleanup")
            try:
                with nullcontext():
                    await pause("cleanup")
                raise OSError
            except OSError:
                await pause("cleanup")
        await pause("work")

    seen = cleanup_at_each_pause(sample())
    assert len(seen) == 14 - fails
    assert seen == [(label, label == "cleanup") for label, _ in seen]


def test_an_except_block_is_cleanup_if_it_must_raise():
    async def sleep(label):
        await pause(label)

    async def named(again):
        try:
            raise OSError
        except OSError as error:
            await sleep("cleanup")
            for _ in range(2):
                try:
                    await pause("cleanup")
                    raise ValueError
                except ValueError:
                    await pause("cleanup")
            if again:
                raise
            await sleep("work")
            raise OSError from error

    async def bare():
        try:
            raise OSError
        except:
            with nullcontext():
                await pause("cleanup")
            raise

    async def grouped():
        try:
            raise OSError
        except* OSError:
            await pause("cleanup")
            raise

    async def retrying():
        tries = 0
        while True:
            try:
                raise OSError
            except OSError:
                await pause("work")
                if (tries := tries + 1) == 2:
                    await pause("cleanup")
                    raise

    async def sample():
        for each in (named(again=False), bare(), grouped(), retrying()):
            with suppress(OSError, ExceptionGroup):
                await each

    seen = cleanup_at_each_pause(sample())
    assert len(seen) == 11
    assert seen == [(label, label == "cleanup") for label, _ in seen]


def test_a_timeouts_position_has_the_variables_of_the_loops_around_it():
    offsets = []

    def timeout():
        offsets.append(interpreter.running_offsets())

    async def sample():
        for _earlier in "x":
            await pause()
        timeout()
        await pause()
        for _name, _number in [("a", 1)]:
            await pause()
            timeout()
            for _inner in "y":
                await pause()

    seen, coroutine = [], sample()
    for _ in range(2):
        coroutine.send(None)
        coroutine.send(None)
        seen.append(interpreter.position_of(coroutine, offsets[-1]))
    coroutine.close()
    assert seen == [([(1, 2)], []), ([(2, 2)], ["a", 1])]


def test_a_running_stack_shows_cleanup_too():
    seen = []

    def look():
        seen.append(interpreter.is_cleaning_up(interpreter.stack_of(sys._getframe())[-4:]))

    @contextmanager
    def managed():
        yield
        look()

    def sample():
        try:
            with managed():
                look()
        finally:
            look()

    sample()
    assert seen == [False, True, True]


async def test_a_task_groups_exit_is_a_wait_for_its_tasks(blocked):
    children = []

    async def plain():
        async with asyncio.TaskGroup() as group:
            children.append(group.create_task(forever()))

    async def stacked():
        async with AsyncExitStack() as stack:
            group = await stack.enter_async_context(asyncio.TaskGroup())
            children.append(group.create_task(forever()))

    for parent in (plain, stacked):
        task = await blocked(parent())
        assert not interpreter.is_cleaning_up(interpreter.frames_of(task.get_coro()))
        assert interpreter.awaited_by(task) == children[-1:]


WAYS_TO_WAIT = {
    "await": lambda child: child,
    "gather": lambda child: asyncio.gather(child, asyncio.sleep(0)),
    "nested": lambda child: asyncio.gather(asyncio.shield(asyncio.gather(child))),
    "shield": asyncio.shield,
    "wait": lambda child: asyncio.wait([child], timeout=60),
    "wait_for": lambda child: asyncio.wait_for(child, 60),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
async def test_a_wait_for_tasks_shows_the_unfinished_ones(blocked, way):
    async def parent():
        await WAYS_TO_WAIT[way](child)

    child = await blocked(forever())
    assert interpreter.awaited_by(await blocked(parent())) == [child]


async def test_as_completed_waits_for_its_tasks(blocked):
    async def parent():
        for each in asyncio.as_completed([child]):
            await each

    child = await blocked(forever())
    assert interpreter.awaited_by(await blocked(parent())) == "its_tasks"


async def test_any_other_wait_shows_no_task(blocked):
    for other in (asyncio.sleep(60), asyncio.Queue().get(), forever()):
        [future] = interpreter.awaited_by(await blocked(other))
        assert not isinstance(future, asyncio.Task)
    assert interpreter.awaited_by(asyncio.current_task()) is None


@pytest.mark.parametrize("kind", [asyncio.Lock, asyncio.Semaphore, asyncio.BoundedSemaphore])
async def test_a_lock_shows_who_waits_for_it_and_who_is_inside(blocked, kind):
    async def use():
        async with lock:
            await forever()

    lock = kind()
    inside, outside = await blocked(use()), await blocked(use())
    assert interpreter.awaited_by(outside) is lock
    assert interpreter.is_inside(inside.get_coro(), lock)
    assert not interpreter.is_inside(inside.get_coro(), kind())


def test_a_local_thread_pool_or_future_counts_until_it_has_ended():
    def holds(value):
        return interpreter.holds_a_thread([sys._getframe()])

    class Lazy:
        @property
        def __class__(self):
            raise AssertionError("a lazy proxy was loaded")

    may_end = threading.Event()
    thread, pool, future = threading.Thread(target=may_end.wait), ThreadPoolExecutor(), Future()
    values = [thread, pool, future, [thread], {future}, {future: "its input"}]
    thread.start()
    before = [holds(each) for each in values]
    may_end.set()
    thread.join()
    pool.shutdown()
    future.set_result(None)
    assert all(before)
    assert not any(holds(each) for each in [*values, Lazy(), threading.current_thread()])


async def test_timeouts_and_sleeps_are_told_apart_by_their_callbacks(blocked, monkeypatch):
    loop, callbacks = asyncio.get_running_loop(), []
    call_at = loop.call_at

    def record(when, callback, *args, **options):
        callbacks.append(callback)
        return call_at(when, callback, *args, **options)

    async def limited():
        async with asyncio.timeout(60):
            await child

    async def completed():
        await next(iter(asyncio.as_completed([child], timeout=60)))

    child = await blocked(forever())
    monkeypatch.setattr(loop, "call_at", record)
    for each in (limited(), completed(), *(WAYS_TO_WAIT[w](child) for w in ("wait", "wait_for"))):
        await blocked(each)
    await blocked(asyncio.sleep(60))
    loop.call_later(60, print).cancel()
    assert [interpreter.is_timeout(each) for each in callbacks] == [True] * 4 + [False] * 2
    assert [interpreter.is_sleep(each) for each in callbacks] == [False] * 4 + [True, False]


def test_a_new_coroutine_shows_its_arguments_and_its_closure():
    async def greet(name, *, mark):
        return greeting + name + mark

    greeting = "hello"
    coroutine = greet("ann", mark="!")
    assert interpreter.arguments_of(coroutine) == ["ann", "!", "hello"]
    coroutine.close()
    assert interpreter.arguments_of(coroutine) == interpreter.arguments_of(object()) == []


async def test_a_task_factory_sees_what_as_completed_was_given():
    loop, seen = asyncio.get_running_loop(), []

    def wrap():  # The service asks from this depth.
        seen.append(interpreter.given_to_as_completed())

    def factory(loop, coroutine, **options):
        wrap()
        return asyncio.Task(coroutine, loop=loop, **options)

    given = [asyncio.sleep(0), asyncio.sleep(0)]
    loop.set_task_factory(factory)
    try:
        for each in asyncio.as_completed(given):
            await each
        await asyncio.gather(asyncio.sleep(0))
    finally:
        loop.set_task_factory(None)
    assert seen[0] is seen[1] is given and seen[2:] == [None]
