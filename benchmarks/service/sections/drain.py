"""Running a backlog of no-op tasks: from the first start until the store shows that all ended."""

import subprocess
import sys
import tempfile
import time

from .. import limit
from ..checks import wait_until
from ..contenders import DBOS, HUEY, ON_POSTGRES, ON_SQLITE, PGQUEUER, PROCRASTINATE, Peer
from ..ours import Ours
from ..results import RATE, Measure, Target
from ..stores import SQLITE

IN_THREADS = Ours(SQLITE, kind="noop_in_a_thread")
LIMIT = Peer("no features, SQLite", None, SQLITE)
CONTENDERS = [
    *(ON_SQLITE, IN_THREADS, LIMIT, HUEY, DBOS),
    *(ON_POSTGRES, PGQUEUER, PROCRASTINATE),
]

DRAIN = Measure("Drain", RATE)


def targets(size):
    return [
        Target(
            f"Drain, {ours.name.partition(', ')[2]}, over {title}",
            (DRAIN, ours.name),
            over=[(DRAIN, other.name)],
            at_least=at_least,
            aim=aim,
        )
        for ours, title, other, at_least, aim in [
            (ON_SQLITE, "a queue with no features", LIMIT, 0.5, 0.7),
            (IN_THREADS, "async def", ON_SQLITE, 0.5, None),
            (ON_POSTGRES, "PgQueuer", PGQUEUER, 2, 3),
        ]
    ]


def run(bench):
    for contender in bench.turns(bench.chosen(CONTENDERS)):
        rate = _limit_rate() if contender is LIMIT else sample(bench, contender)
        bench.results.add(DRAIN, contender.name, rate)


def _limit_rate():
    with tempfile.TemporaryDirectory(prefix="sluicegate-benchmark-") as folder:
        printed = subprocess.check_output(
            [sys.executable, "-P", limit.__file__], cwd=folder, text=True
        )
    return float(printed.split()[1].removesuffix("/s;").replace(",", ""))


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
