"""Running a backlog of no-op tasks: from the first start until the store shows that all ended."""

import time

from ..checks import wait_until
from ..contenders import DBOS, HUEY, ON_POSTGRES, ON_SQLITE, PGQUEUER, PROCRASTINATE
from ..ours import Ours
from ..results import RATE, Measure, Target
from ..stores import POSTGRES, SQLITE

WIDE = 1000
WIDE_ON_SQLITE = Ours(SQLITE, concurrency=WIDE)
WIDE_ON_POSTGRES = Ours(POSTGRES, concurrency=WIDE)
WIDE_PGQUEUER = PGQUEUER.but(batch_size=WIDE)
CONTENDERS = [
    *(ON_SQLITE, WIDE_ON_SQLITE, HUEY, DBOS),
    *(ON_POSTGRES, WIDE_ON_POSTGRES, PGQUEUER, WIDE_PGQUEUER, PROCRASTINATE),
]

DRAIN = Measure("Drain", RATE)


def targets(size):
    return [
        Target(
            f"Drain, {ours.name.partition(', ')[2]}, over {title}",
            (DRAIN, ours.name),
            over=[(DRAIN, peer.name) for peer in peers],
            at_least=at_least,
            aim=2 * at_least,
        )
        for ours, title, peers, at_least in [
            (ON_SQLITE, "huey", [HUEY], 10),
            (WIDE_ON_SQLITE, "huey", [HUEY], 10),
            (ON_POSTGRES, "PgQueuer with batches of 100", [PGQUEUER], 2),
            (WIDE_ON_POSTGRES, "PgQueuer's best", [PGQUEUER, WIDE_PGQUEUER], 2),
        ]
    ]


def run(bench):
    for contender in bench.turns(bench.chosen(CONTENDERS)):
        bench.results.add(DRAIN, contender.name, sample(bench, contender))


def sample(bench, contender):
    count = contender.backlog_per_second * bench.size.seconds
    with (
        bench.store(contender.engine) as store,
        bench.tally() as tally,
        contender.draining(store, tally, count),
    ):
        return drain_rate(contender, store, tally, range(count))


def drain_rate(contender, store, tally, numbers):
    tally.wait_for([max(numbers)])  # until then, the store is not disturbed with questions
    wait_until(
        lambda: contender.has_finished(store, len(numbers)),
        f"{contender.name} did not store the end of every task",
    )
    ended = time.time()
    return len(numbers) / (ended - min(tally.wait_for(numbers)))
