"""Cancels, timeouts and shutdowns, for a coroutine, a thread and a process alike."""

import asyncio
import os
from asyncio import to_thread
from contextlib import suppress

import pytest

from sluicegate import Context, Progress, Service, TaskNotFound
from tests.support import gated
from tests.support.gates import Gate, Switchboard, next_commit, until

every_kind = pytest.mark.parametrize("kind", gated.KINDS)


@pytest.fixture
def board():
    with Switchboard() as board:
        yield board


async def start(service, board, kind, task_id="x"):
    await service.submit(kind, board.port, id=task_id)
    return await to_thread(board.answer)


async def outcomes(service, task_id="x"):
    return [(each.outcome, each.cleanup) for each in await service.attempts(task_id)]


@every_kind
async def test_a_task_reports_progress_and_succeeds(board, kind):
    async with gated.create_service() as service:
        line = await start(service, board, kind)
        assert (line.attempt, line.pid == os.getpid()) == (1, kind != "process")
        running = await until(service, "x", progress=Progress(0.5, "held"))
        assert (running.state, running.cleanup) == ("Running", None)
        await to_thread(line.finish)
        task = await service.wait("x")
        assert (task.state, task.result, task.cleanup) == ("Succeeded", "done", "finished")


@every_kind
async def test_a_task_cancelled_before_its_start_never_runs(board, kind):
    async with gated.create_service(concurrency=1) as service:
        blocker = await start(service, board, "coroutine", "blocker")
        await service.submit(kind, board.port, id="x")
        task = await service.cancel("x")
        assert (task.state, task.cleanup, task.attempt) == ("Cancelled", "not_started", 0)
        await to_thread(blocker.finish)
        await service.wait((await service.submit("echo", "later")).task.id)
        assert not board.has_caller()


@every_kind
async def test_a_cancel_answers_after_the_cleanup_which_a_second_does_not_interrupt(board, kind):
    async with gated.create_service(kill_after=60) as service:
        line = await start(service, board, kind)
        first = asyncio.create_task(service.cancel("x"))
        assert await to_thread(line.hear) == "cleaning"
        second = await service.cancel("x", wait=0)
        assert (second.state, second.cleanup, first.done()) == ("Cancelling", None, False)
        line.say("go")
        task = await first
        assert (task.state, task.cleanup, task.error) == ("Cancelled", "finished", None)
        assert await service.cancel("x") == task


@every_kind
async def test_cleanup_that_raises_is_recorded_and_never_retried(board, kind):
    async with gated.create_service(handler_options={"retries": 3, "backoff": 0}) as service:
        line = await start(service, board, kind)
        await service.cancel("x", wait=0)
        assert await to_thread(line.hear) == "cleaning"
        line.say("raise")
        task = await service.wait("x")
        assert (task.state, task.error.type, task.attempt) == ("Cancelled", "ValueError", 1)


async def test_a_blocked_thread_holds_its_worker_and_its_result_stands(board):
    async with gated.create_service(concurrency=1) as service:
        line = await start(service, board, "deaf")
        await service.submit("echo", "next", id="next")
        assert (await service.cancel("x", wait=0)).state == "Cancelling"
        await next_commit(service)
        assert (await service.get("next")).waiting.reason == "worker"
        cancelling = asyncio.create_task(service.cancel("x"))
        await to_thread(line.finish)
        task = await cancelling
        assert (task.state, task.result) == ("Succeeded", "done")
        assert (await service.wait("next")).result == "next"


async def test_a_cancel_wakes_a_sleeping_thread():
    service = Service(":memory:")

    @service.task
    def sleeper(ctx: Context):
        ctx.progress(0)
        ctx.sleep(600)

    async with service:
        await service.submit(sleeper, id="x")
        await until(service, "x", progress=Progress(0))
        assert (await service.cancel("x")).cleanup == "finished"


@every_kind
async def test_a_timeout_fails_the_attempt_only_after_its_cleanup(board, kind):
    options = {"timeout": 600, "retries": 1, "backoff": 0}
    async with gated.create_service(handler_options=options, kill_after=60) as service:
        await service.submit(kind, board.port, id="x")
        for attempt in (1, 2):
            line = await to_thread(board.answer)
            [run] = service._node.dispatcher._runs.values()
            run.interrupt("timeout")
            assert await to_thread(line.hear) == "cleaning"
            task = await service.get("x")
            assert (task.state, task.attempt, line.attempt) == ("Running", attempt, attempt)
            line.say("go")
        task = await service.wait("x")
        assert (task.state, task.error.type) == ("Failed", "Timeout")
        assert await outcomes(service) == [("timeout", "finished")] * 2


async def sleep_async(ctx: Context):
    await asyncio.sleep(600)


def sleep_blocking(ctx: Context):
    ctx.sleep(600)


@pytest.mark.parametrize(
    ("handler", "process"), [(sleep_async, False), (sleep_blocking, False), (sleep_blocking, True)]
)
async def test_a_timeout_fires(handler, process):
    service = Service(":memory:")
    service.task(timeout=0.01, process=process)(handler)
    async with service:
        await service.submit(handler, id="x")
        task = await service.wait("x")
    assert (task.state, task.error.message) == ("Failed", "the attempt ran for more than 0.01 s")


@every_kind
@pytest.mark.parametrize(("word", "error"), [("raise", "ValueError"), ("exit", "SystemExit")])
async def test_a_failure_touches_no_other_task_and_the_worker_lives(board, kind, word, error):
    async with gated.create_service(concurrency=2) as service:
        bystander = await start(service, board, "coroutine", "bystander")
        line = await start(service, board, kind)
        line.say(word)
        await to_thread(line.finish_cleanup)
        assert (await service.wait("x")).error.type == error
        assert "in _obey" in (await service.attempts("x"))[0].traceback

        successor = await start(service, board, kind, "successor")
        assert successor.pid == line.pid
        for each, task_id in [(successor, "successor"), (bystander, "bystander")]:
            await to_thread(each.finish)
            assert (await service.wait(task_id)).state == "Succeeded"


@every_kind
async def test_shutdown_cleans_up_and_gives_back_without_using_a_retry(board, kind, address):
    service = gated.create_service(address, grace=0, kill_after=60)
    async with service:
        line = await start(service, board, kind)
        cleanup = asyncio.create_task(to_thread(line.finish_cleanup))
    await cleanup

    async with gated.create_service(address, concurrency=0) as observer:
        task = await observer.get("x")
        assert (task.state, task.error, task.waiting.reason) == ("Queued", None, "node")
        assert await outcomes(observer) == [("shutdown", "finished")]
    async with service:
        await to_thread((await to_thread(board.answer)).finish)
        assert (await service.wait("x")).attempt == 2


async def test_a_process_that_will_not_stop_is_killed_with_what_it_started(board):
    async with gated.create_service(kill_after=0.05, handler_options={"retries": 3}) as service:
        line = await start(service, board, "process")
        line.say("spawn")
        assert await to_thread(line.hear) == "spawned"
        task = await service.cancel("x")
        assert (task.state, task.cleanup) == ("Cancelled", "killed")
        while await to_thread(line.hear):  # until the subprocess has gone too
            pass
        with pytest.raises(ProcessLookupError):
            os.kill(line.pid, 0)


async def test_a_segfault_fails_only_its_own_task(board):
    async with gated.create_service(processes=2) as service:
        bystander = await start(service, board, "process", "bystander")
        (await start(service, board, "process")).say("segfault")
        task = await service.wait("x")
        assert (task.state, task.cleanup, task.error.type) == ("Failed", "unknown", "ProcessDied")
        assert "Segmentation fault" in task.error.message
        await to_thread(bystander.finish)
        assert (await service.wait("bystander")).state == "Succeeded"


async def test_a_task_that_waits_for_a_process_holds_no_worker(board):
    async with gated.create_service(processes=1, concurrency=2) as service:
        first = await start(service, board, "process")
        await service.submit("process", board.port, id="second")
        await service.wait((await service.submit("echo", "meanwhile")).task.id)
        assert (await service.get("second")).state == "Queued"
        await to_thread(first.finish)
        second = await to_thread(board.answer)
        assert second.pid == first.pid
        await to_thread(second.finish)


async def test_a_cancel_while_the_process_starts_means_that_it_never_ran(board):
    async with gated.create_service() as service:
        await service.submit("process", board.port, id="x")
        [run] = service._node.dispatcher._runs.values()
        while run._job is None:
            await asyncio.sleep(0)
        run.interrupt("cancelled")
        service._node.dispatcher.is_claiming = False
        task = await service.cancel("x")
        assert (task.state, task.cleanup, board.has_caller()) == ("Cancelled", "not_started", False)


async def test_no_handler_starts_or_runs_after_its_cancel_has_answered(address):
    service, running, answered, late = Service(address), set(), set(), []

    @service.task
    async def work(ctx: Context):
        running.add(ctx.id)
        late.extend({ctx.id} & answered)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            running.remove(ctx.id)

    async def submit_and_cancel(number):
        task_id = str(number)
        submitting = asyncio.create_task(service.submit(work, id=task_id))
        for _ in range(number % 7):
            await asyncio.sleep(0)
        if number % 2:
            await submitting
        while True:
            with suppress(TaskNotFound):
                task = await service.cancel(task_id)
                break
        answered.add(task_id)
        late.extend({task_id} & running)
        await submitting
        return task.state, task.cleanup

    async with service:
        endings = set()
        for first in range(0, 500, 10):
            endings.update(await asyncio.gather(*map(submit_and_cancel, range(first, first + 10))))
    assert late == []
    assert endings == {("Cancelled", "not_started"), ("Cancelled", "finished")}


async def test_finishing_and_cancelling_at_once_leaves_one_final_state(address):
    service, gates = Service(address), {str(n): Gate() for n in range(500)}

    @service.task
    async def work(ctx: Context):
        await gates[ctx.id].hold()

    async def race(task_id):
        await service.submit(work, id=task_id)
        await gates[task_id].reached()
        cancelling = asyncio.create_task(service.cancel(task_id))
        for _ in range(int(task_id) % 3):
            await next_commit(service)
        gates[task_id].open()
        return await cancelling

    async with service:
        answers = await asyncio.gather(*map(race, gates))
        assert [await service.get(task.id) for task in answers] == answers
    assert {task.state for task in answers} == {"Succeeded", "Cancelled"}
