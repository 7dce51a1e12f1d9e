"""Durable accepts over HTTP, with nothing running the tasks."""

from ..checks import check
from ..clients import saturate, warm_up
from ..contenders import BARE, ON_POSTGRES, ON_SQLITE, PGQUEUER, QUEUES
from ..results import RATE, Measure, Target

ACCEPTS = Measure("Accepts", RATE)


def targets(size):
    return [
        Target(
            "Accepts, SQLite, over the bare route",
            (ACCEPTS, ON_SQLITE.name),
            over=[(ACCEPTS, BARE.name)],
            at_least=0.7,
            aim=0.8,
        ),
        Target(
            "Accepts, PostgreSQL, over PgQueuer",
            (ACCEPTS, ON_POSTGRES.name),
            over=[(ACCEPTS, PGQUEUER.name)],
            at_least=3,
            aim=5,
        ),
    ]


def run(bench):
    for contender in bench.turns(bench.chosen([BARE, *QUEUES])):
        bench.results.add(ACCEPTS, contender.name, sample(bench, contender))


def sample(bench, contender):
    with bench.store(contender.engine) as store, bench.tally() as tally:
        return accept_rate(contender, store, tally, bench.size.seconds)


def accept_rate(contender, store, tally, seconds):
    with contender.serving(store, tally, runs=False) as (url, _):
        warm_up(url)
        load = saturate(url, seconds)
        check(not load.others, f"{contender.name} refused or failed {load.others} requests")
        if contender is not BARE:
            lost = set(load.accepted) - contender.queued(store)
            check(not lost, f"{contender.name} did not store {len(lost)} tasks that it accepted")
    return len(load.accepted) / load.seconds
