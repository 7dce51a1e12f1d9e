"""What an attempt keeps of its handler's log records."""

import asyncio
import logging
import os

import msgspec
import pytest

from sluicegate import Context, Service
from tests.support.trees import run

log = logging.getLogger("attempt_logs")
log.setLevel(logging.INFO)
apart = logging.Logger("apart")  # Its records reach neither the root's handlers nor pytest's.
apart.addHandler(logging.NullHandler())


class Unprintable:
    def __str__(self):
        raise RuntimeError


def blocking(ending: str) -> None:
    rows = [1]
    log.debug("below the level")
    apart.info("rows %s", rows)
    rows.append(2)
    log.warning("nul \0, half \ud800")
    apart.info("%s", Unprintable())
    try:
        raise KeyError("key")
    except KeyError:
        log.exception("caught")
    if ending == "dies":
        os._exit(1)
    if ending == "fails":
        apart.info("last")
        raise ValueError


async def coroutine(ending: str) -> None:
    await asyncio.to_thread(blocking, ending)


@pytest.fixture
def service(address):
    return Service(address, grace=0)


async def messages(service, task):
    return [[entry.message for entry in each.logs] for each in await service.attempts(task.id)]


@pytest.mark.parametrize("way", ["coroutine", "thread", "process"])
async def test_only_an_unsuccessful_attempt_keeps_its_records(service, way):
    function = coroutine if way == "coroutine" else blocking
    service.task(function, name="job", process=way == "process")
    async with service:
        assert await messages(service, await run(service, "job", "succeeds")) == [[]]
        [attempt] = await service.attempts((await run(service, "job", "fails")).id)
        rows, odd, unprintable, caught, last = attempt.logs
        assert (rows.level, rows.logger, rows.message) == ("INFO", apart.name, "rows [1]")
        assert odd.message == "nul \0, half \\ud800"
        assert unprintable.message == "%s <formatting raised RuntimeError>"
        assert caught.message.startswith("caught\nTraceback")
        assert caught.message.endswith("KeyError: 'key'")
        assert last.message == "last"
        if way == "process":
            [before_death] = await messages(service, await run(service, "job", "dies"))
            assert before_death == [each.message for each in attempt.logs[:-1]]


async def test_the_newest_records_are_kept_within_the_limits(service):
    @service.task
    async def job(width: int) -> None:
        for number in range(250):
            apart.info("%s%d", "\0" * width, number)
            await asyncio.sleep(0)  # The other task logs in between.
        raise ValueError

    async with service:
        short, long = await asyncio.gather(run(service, job, 0), run(service, job, 1000))
        assert await messages(service, short) == [list(map(str, range(50, 250)))]
        [attempt] = await service.attempts(long.id)
        assert 58_000 < len(msgspec.json.encode(attempt.logs)) <= 65_536
        assert attempt.logs[-1].message.endswith("\0" + "249")


async def test_an_attempt_that_waited_keeps_its_last_run_as_the_app_redacted_it(service):
    def redact(record):
        record.args = ("***",) * len(record.args)
        return True

    @service.task(retries=1, backoff=0)
    async def job(ctx: Context) -> None:
        await ctx.step("early", apart.info, "in a step")
        await ctx.delay("pause", 0.05)
        apart.info("token %s", "secret")
        raise ValueError

    service.configure(linger=0)
    apart.addFilter(redact)
    try:
        async with service:
            assert await messages(service, await run(service, job)) == [["token ***"]] * 2
    finally:
        apart.removeFilter(redact)


async def test_a_failure_is_logged_on_one_plain_line(service, caplog):
    @service.task
    async def job() -> None:
        raise ValueError('no "x"\nERROR forged \x1b[2J')

    async with service:
        await run(service, job, id="t")
    [line] = [each.splitlines()[0] for each in caplog.messages if "failed" in each]
    assert line == r"""job 't' failed attempt 1: ValueError: no "x"\nERROR forged \x1b[2J"""
