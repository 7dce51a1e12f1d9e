"""The service that each node serves."""

import asyncio
import ctypes
import os
import time

from sluicegate import Context, Hooks, call
from verification.campaign import chat_handlers, handlers, tree_handlers
from verification.campaign.ledger import write
from verification.campaign.work import (
    GROUP_CAPACITY,
    GROUP_LIMIT,
    HANG_TIMEOUT,
    POISON,
    RATE,
    Order,
    Spell,
    Step,
    Write,
)


class Witness(Hooks):
    def done(self, task):
        write(task, "done", f"{task.state} {task.ended_at.isoformat()}")


service = handlers.create_service(queue="processes")
service.configure(group_limit=GROUP_LIMIT, group_capacity=GROUP_CAPACITY)
service.configure(hang_timeout=HANG_TIMEOUT, hooks=[Witness()])
service.task(name="rated", rate=RATE, **handlers.RETRIED)(handlers.in_coroutine)
for kind in ("steered", "debounced", "unique", "tick"):
    service.task(name=kind, **handlers.RETRIED)(handlers.in_coroutine)
service.task(name="fragile")(handlers.in_coroutine)
tree_handlers.declare(service)
chat_handlers.declare(service)


@service.task
async def order(order: Order, ctx: Context):
    """Stores a row and submits a task in one transaction, in which its node may die."""
    import asyncpg

    order_id = f"order-{ctx.id}-{ctx.attempt}"
    with tree_handlers.stretch(ctx):
        connection = await asyncpg.connect(service.settings.store)
        try:
            await connection.execute("BEGIN")
            await connection.execute("INSERT INTO orders VALUES ($1)", order_id)
            await service.submit("coroutine", [Step()], id=order_id, connection=connection)
            await asyncio.sleep(order.work)
            await connection.execute("COMMIT" if order.commits else "ROLLBACK")
            write(ctx, "committed" if order.commits else "rolled back", order_id)
        finally:
            connection.terminate()
    return ctx.attempt


@service.task(name="blocks-the-loop")
async def block_the_loop(spell: Spell, ctx: Context):
    return _keep_busy(spell, ctx, time.sleep)


@service.task(name="holds-the-gil")
def hold_the_gil(spell: Spell, ctx: Context):
    """A call through `PyDLL` keeps the GIL, as a long regular expression does, but uses no CPU."""
    usleep = ctypes.PyDLL(None).usleep
    return _keep_busy(spell, ctx, lambda seconds: usleep(int(seconds * 1e6)))


def _keep_busy(spell, ctx, sleep):
    with tree_handlers.stretch(ctx):
        if os.environ["CAMPAIGN_NODE"] == spell.node and time.monotonic() < spell.begins_by:
            write(ctx, "busy", spell.node)
            until = time.monotonic() + spell.seconds
            while (left := until - time.monotonic()) > 0:  # A signal ends `usleep` early.
                sleep(left)
    return ctx.attempt


@service.task
async def writer(what: Write, ctx: Context):
    value = POISON if what.is_bad else ctx.attempt
    with tree_handlers.stretch(ctx):
        if what.where == "step":
            await ctx.step("step", lambda: value)
        elif what.where == "emit":
            await ctx.emit(value)
    return value if what.where == "result" else ctx.attempt


def prepare():
    """Called in each node before it starts, and not in its worker processes."""
    service.configure(retention=float(os.environ["CAMPAIGN_RETENTION"]))
    if os.environ["CAMPAIGN_DECLARES"]:
        schedule = service.schedule(every=0.25, name="declared", catch_up=1)
        schedule(call("tick", [Step(work=0.05)]))
    if bug := os.environ["CAMPAIGN_BUG"]:
        from verification.campaign.bugs import plant

        plant(bug, service)
