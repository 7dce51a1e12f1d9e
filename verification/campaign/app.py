"""The service that each node serves: handlers of every kind, which tell the ledger what they do."""

import asyncio
import math
import os
from contextlib import contextmanager

from sluicegate import Context, Service
from verification.campaign import ledger, tree_handlers
from verification.campaign.work import GRACE, KILL_AFTER, LIMIT, NODE_TIMEOUT, TIMEOUT, Step

TICK = 0.02  # An attempt that is killed cannot say so, but it has shown how long it lived.

write = ledger.Writer(os.environ["CAMPAIGN_LEDGER"], os.environ["CAMPAIGN_NODE"]).write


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
    with ctx.shield():
        write(ctx, "cleaning")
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


service = Service(
    concurrency=40, processes=2, node_timeout=NODE_TIMEOUT, kill_after=KILL_AFTER, grace=GRACE
)
retried = {"retries": 2, "backoff": 0.05}
service.task(name="coroutine", **retried)(in_coroutine)
service.task(name="coroutine-timed", timeout=TIMEOUT, **retried)(in_coroutine)
service.task(name="thread", **retried)(blocking)
service.task(name="thread-timed", timeout=TIMEOUT, **retried)(blocking)
service.task(name="process", process=True, **retried)(blocking)
service.task(name="process-timed", process=True, timeout=TIMEOUT, **retried)(blocking)
service.task(name="once", rerun=False)(in_coroutine)
service.task(name="limited", limit=LIMIT, **retried)(in_coroutine)
tree_handlers.declare(service, write, in_coroutine)

if bug := os.environ.get("CAMPAIGN_BUG"):
    from verification.campaign.bugs import BUGS

    BUGS[bug]()
