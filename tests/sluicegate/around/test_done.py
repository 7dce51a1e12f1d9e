"""`Hooks.done` sees every final ending."""

import asyncio
import os
import sys
import threading

from sluicegate import Context, Hooks, Service, TaskRequest
from sluicegate.ownership import hook_calls
from tests.support.servers import Process


class Done(Hooks):
    def __init__(self):
        self.tasks = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def done(self, task):
        self._loop.call_soon_threadsafe(self.tasks.put_nowait, task)

    async def next(self, count):
        return [await self.tasks.get() for _ in range(count)]


def create_service(address, hook, **settings):
    service = Service(address, hooks=[hook] if hook else [], **settings)

    @service.task
    async def echo(text: str = "") -> str:
        return text

    @service.task(retries=1, backoff=0)
    async def order(ctx: Context) -> None:
        await ctx.add_undo("refund", echo, "refund")
        raise ValueError("declined")

    return service


async def test_done_sees_each_kind_of_final_ending_once_and_no_other(address):
    async with create_service(address, hook := Done()) as service:
        await service.submit("echo", "hi", id="succeeds")
        await service.submit("order", id="fails")
        await service.submit("echo", id="cancelled", delay=600)
        await service.cancel("cancelled")
        await service.submit("echo", id="superseded", key="k", debounce=600)
        await service.submit("echo", id="holder", key="k", debounce=600)
        await service.submit("echo", id="expires", key="k", expires=0.001)
        seen = {task.id: task for task in await hook.next(6)}
        assert seen == {id: await service.get(id) for id in seen}
    [undo] = [task for task in seen.values() if task.is_undo]
    assert {id: (task.state, task.error and task.error.type) for id, task in seen.items()} == {
        "succeeds": ("Succeeded", None),
        "fails": ("Failed", "ValueError"),
        undo.id: ("Succeeded", None),
        "cancelled": ("Cancelled", None),
        "superseded": ("Cancelled", "Superseded"),
        "expires": ("Failed", "Expired"),
    }
    assert (seen["fails"].undo, seen["fails"].attempt, hook.tasks.qsize()) == ("finished", 2, 0)


async def test_done_sees_endings_from_while_no_node_ran_though_they_were_retried_or_deleted(
    address,
):
    service = create_service(address, hook := Done(), concurrency=0)
    async with service:
        await service.submit_many([TaskRequest("echo", id, id=id) for id in ("retried", "deleted")])
    async with create_service(address, None).connect() as script:
        await script.cancel_many(kind="echo")
        await script.retry("retried")
        await script.delete_many(state="Cancelled")
    async with service:
        seen = [(task.input, task.state) for task in await hook.next(2)]
    assert seen == [("retried", "Cancelled"), ("deleted", "Cancelled")]


async def test_a_stop_waits_for_the_calls_that_are_due_and_a_failing_hook_harms_none(
    address, caplog
):
    class Fails(Hooks):
        def done(self, task):
            calls.append((task.id, threading.current_thread() is threading.main_thread()))
            raise SystemExit

    calls = []
    async with create_service(address, Fails()) as service:
        await service.submit_many([TaskRequest("echo", id=str(n)) for n in range(250)])
        await service.poll(until_idle=True)
    async with service:
        pass
    assert sorted(calls) == sorted((str(n), False) for n in range(250))
    assert "Fails.done failed for '0'" in caplog.text


async def test_a_poll_until_idle_waits_for_the_calls_and_for_what_they_submit(address):
    class Follows(Hooks):
        def done(self, task):
            if task.input:
                service.blocking.submit("echo", task.input[1:])

    async with create_service(address, Follows()) as service:
        await service.submit("echo", "abc")
        await service.poll(until_idle=True)
        assert await service.count(state="Succeeded") == 4


async def test_a_stop_that_runs_out_of_patience_hands_on_only_the_unfinished_calls(
    address, monkeypatch
):
    class Stalls(Hooks):
        def done(self, task):
            calls.append(task.id)
            if task.id == "b":
                threads.append(threading.current_thread())
                entered.set()
                release.wait(60)

    calls, threads, entered, release = [], [], threading.Event(), threading.Event()
    async with create_service(address, Stalls(), concurrency=0) as service:
        await service.submit_many([TaskRequest("echo", id=id) for id in "abc"])
        await service.cancel_many(kind="echo")
        await service.poll()
        assert await asyncio.to_thread(entered.wait, 60)
        monkeypatch.setattr(hook_calls, "STOP_PATIENCE", 0)
    release.set()
    await asyncio.to_thread(threads[0].join)
    async with create_service(address, hook := Done()):
        handed_on = [task.id for task in await hook.next(2)]
    assert (calls, handed_on) == (["a", "b"], ["b", "c"])


class Dies(Hooks):
    def done(self, task):
        if task.id == "t":
            os._exit(9)


async def die_in_the_hook(address):
    hook_calls.SECONDS_PER_BATCH = 0  # Every call is then a slow one.
    async with create_service(address, Dies(), node_timeout=0.5) as service:
        await service.submit_many([TaskRequest("echo", id=id) for id in "sty"])
        await asyncio.Event().wait()


async def test_a_crash_repeats_the_call_that_it_cut_short_and_no_slow_one_before_it(address):
    with Process(__file__, address) as node:
        assert await asyncio.to_thread(node.wait) == 9, node.output
    async with create_service(address, hook := Done(), node_timeout=0.5):
        seen = {(task.id, task.state) for task in await hook.next(2)}
    assert seen == {("t", "Succeeded"), ("y", "Succeeded")}


async def test_nothing_is_kept_with_no_hook(address):
    async with create_service(address, None) as service:
        await service.result(await service.submit("echo"))
    async with create_service(address, hook := Done()) as service:
        await service.submit("echo", id="later")
        assert [task.id for task in await hook.next(1)] == ["later"]


if __name__ == "__main__":
    asyncio.run(die_in_the_hook(sys.argv[1]))
