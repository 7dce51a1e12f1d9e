"""The work of a world. Each handler tells the checker what it does, and what it is given."""

import asyncio
from contextlib import suppress
from typing import Any

from sluicegate import (
    Context,
    DoNotRetry,
    Handlers,
    Retry,
    StepFailed,
    TaskCancelled,
    TaskFailed,
    step,
)

LEAVES = {
    "plain": {"retries": 1, "backoff": 0.05, "timeout": 0.4},
    "limited": {"limit": 1, "queue": "other"},
    "rated": {"rate": (1, 0.3)},
    "once": {"rerun": False},
}
WAYS = ["return"] * 6 + ["slow", "slow", "flaky", "flaky", "fail", "again", "stubborn"]

handlers = Handlers()


async def leaf(ctx: Context, way: str) -> int:
    world = ctx.state.world
    with world.checker.running(ctx) as run:
        if way == "quick":
            return run.result()
        try:
            if way == "slow":
                ctx.progress(0.5)
            await asyncio.sleep(world.random.random() * (0.03 if way == "return" else 0.5))
            while way != "return" and ctx.state.writer.stalled_until > world.timeline.now:
                await asyncio.sleep(0.1)  # It needs the same disk, so it may outlast the lease.
        except asyncio.CancelledError:
            with ctx.shield():
                await asyncio.sleep(0.02)
            if way != "stubborn":
                raise
        if way == "fail" or (way == "flaky" and world.random.random() < 0.5):
            raise ValueError
        if way == "again" and ctx.attempt == 1:
            raise Retry(0.05, counts=False)
        return run.result()


for kind, options in LEAVES.items():
    handlers.task(leaf, name=kind, **options)


@handlers.task
async def undo(ctx: Context, number: int) -> int:
    world = ctx.state.world
    with world.checker.running(ctx) as run:
        await asyncio.sleep(world.random.random() * 0.03)
        if world.random.random() < 0.15:
            raise ValueError
        return run.result()


@handlers.task(retries=1, backoff=0.05)
async def tree(ctx: Context, plan: list[Any]) -> int:
    with ctx.state.world.checker.running(ctx, holds_a_worker=False) as run:
        for number, call in enumerate(plan):
            await _make(ctx, run, f"{run.restarts}.{number}", *call)
        return run.result()


async def _make(ctx, run, name, call, *details):
    world = ctx.state.world
    match call, *details:
        case "step", may_fail:

            async def work() -> int:
                run.began_step(name)
                await asyncio.sleep(world.random.random() * 0.02)
                if uses:
                    ctx.used("model", world.random.randint(0, 4))
                    if may_fail == "retried" and world.random.random() < 0.3:
                        raise Retry(0.1, quota="model")
                if may_fail and world.random.random() < 0.5:
                    raise ValueError
                return world.new_number()

            uses = {"model": 3} if world.setup.has_quota else None
            if may_fail == "retried":
                work = step(work, retries=2, backoff=world.random.choice([0, 0.01, 0.2]), uses=uses)
            elif uses:
                work = step(work, uses=uses)
            with suppress(StepFailed if may_fail == "caught" else ()):
                run.got_step(name, await ctx.step(name, work))
        case ("undo",):

            async def new_number() -> int:
                return world.new_number()

            # The checker knows an undo by its input, and a replay has to give the same.
            await ctx.add_undo(name, "undo", await ctx.step(f"{name} input", new_number))
            run.added_undo(name)
        case ("emit",):
            await ctx.emit(name)
            run.emitted(name)
        case "delay", seconds:
            await ctx.delay(name, seconds)
            run.waited(name)
        case "receive", timeout:
            with suppress(TimeoutError):
                run.got_signal(await ctx.receive("go", int, timeout=timeout))
        case "request", timeout:
            with suppress(TimeoutError):
                request = await ctx.request("go", int, timeout=timeout)
                run.got_signal(request.value)
                await (request.reply(-request.value) if request.value % 3 else request.reject("no"))
        case ("patched",):
            await ctx.patched("feature")
        case "restart", plan:
            await ctx.restart(plan)
        case "spawn", kind, input, then:
            child = await ctx.spawn(name, kind, input)
            if then == "cancel":
                run.cancelled_child(name, await child.cancel())
            elif then == "result":
                run.got_results(name, [await child.result()])
        case "map", kind, inputs, return_errors:
            results = await ctx.map(name, kind, inputs, return_errors=return_errors)
            errors = TaskFailed | TaskCancelled
            run.got_results(name, [None if isinstance(each, errors) else each for each in results])
        case "both", left, right:
            await asyncio.gather(
                _make(ctx, run, f"{name}a", *left), _make(ctx, run, f"{name}b", *right)
            )
        case "fail", for_good:
            if for_good or ctx.attempt == 1:
                raise DoNotRetry if for_good else ValueError


def some_work(random, depth=0):
    """A kind and its input."""
    if random.random() < (0.4, 0.25, 0)[depth]:
        return "tree", some_plan(random, depth)
    return random.choice(["plain", *LEAVES]), random.choice(WAYS)


def some_plan(random, depth=0):
    if not depth and random.random() < 0.15:  # Its children's undos become its own.
        return [["undo"], ["map", "tree", [[["undo"]], [["undo"]]], False], ["fail", True]]
    plan = [_some_call(random, depth) for _ in range(random.randint(1, 4 - depth))]
    if random.random() < 0.4:
        plan = [["undo"]] * random.randint(1, 2) + plan
    if random.random() < 0.2:
        return [*plan, ["restart", some_plan(random, depth)]]
    return plan + [["fail", random.random() < 0.6]] * (random.random() < 0.25)


def _some_call(random, depth, calls=("receive", "receive", "both", "both")):
    pick = random.choice
    match call := pick(
        ["step", "step", "undo", "emit", "emit", "delay", "spawn", "map", "patched", *calls]
    ):
        case "step":
            return [call, pick([None, None, "caught", "uncaught", "retried", "retried"])]
        case "delay":
            return [call, pick([0.01, 0.2])]
        case "receive":
            return [pick([call, "request"]), pick([0.05, 0.5, None])]
        case "spawn":
            return [call, *some_work(random, depth + 1), pick(["result", "leave", "cancel"])]
        case "map":
            inputs = random.choices(WAYS, k=random.randint(0, 3))
            return [call, pick([*LEAVES]), inputs, random.random() < 0.5]
        case "both":  # Receives are numbered in the order of their calls, so only one branch may.
            return [call, _some_call(random, depth, ["receive"]), _some_call(random, depth, [])]
    return [call]
