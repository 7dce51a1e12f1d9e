"""Ten minutes of submitting, running and pruning on PostgreSQL, as fast as one node can.

The rate and the size of the tables, minute by minute, show whether either levels off.
"""

import asyncio
import time

import uvloop

from sluicegate import Service, TaskRequest
from tests.support.postgres import ThrowawayPostgres

from ..checks import check
from ..results import RATE, Measure, Target
from ..stores import POSTGRES_SETTINGS, postgres_store

MINUTES = 10
RETENTION = 30
RUN = Measure("Submitted, run and pruned, by minute", RATE)
SIZE = Measure("Tables and indexes, by minute", "MB")


def targets(size):
    middle, last = f"minute {MINUTES // 2}", f"minute {MINUTES}"
    return [
        Target(f"Rate, {last} over {middle}", (RUN, last), over=[(RUN, middle)], at_least=0.8),
        Target(f"Size, {last} over {middle}", (SIZE, last), over=[(SIZE, middle)], at_most=1.2),
    ]


def run(bench):
    settings = POSTGRES_SETTINGS | {"checkpoint_timeout": "5min"}
    with ThrowawayPostgres(**settings) as server, postgres_store(server) as store:
        uvloop.run(_soak(bench, store))


async def _soak(bench, store):
    service, ran = Service(store.address, concurrency=200, retention=RETENTION), 0

    @service.task
    async def noop() -> None:
        nonlocal ran
        ran += 1

    async with service:
        accepted = 0
        for minute in bench.progress(range(1, MINUTES + 1)):
            before, began = ran, time.monotonic()
            while time.monotonic() < began + 60:
                if accepted - ran > 2000:
                    await asyncio.sleep(0.005)
                    continue
                answers = await service.submit_many([TaskRequest("noop")] * 500)
                accepted += sum(answer.accepted for answer in answers)
            bench.results.add(RUN, f"minute {minute}", (ran - before) / (time.monotonic() - began))
            bench.results.add(SIZE, f"minute {minute}", _megabytes(store))
        await service.poll(until_idle=True)
    check(ran == accepted, f"{accepted:,} were accepted, and {ran:,} ran")


def _megabytes(store):
    return store.value(
        """SELECT sum(pg_total_relation_size(oid))::float8 / 1e6 FROM pg_class
        WHERE relnamespace = 'sluicegate'::regnamespace AND relkind = 'r'"""
    )
