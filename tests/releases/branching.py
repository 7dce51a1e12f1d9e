"""Handlers with several branches, which every release from format 2 on can run."""

import asyncio
import os

from sluicegate import Context
from tests.releases.app import create_service

service = create_service()


async def ask(ctx, who):
    return [await ctx.step(f"ask-{who}", os.getpid), await ctx.receive(who)]


@service.task
async def both(ctx: Context):
    return await asyncio.gather(ask(ctx, "buyer"), ask(ctx, "seller"))


@service.task
async def both_in_time(seconds: float, ctx: Context):
    try:
        async with asyncio.timeout(seconds):
            return await asyncio.gather(ask(ctx, "buyer"), ask(ctx, "seller"))
    except TimeoutError:
        return "too late"
