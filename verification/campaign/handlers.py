"""Plain handlers of every kind, which tell the ledger what they do. Any release can run them."""

import asyncio
import math
from contextlib import contextmanager

from sluicegate import Context, Service
from verification.campaign.ledger import write
from verification.campaign.work import GRACE, KILL_AFTER, LIMIT, NODE_TIMEOUT, TIMEOUT, Step

TICK = 0.02  # An attempt that is killed cannot say so, but it has shown how long it lived.
RETRIED = {"retries": 2, "backoff": 0.05}


def create_service(**for_processes):
    service = Service(
        concurrency=40, processes=2, node_timeout=NODE_TIMEOUT, kill_after=KILL_AFTER, grace=GRACE
    )
    in_process = {"process": True, **for_processes, **RETRIED}
    service.task(name="coroutine", **RETRIED)(in_coroutine)
    service.task(name="coroutine-timed", timeout=TIMEOUT, **RETRIED)(in_coroutine)
    service.task(name="thread", **RETRIED)(blocking)
    service.task(name="thread-timed", timeout=TIMEOUT, **RETRIED)(blocking)
    service.task(name="process", **in_process)(blocking)
    service.task(name="process-timed", timeout=TIMEOUT, **in_process)(blocking)
    service.task(name="once", rerun=False)(in_coroutine)
    service.task(name="limited", limit=LIMIT, **RETRIED)(in_coroutine)
    return service


async def in_coroutine(steps: list[Step], ctx: Context):
    step = _step(steps, ctx)
    write(ctx, "started")
    try:
        try:
            for pause in _ticks(ctx, step.work):
                await asyncio.sleep(pause)
        except asyncio.CancelledError:
            if not step.stubborn:
                raise
        finally:
            with _cleaning_up(ctx):
                for pause in _cleanup_ticks(ctx, step):
                    await asyncio.sleep(pause)
    except asyncio.CancelledError:
        write(ctx, "interrupted")
        raise
    return _conclude(step, ctx)


def blocking(steps: list[Step], ctx: Context):
    step = _step(steps, ctx)
    try:  # In a process, the interruption can come between any two lines.
        write(ctx, "started")
        try:
            for pause in _ticks(ctx, step.work):
                ctx.sleep(pause)
        except asyncio.CancelledError:
            if not step.stubborn:
                raise
        finally:
            with _cleaning_up(ctx):
                for pause in _cleanup_ticks(ctx, step):
                    ctx.sleep(pause)
        return _conclude(step, ctx)
    except asyncio.CancelledError:
        write(ctx, "interrupted")
        raise


@contextmanager
def _cleaning_up(ctx):
    if not hasattr(ctx, "shield"):  # The release of format 1 has none.
        yield
        return
    with ctx.shield():
        write(ctx, "cleaning")
        if ctx.stop_reason == "lost":
            write(ctx, "lost", "")
        yield
        write(ctx, "cleaned")


def _step(steps, ctx):
    return steps[ctx.attempt - 1] if ctx.attempt <= len(steps) else Step()


def _ticks(ctx, seconds):
    count = math.ceil(seconds / TICK)
    for done in range(count):
        yield seconds / count
        write(ctx, "alive")
        ctx.progress(done / count)


def _cleanup_ticks(ctx, step):
    while step.cleans_until_stopped and not ctx.cancelled:
        yield from _ticks(ctx, TICK)
    yield from _ticks(ctx, step.cleanup)


def _conclude(step, ctx):
    write(ctx, "failed" if step.fails else "returned")
    if step.fails:
        raise RuntimeError("as planned")
    return ctx.attempt
