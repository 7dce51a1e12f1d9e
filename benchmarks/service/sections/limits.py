"""Another node's longest submit while each limit is worked at its full size, and lock times."""

import asyncio
import logging
import multiprocessing
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import count
from statistics import median

from sluicegate import Service
from sluicegate.store import create_store
from sluicegate.store.address import sqlite_path
from sluicegate.store.postgres.routines import versioned
from sluicegate.store.sqlite.driver import SqliteStore
from tests.support.limits import Limits

from ..bench import FULL
from ..results import Measure, Target
from ..stores import POSTGRES, SQLITE

ENGINES = (SQLITE, POSTGRES)
ANY = "any operation"
INTERVAL = 0.01
# Nearly every commit of a node has some of these, so they do not tell one kind from another.
ROUTINE = {"advance", "claim", "confirm", "poll", "renew", "rollup", "tally", "report"}


def _measures(title):
    return {each: Measure(f"{title}, {each}", "ms", charted=False) for each in ENGINES}


WAIT = _measures("Another node's longest submit")
USUAL_HOLD = _measures("A commit holds the lock, median")
LONGEST_HOLD = _measures("A commit holds the lock, longest")


def targets(size):
    for engine in ENGINES:
        title = f"Another node's longest submit, with any operation at its limit, {engine}"
        yield Target(title, (WAIT[engine], ANY), at_most=250, aim=100)


def run(bench):
    share = bench.size.stored / FULL.stored
    for engine in bench.turns(bench.engines, rounds=1):
        with bench.store(engine) as store:
            limits = Limits(store.address, share)
            asyncio.run(limits.service.migrate())
            timing = _timing_sqlite if engine == SQLITE else _timing_postgres
            with timing(store, limits.service) as holds, _other_node(store.address) as longest:
                waits = asyncio.run(_exercise(limits, longest))
        for name, seconds in (waits | {ANY: max(waits.values())}).items():
            bench.results.add(WAIT[engine], name, 1000 * seconds)
        by_kind = defaultdict(list)
        for rules, micros in holds:
            by_kind[" + ".join(sorted(set(rules) - ROUTINE)) or "advance"].append(micros / 1000)
        for kind, times in sorted(by_kind.items()):
            bench.results.add(USUAL_HOLD[engine], kind, median(times))
            bench.results.add(LONGEST_HOLD[engine], kind, max(times))


async def _exercise(limits, longest):
    logging.disable(logging.ERROR)  # Thousands of tasks fail on purpose.
    try:
        async with limits.service:
            longest()
            return {operation: longest() async for operation in limits.exercise()}
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _timing_sqlite(_, service):
    """Gives a list of each commit's rules and its time under the lock, which includes the sync."""
    holds = []

    class TimedStore(SqliteStore):
        def _commit(self, types, *arguments):
            locked_at, results = super()._commit(types, *arguments)
            holds.append(([each.__name__.lower() for each in types], self._clock() - locked_at))
            return locked_at, results

    service.configure(
        store_factory=lambda address, *rest: TimedStore(sqlite_path(address), *rest[:2])
    )
    yield holds


@contextmanager
def _timing_postgres(store, service):
    """The same, from a line that is added to the end of the function that holds the lock."""
    holds, nodes = [], []
    store.execute("CREATE TABLE holds (node text, rules jsonb, micros bigint)")
    source = store.value(versioned("SELECT pg_get_functiondef('rules.apply'::regproc)"))
    body, _, end = source.rpartition("END")
    note = """INSERT INTO public.holds
        VALUES (me, jsonb_path_query_array(commands, '$[*].rule'), rules.clock() - now);"""
    store.execute(f"{body}{versioned(note)}END{end}")

    def create_noted_store(address, node, *arguments):
        nodes.append(node)
        return create_store(address, node, *arguments)

    service.configure(store_factory=create_noted_store)
    yield holds
    holds += store.execute("SELECT rules, micros FROM holds WHERE node = ANY (%s)", [nodes])


@contextmanager
def _other_node(address):
    """Gives a function that returns the node's longest submit since the last call."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_other_node, args=(address, theirs))
    process.start()
    theirs.close()

    def longest():
        ours.send(None)
        return ours.recv()

    try:
        yield longest
    finally:
        process.kill()
        process.join()


def _run_other_node(address, pipe):
    logging.disable(logging.ERROR)
    asyncio.run(_keep_submitting(Service(address, capacity=10**9), pipe))


async def _keep_submitting(service, pipe):
    @service.task
    async def ping():
        pass

    async with service:
        longest = 0
        for number in count():
            began = time.perf_counter()
            await service.submit(ping, key=f"ping-{number}")  # With a key, a submit needs the lock.
            longest = max(longest, time.perf_counter() - began)
            if pipe.poll():
                pipe.recv()
                pipe.send(longest)
                longest = 0
            await asyncio.sleep(INTERVAL)
