"""From sending a task to an idle service until its handler starts."""

import random
import time

from ..checks import wait_until
from ..clients import WARM_UP, Client, warm_up
from ..commit import COMMIT
from ..contenders import BARE, OURS, PEERS, QUEUES
from ..results import Target, latency_measures

TASKS_PER_SECOND = 40  # of a sample's nominal length
LATENCY = latency_measures("Submit to start")


def _targets(ours, measure):
    title, series = f"{measure.title}, {ours.engine}", (measure, ours.name)
    peers = [(measure, peer.name) for peer in PEERS]
    yield Target(f"{title}, over the best peer", series, over=peers, at_most=1)
    yield Target(f"{title}, in commits", series, over=[(COMMIT, ours.engine)], aim=3)


def targets(size):
    return [target for ours in OURS for measure in LATENCY for target in _targets(ours, measure)]


def run(bench):
    numbers = range(WARM_UP.stop, WARM_UP.stop + TASKS_PER_SECOND * bench.size.seconds)
    for contender in bench.turns(bench.chosen([BARE, *QUEUES])):
        with bench.store(contender.engine) as store, bench.tally() as tally:
            seconds = _latencies(contender, store, tally, numbers)
        bench.results.add_latencies(LATENCY, contender.name, seconds)


def _latencies(contender, store, tally, numbers):
    pauses = random.Random(0)  # uneven, so that they cannot fall in step with a poll
    seconds = []
    with contender.serving(store, tally, runs=True) as (url, _), Client(url) as client:
        warm_up(url)
        tally.wait_for(WARM_UP)
        for number in numbers:
            time.sleep(pauses.uniform(0.005, 0.015))
            sent = client.submit(number)
            (started,) = tally.wait_for([number])
            seconds.append(started - sent)
        if contender is not BARE:
            wait_until(
                lambda: contender.has_finished(store, numbers.stop),
                f"{contender.name} did not store the end of every task",
            )
    return seconds
