"""The service that `sluicegate serve` and `sluicegate work` are given, with default settings."""

import asyncio
import os

from sluicegate import Service

from .tally import note_start

PAUSE_VARIABLE = "BENCHMARK_PAUSE"
PAUSE = float(os.environ.get(PAUSE_VARIABLE, 0))

service = Service()


@service.task(default=True)
async def noop(text: str) -> None:
    note_start(text)
    if PAUSE:
        await asyncio.sleep(PAUSE)
