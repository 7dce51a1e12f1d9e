"""Services that every release can run, as they use only what the first one offered."""

import asyncio
import os
import time

from sluicegate import Context, Service

CLOCK_VARIABLE = "CLOCK_IS_BEHIND_BY"


def clock():
    return time.time() - float(os.environ.get(CLOCK_VARIABLE, 0))


async def echo(value):
    return value


async def pid(value):
    return os.getpid()


async def fail(value, ctx: Context):
    ctx.progress(0.25, "nearly")
    raise ValueError(f"attempt {ctx.attempt} failed")


async def hold(value, ctx: Context):
    """Its first attempt never ends, and neither does that attempt's cleanup."""
    if ctx.attempt == 1:
        try:
            ctx.progress(0.5, "held")
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()
    return ctx.attempt


def create_service(store=":memory:", **settings):
    # No lease runs out by accident, however busy the machine is.
    service = Service(store, node_timeout=120, **settings)
    if CLOCK_VARIABLE in os.environ:
        service.configure(clock=clock)
    for handler in (echo, pid, fail, hold):
        service.task(handler)
    service.task(name="confirm")(echo)
    service.task(name="fail_twice", retries=1, backoff=0)(fail)
    service.task(name="back_off", retries=1, backoff=3600)(fail)
    service.task(name="rated", rate=(2, 3600))(echo)
    service.task(name="once", rerun=False)(hold)
    service.task(name="limited", limit=1)(hold)
    return service


service = create_service()
scheduled = create_service()


@scheduled.schedule(every=6 * 86_400, catch_up=6 * 86_400)
@scheduled.task
async def tick(ctx: Context):
    return await hold(None, ctx)


# Only releases from format 2 on can run these.
trees = create_service()
branching = create_service()


@trees.task
async def branch(does: str, ctx: Context):
    first_run_by = await ctx.step("pid", os.getpid)
    if does == "sleep":
        await ctx.delay("rest", 86_400)
    return [first_run_by, await ctx.receive("go")]


@trees.task
async def root(does: list[str], ctx: Context):
    await ctx.add_undo("undo", pid, "undone")
    await ctx.emit("begun")
    return await ctx.map("branches", branch, does)


async def ask(ctx, who):
    return [await ctx.step(f"ask-{who}", os.getpid), await ctx.receive(who)]


@branching.task
async def both(ctx: Context):
    return await asyncio.gather(ask(ctx, "buyer"), ask(ctx, "seller"))


@branching.task
async def both_in_time(seconds: float, ctx: Context):
    try:
        async with asyncio.timeout(seconds):
            return await asyncio.gather(ask(ctx, "buyer"), ask(ctx, "seller"))
    except TimeoutError:
        return "too late"
