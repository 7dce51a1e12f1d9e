"""What a task costs behind an open snapshot, such as `pg_dump` holds, after many have run there."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from sluicegate import Context, Service, TaskRequest

from ..contenders import ON_POSTGRES, PGQUEUER
from ..results import Measure, Target
from ..stores import POSTGRES

BATCH = 500
CHILDREN = 9


class Shape(NamedTuple):
    name: str
    at_once: int = BATCH
    kind: str = "noop"
    options: Any = lambda number: {}


SINGLY, IN_BATCHES = Shape("singly", at_once=1), Shape("in batches")
SHAPES = [
    SINGLY,
    IN_BATCHES,
    Shape("with groups", options=lambda number: {"group": str(number % 100)}),
    Shape("with delays", options=lambda number: {"delay": 0.01}),
    Shape("with keys", options=lambda number: {"key": str(number % 100)}),
    Shape("in trees", at_once=BATCH // (1 + CHILDREN), kind="tree"),
]

WITH_NONE = Measure("A task, with no open snapshot", "ms", charted=False)
BEHIND_ONE = Measure("A task, behind an open snapshot", "ms", charted=False)


def _name(contender, shape):
    return f"{contender.name}, {shape.name}"


def targets(size):
    return [
        Target(
            f"A task behind an open snapshot after {size.aged:,}, {shape.name}, over none",
            (BEHIND_ONE, _name(ON_POSTGRES, shape)),
            over=[(WITH_NONE, _name(ON_POSTGRES, shape))],
            at_most=1.3,
            aim=1.1,
        )
        for shape in SHAPES
    ]


def run(bench):
    for contender in bench.chosen([ON_POSTGRES, PGQUEUER]):
        shapes = SHAPES if contender is ON_POSTGRES else [SINGLY, IN_BATCHES]
        for shape in bench.progress(shapes, contender.name):
            with bench.store(POSTGRES) as store:
                asyncio.run(_measure(bench, contender, shape, store))


async def _measure(bench, contender, shape, store):
    ran = asyncio.Queue()
    running = _ours if contender is ON_POSTGRES else _pgqueuer
    tasks_each = 1 + CHILDREN if shape.kind == "tree" else 1

    async def work(at_once):
        await submit(at_once)
        for _ in range(at_once):
            await ran.get()
        return at_once * tasks_each

    async def milliseconds_per_task():
        began, tasks = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < bench.size.seconds / 3:
            tasks += await work(shape.at_once)
        return 1000 * seconds / tasks

    async def sample(measure):
        for _ in range(bench.size.rounds):
            bench.results.add(measure, _name(contender, shape), await milliseconds_per_task())

    async with running(store.address, shape, lambda: ran.put_nowait(None)) as submit:
        await milliseconds_per_task()  # to warm up
        await sample(WITH_NONE)
        store.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        # One at a time, PgQueuer would take most of an hour. Batches leave it as many dead rows.
        at_once, aged = shape.at_once if contender is ON_POSTGRES else BATCH, 0
        while aged < bench.size.aged:
            aged += await work(at_once)
        await sample(BEHIND_ONE)
        store.execute("ROLLBACK")


@asynccontextmanager
async def _ours(address, shape, note_run):
    service, numbers = Service(address), itertools.count()

    @service.task
    async def noop() -> None:
        note_run()

    @service.task
    async def child(number: int) -> None:
        pass

    @service.task
    async def tree(ctx: Context) -> None:
        await ctx.map("children", child, range(CHILDREN))
        note_run()

    async def submit(count):
        options = (shape.options(next(numbers)) for _ in range(count))
        await service.submit_many([TaskRequest(shape.kind, None, **each) for each in options])

    async with service:
        yield submit


def _pgqueuer(address, shape, note_run):
    from ..peers import pgqueuer  # installed only for a run with peers

    return pgqueuer.running(address, note_run)
