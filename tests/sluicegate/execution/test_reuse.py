"""Reused threads and processes: what they carry over, how they find handlers, and their logs."""

import asyncio
import contextvars
import decimal
import functools
import io
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from asyncio import to_thread
from contextlib import closing

import psutil
import pytest

from sluicegate import Context, Service
from tests.support.gates import Switchboard
from tests.support.running import declare, everywhere, run
from tests.support.trees import waiting

tenant = contextvars.ContextVar("tenant", default=None)
set_on_import = contextvars.ContextVar("set_on_import", default=False)
set_on_import.set(True)


async def results(service, *kinds):
    async with service:
        return [await service.result(await service.submit(kind)) for kind in kinds]


def swap_tenant():
    found = [tenant.get(), decimal.getcontext().prec]
    tenant.set("first")
    decimal.getcontext().prec = 3
    return found


@everywhere
async def test_a_task_sees_no_context_variable_of_the_one_before(place):
    service = Service(":memory:")
    declare(service, swap_tenant, place)
    assert await results(service, "work", "work") == [[None, 28]] * 2


async def test_tasks_that_run_one_at_a_time_share_a_thread_but_not_its_event_loop():
    service, local, made = Service(":memory:"), threading.local(), []

    @service.task
    def work():
        if not hasattr(local, "connection"):
            local.connection = made.append("connection")
        with pytest.raises(RuntimeError, match="no current event loop"):
            asyncio.get_event_loop()
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        loop.close()

    await results(service, *["work"] * 40)
    assert made == ["connection"]


def blocked_signals():
    return sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


async def test_a_thread_that_started_a_worker_blocks_no_signal_afterwards():
    service = Service(":memory:")
    declare(service, blocked_signals, "process", name="process")
    declare(service, blocked_signals, "thread", name="thread")
    assert await results(service, "process", "thread") == [[], []]


def look():
    os.umask(umask := os.umask(0))
    handlers = [signal.getsignal(each) for each in (signal.SIGUSR1, signal.SIGALRM)]
    return [
        os.getpid(),
        set_on_import.get(),
        os.getcwd(),
        dict(os.environ),
        umask,
        repr(handlers),
        blocked_signals(),
        signal.getitimer(signal.ITIMER_REAL),
        sys.stdout is sys.__stdout__,
        os.nice(0),
    ]


def meddle():
    os.chdir("/")
    os.environ["TENANT"] = "first"
    del os.environ["PATH"]
    os.umask(0o777)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, print)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.alarm(600)
    sys.stdout = io.StringIO()


def lower_priority():
    os.nice(1)


async def test_each_task_starts_with_the_process_as_it_was_set_up():
    service = Service(":memory:")
    for function in (look, meddle, lower_priority):
        service.task(process=True)(function)
    before, _, after, _, anew = await results(service, look, meddle, look, lower_priority, look)
    assert before[1] is True and after == before
    assert anew[0] != before[0] and anew[-1] == before[-1]


def use_and_close_the_loop():
    with warnings.catch_warnings(action="ignore"), closing(asyncio.get_event_loop()) as loop:
        return loop.run_until_complete(asyncio.sleep(0, "ran"))


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="get_event_loop no longer makes a loop")
async def test_a_process_task_does_not_find_the_loop_that_the_one_before_closed():
    service = Service(":memory:")
    declare(service, use_and_close_the_loop, "process")
    assert await results(service, "work", "work") == ["ran", "ran"]


def pipeline(port: int, swallow: bool):
    with socket.create_connection(("127.0.0.1", port)) as line:
        try:
            script = "sh -c 'trap \"\" TERM; echo 0 $$; exec sleep 600' | cat"
            subprocess.run(script, shell=True, stdout=line)
        except asyncio.CancelledError:
            if not swallow:
                raise


@pytest.mark.parametrize(("swallow", "state"), [(False, "Cancelled"), (True, "Succeeded")])
async def test_nothing_that_an_interrupted_attempt_started_survives_it(swallow, state):
    service = Service(":memory:", kill_after=60)
    service.task(process=True)(pipeline)
    with Switchboard() as board:
        async with service:
            await service.submit(pipeline, {"port": board.port, "swallow": swallow}, id="x")
            command = psutil.Process((await to_thread(board.answer)).pid)
            task = await service.cancel("x")
            assert (task.state, task.cleanup) == (state, "finished")
            with pytest.raises(psutil.NoSuchProcess):
                if command.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(command.pid)


def with_wraps(function):
    return functools.wraps(function)(lambda: f"outer {function()}")


def without_wraps(function):
    return lambda: f"outer {function()}"


class AsObject:
    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function


decorated = Service(":memory:")


@with_wraps
@decorated.task(process=True)
def under_wraps():
    return "inner"


@without_wraps
@decorated.task(process=True)
def under_a_closure():
    return "inner"


@AsObject
@functools.cache
@decorated.task(process=True)
def under_objects():
    return "inner"


@(lambda function: None)
@decorated.task(process=True)
def under_nothing():
    return "inner"


@with_wraps
@decorated.task(process=True)
@with_wraps
def between_two():
    return "inner"


async def test_a_process_runs_what_was_declared_whatever_decorates_it_afterwards():
    assert await results(decorated, *decorated.kinds) == [*["inner"] * 4, "outer inner"]


def log_oddly():
    log = logging.getLogger("mine")
    log.info("%s", "plain", extra={"lock": threading.Lock(), "order": {"id": [7]}})
    log.debug("below the level")
    try:
        raise KeyError("caught")
    except KeyError:
        log.exception("with a traceback")
    log.propagate = False
    log.warning("past no handler")


async def test_a_workers_records_reach_the_services_handlers_with_their_labels(caplog):
    caplog.set_level(logging.INFO, "mine")
    task, _ = await run(log_oddly, "process")
    first, _, last = caplog.records
    assert last.getMessage() == "past no handler"
    assert (first.getMessage(), first.order, first.sluicegate_id) == ("plain", {"id": [7]}, task.id)
    assert "KeyError: 'caught'" in caplog.text


def log_to_own_file(path: str):
    logging.getLogger("mine").addHandler(logging.FileHandler(path))
    logging.getLogger("mine").warning("once")


async def test_a_logger_with_handlers_in_the_worker_is_not_written_twice(tmp_path, caplog):
    path, log = tmp_path / "log", logging.getLogger("mine")
    log.addHandler(handler := logging.FileHandler(path))
    try:
        await run(log_to_own_file, "process", str(path))
    finally:
        log.removeHandler(handler)
        handler.close()
    assert (path.read_text(), caplog.messages) == ("once\n", ["once"])


def log_without_end(ctx: Context):
    while True:
        logging.getLogger("mine").warning("x" * 200_000)


async def test_an_interruption_never_tears_a_message():
    log, logged = logging.getLogger("mine"), threading.Event()
    service = Service(":memory:", kill_after=60)
    service.task(process=True)(log_without_end)
    log.addFilter(note := lambda record: logged.set())
    try:
        async with service:
            await service.submit(log_without_end, id="x")
            await to_thread(logged.wait)
            task = await service.cancel("x")
    finally:
        log.removeFilter(note)
    assert (task.state, task.cleanup, task.error) == ("Cancelled", "finished", None)


hoard = []


def leak(megabytes: int) -> int:
    hoard.append(b"x" * megabytes * 10**6)
    return os.getpid()


async def test_a_process_is_replaced_between_tasks_at_either_limit():
    service = Service(":memory:", max_tasks_per_process=3, max_process_memory="200 MB")
    service.task(leak, process=True)
    async with service:
        pids = [await service.result(await service.submit(leak, mb)) for mb in (0, 200, 0, 0, 0)]
        assert pids == [pids[0]] * 2 + [pids[2]] * 3 and pids[0] != pids[2]
        assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("given", "size"),
    [(10**9, 10**9), ("512mb", 512 * 10**6), (" 1.5 GiB", 3 * 2**29), ("2000000", 2 * 10**6)],
)
def test_a_size_of_memory_is_read_as_people_write_it(given, size):
    assert Service(max_process_memory=given).settings.max_process_memory == size


@pytest.mark.parametrize("given", [512, "512", "lots", "-1GB", True])
def test_a_size_of_memory_with_no_clear_meaning_is_refused(given):
    with pytest.raises(ValueError, match="with a unit as in '512MB'"):
        Service(max_process_memory=given)


def wait_leaving(ctx: Context, what: str) -> list[int]:
    first = ctx.blocking.step("pid", os.getpid)
    if first == os.getpid() and what == "subprocess":
        hoard.append(subprocess.Popen(["sleep", "600"]))
    if first == os.getpid() and what == "thread":
        threading.Thread(target=threading.Event().wait).start()
    ctx.blocking.receive("go")
    return [first, os.getpid()]


async def test_a_wait_keeps_its_process_unless_it_leaves_work_running():
    service, is_kept = Service(":memory:"), {}
    service.configure(linger=0)
    service.task(wait_leaving, process=True)
    async with service:
        for what in ("nothing", "subprocess", "thread"):
            await service.submit(wait_leaving, what, id=what)
            await waiting(service, what, "signal")
            await service.signal(what, "go")
            before, after = await service.result(what)
            is_kept[what] = before == after
    assert is_kept == {"nothing": True, "subprocess": False, "thread": False}


def configure_logging(path: str) -> None:
    logging.basicConfig(filename=path, format="own %(message)s")
    logging.warning("written")


async def test_a_task_in_a_process_may_call_basic_config(tmp_path):
    service = Service(":memory:")
    service.task(configure_logging, process=True)
    async with service:
        await service.result(await service.submit(configure_logging, str(tmp_path / "log")))
    assert (tmp_path / "log").read_text() == "own written\n"
