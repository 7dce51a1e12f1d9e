"""The service that `sluicegate serve` and `sluicegate work` are given, with default settings."""

import asyncio
import os

from sluicegate import Service

from .tally import note_start

PAUSE_VARIABLE = "BENCHMARK_PAUSE"
PAUSE = float(os.environ.get(PAUSE_VARIABLE, 0))
KINDS_VARIABLE = "BENCHMARK_MANY_KINDS"
KINDS = 200

service = Service()


@service.task(default=True)
async def noop(text: str) -> None:
    note_start(text)
    if PAUSE:
        await asyncio.sleep(PAUSE)


@service.task
def noop_in_a_thread(text: str) -> None:
    note_start(text)


if os.environ.get(KINDS_VARIABLE):
    for number in range(KINDS):
        service.task(name=f"noop{number}")(noop)
