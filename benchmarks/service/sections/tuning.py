"""Is each peer at its best on this machine? Tries other settings beside those that are used."""

from ..contenders import DBOS, HUEY, PGQUEUER, PROCRASTINATE
from ..results import RATE, Measure, Target
from . import accept, drain

ACCEPTS = Measure("Peers' accepts", RATE)
DRAIN = Measure("Peers' drain", RATE)

SAMPLERS = {ACCEPTS: accept.sample, DRAIN: drain.sample}
OTHERS = {
    ACCEPTS: {
        HUEY: [HUEY.but(enqueue_in_thread=True)],
        DBOS: [DBOS.but(connections=20)],
        PGQUEUER: [PGQUEUER.but(connections=2), PGQUEUER.but(connections=10)],
        PROCRASTINATE: [PROCRASTINATE.but(connections=4)],
    },
    DRAIN: {
        HUEY: [HUEY.but(workers=4)],
        DBOS: [DBOS.but(connections=20), DBOS.but(worker_concurrency=100)],
        PROCRASTINATE: [PROCRASTINATE.but(concurrency=10)],
    },
}


def targets(size):
    return [
        Target(
            f"{measure.title}: {peer.name}, over its best other setting",
            (measure, peer.name),
            over=[(measure, other.name) for other in others],
            at_least=0.95,
        )
        for measure, peers in OTHERS.items()
        for peer, others in peers.items()
    ]


def run(bench):
    for measure, peers in OTHERS.items():
        contenders = [each for peer, others in peers.items() for each in (peer, *others)]
        for peer in bench.turns(bench.chosen(contenders)):
            bench.results.add(measure, peer.name, SAMPLERS[measure](bench, peer))
