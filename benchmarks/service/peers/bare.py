"""The limit: the route decodes and answers, and nothing is stored."""

from contextlib import asynccontextmanager

from ..tally import note_start

TUNING = {}
HAS_SEPARATE_WORKER = False


@asynccontextmanager
async def producer(address, runs):
    async def drop(text):
        pass

    async def run_at_once(text):
        note_start(text)

    yield run_at_once if runs else drop
