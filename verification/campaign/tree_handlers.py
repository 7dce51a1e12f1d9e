"""The handlers of trees. Each stretch of running is an attempt in the ledger, beside its facts."""

import asyncio
import uuid
from contextlib import contextmanager, suppress

from sluicegate import Context, TaskCancelled, TaskFailed
from verification.campaign.work import SIGNAL, Plan, Step


def declare(service, write, work):
    """`work` is the handler of a plain task, which follows a list of `Step`."""

    @contextmanager
    def stretch(ctx):
        write(ctx, "started")
        try:
            yield
        except asyncio.CancelledError:
            write(ctx, "waited" if ctx.stop_reason == "wait" else "interrupted")
            raise
        except Exception:
            write(ctx, "failed")
            raise
        write(ctx, "returned")

    def new_value(ctx):
        write(ctx, "step ran", value := uuid.uuid4().hex)
        return value

    async def add_undo(ctx, name):
        write(ctx, "registering", label := f"{ctx.id} {name}")
        await ctx.add_undo(name, undo, label)
        write(ctx, "registered", label)

    @service.task(retries=2, backoff=0.05)
    async def undo(label: str, ctx: Context):
        write(ctx, "undoing", label)
        return await work([Step(work=0.005, fails=ctx.id.endswith("0"))], ctx)  # One in 16 retries.

    @service.task(retries=1, backoff=0.05)
    def leaf(steps: list[Step], ctx: Context):
        step = steps[ctx.attempt - 1] if ctx.attempt <= len(steps) else Step()
        with stretch(ctx):
            write(ctx, "step returned", ctx.blocking.step("step", new_value, ctx))
            for _ in range(round(step.work / 0.01)):
                ctx.sleep(0.01)
                write(ctx, "alive")
            if step.fails:
                raise RuntimeError("as planned")
        return ctx.attempt

    @service.task
    async def tree(plan: Plan, ctx: Context):
        with stretch(ctx):
            await add_undo(ctx, "older")
            write(ctx, "step returned", await ctx.step("step", new_value, ctx))
            children = [
                await ctx.spawn(f"child-{number}", tree, each)
                for number, each in enumerate(plan.children)
            ]
            if plan.leaves:
                await ctx.map("leaves", leaf, plan.leaves)
            for child in children if plan.awaits_children else ():
                with suppress(TaskFailed, TaskCancelled):
                    await child.result()
            await add_undo(ctx, "newer")
            if plan.delay:
                await ctx.delay("delay", plan.delay)
            if plan.receives:
                await ctx.receive(SIGNAL)
            if plan.fails:
                raise RuntimeError("as planned")
        return ctx.attempt
