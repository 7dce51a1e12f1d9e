"""The handlers of trees. Each stretch of running is an attempt in the ledger, beside its facts."""

import asyncio
import os
import signal
import uuid
from contextlib import contextmanager, suppress

from sluicegate import Context, Suspended, TaskCancelled, TaskFailed
from verification.campaign.handlers import RETRIED, in_coroutine
from verification.campaign.ledger import write
from verification.campaign.work import SIGNAL, Family, Plan, Step


def declare(service):
    in_process = {"process": True, "queue": "processes"}
    service.task(tree)
    service.task(**RETRIED)(undo)
    service.task(retries=1, backoff=0.05)(leaf)
    service.task(name="process-leaf", retries=1, backoff=0.05, **in_process)(leaf)
    service.task(name="tree-retried", **RETRIED)(parent)
    service.task(name="tree-process", **RETRIED, **in_process)(parent)


async def tree(plan: Plan, ctx: Context):
    with stretch(ctx):
        if plan.freezes and ctx.attempt == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            await _add_undo(ctx, "older")
        write(ctx, "step asked", "")
        write(ctx, "step returned", await ctx.step("step", _new_value, ctx))
        children = [
            await ctx.spawn(f"child-{number}", tree, each)
            for number, each in enumerate(plan.children)
        ]
        if plan.leaves:
            await ctx.map("leaves", "leaf", plan.leaves)
        if children and plan.cancels_a_child:
            await children[0].cancel()
        for child in children if plan.awaits_children else ():
            with suppress(TaskFailed, TaskCancelled):
                await child.result()
        await _add_undo(ctx, "newer")
        if plan.delay:
            await ctx.delay("delay", plan.delay)
        if plan.receives:
            await ctx.receive(SIGNAL)
        if plan.fails:
            raise RuntimeError("as planned")
    return ctx.attempt


def parent(family: Family, ctx: Context):
    with stretch(ctx):
        _blocking_step(ctx)
        children = []
        for number, steps in enumerate(family.leaves):
            children.append(ctx.blocking.spawn(f"leaf-{number}", family.leaf_kind, steps))
            write(ctx, "spawned", f"{number} {children[-1].id}")
        fails = ctx.attempt <= family.failures
        for child in () if fails and family.fails_early else children:
            child.result()
        if fails:
            raise RuntimeError("as planned")
    return ctx.attempt


def leaf(steps: list[Step], ctx: Context):
    step = steps[ctx.attempt - 1] if ctx.attempt <= len(steps) else Step()
    with stretch(ctx):
        _blocking_step(ctx)
        for _ in range(round(step.work / 0.01)):
            ctx.sleep(0.01)
            write(ctx, "alive")
        if step.fails:
            raise RuntimeError("as planned")
    return ctx.attempt


async def undo(label: str, ctx: Context):
    write(ctx, "undoing", label)
    fails = ctx.id.endswith("0")  # One in 16 retries.
    return await in_coroutine([Step(work=0.005, fails=fails)], ctx)


@contextmanager
def stretch(ctx, restarts=lambda: False):
    """A task that restarts is claimed again in the same attempt, like one that has waited."""
    try:  # In a process, the interruption can come between any two lines.
        write(ctx, "started")
        yield
        write(ctx, "waited" if restarts() else "returned")
    except Suspended:
        write(ctx, "waited")
        raise
    except asyncio.CancelledError:
        write(ctx, "interrupted")
        raise
    except Exception:
        write(ctx, "failed")
        raise


def _blocking_step(ctx):
    write(ctx, "step asked", "")
    write(ctx, "step returned", ctx.blocking.step("step", _new_value, ctx))


def _new_value(ctx):
    write(ctx, "step ran", value := uuid.uuid4().hex)
    return value


async def _add_undo(ctx, name):
    write(ctx, "registering", label := f"{ctx.id} {name}")
    await ctx.add_undo(name, undo, label)
    write(ctx, "registered", label)
