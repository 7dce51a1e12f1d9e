"""Accepts while the tasks run. The clock stops when the last accepted task has started."""

from ..checks import wait_until
from ..clients import WARM_UP, saturate, warm_up
from ..contenders import BARE, ON_SQLITE, QUEUES
from ..results import RATE, Measure, Target

SUSTAINED = Measure("Accepted and run", RATE)
BEHIND = Measure("Not yet started when the load ends", "%", charted=False)
REFUSED = Measure("Refused or failed", "%", charted=False)


def targets(size):
    return [
        Target(
            "Accepted and run, SQLite, over the bare route",
            (SUSTAINED, ON_SQLITE.name),
            over=[(SUSTAINED, BARE.name)],
            at_least=0.4,
            aim=0.6,
        ),
        Target(
            "Keeping up, SQLite: not yet started at the end", (BEHIND, ON_SQLITE.name), at_most=5
        ),
    ]


def run(bench):
    for contender in bench.turns(bench.chosen([BARE, *QUEUES])):
        with bench.store(contender.engine) as store, bench.tally() as tally:
            load, starts = _accept_and_run(contender, store, tally, bench.size.seconds)
        count, ended = len(load.accepted), load.began + load.seconds
        for measure, value in {
            SUSTAINED: count / (max(ended, *starts) - load.began),
            BEHIND: 100 * sum(start > ended for start in starts) / count,
            REFUSED: 100 * load.others / (count + load.others),
        }.items():
            bench.results.add(measure, contender.name, value)


def _accept_and_run(contender, store, tally, seconds):
    with contender.serving(store, tally, runs=True) as (url, _):
        warm_up(url)
        tally.wait_for(WARM_UP)
        load = saturate(url, seconds)
        starts = tally.wait_for(load.accepted)
        if contender is not BARE:
            wait_until(
                lambda: contender.has_finished(store, len(WARM_UP) + len(starts)),
                f"{contender.name} did not store the end of every task",
            )
    return load, starts
