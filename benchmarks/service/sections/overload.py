"""Ten times more is offered than can run. It is long, so it runs once, on the first store."""

import json
import time

from tests.support.servers import ROOT, Process

from .. import flood
from ..bench import resident_megabytes
from ..checks import check, wait_until
from ..clients import Client
from ..contenders import OURS
from ..results import RATE, Measure, Target, latency_measures
from ..seeding import seed

PAUSE = 0.5
CAN_RUN = round(100 / PAUSE)  # a second, at the default concurrency
OFFERED = 10 * CAN_RUN
PROBE_INTERVAL = 0.05
UNLOADED_SHARE = 0.1  # of the overload's length

FLOW = Measure("Overload", RATE, charted=False)
LOST = Measure("Overload", "tasks", charted=False)
MEMORY = Measure("Overload, memory", "MB", charted=False)
LATENCY = latency_measures("Overload")


def targets(size):
    return [
        Target("Overload: accepted and lost", (LOST, "accepted and lost"), at_most=0),
        Target("Overload: a 429, 99th percentile", (LATENCY[1], "429"), at_most=50),
        Target(
            "Overload: memory, last quarter over second",
            (MEMORY, "last quarter"),
            over=[(MEMORY, "second quarter")],
            at_most=1.05,
        ),
        *(
            Target(
                f"Overload: {probe}, {measure.title.partition(', ')[2]}, over unloaded",
                (measure, f"{probe}, overloaded"),
                over=[(measure, f"{probe}, unloaded")],
                aim=2,
            )
            for probe in ("get", "cancel")
            for measure in LATENCY
        ),
    ]


def run(bench):
    seconds, results = bench.size.overload_seconds, bench.results
    ours = bench.chosen(OURS)[0]
    with bench.store(ours.engine) as store, bench.tally() as tally:
        seed(store, round(1.5 * seconds / PROBE_INTERVAL), kind="probe", delayed=True)
        probes = iter(store.column("SELECT id FROM tasks"))
        with ours.serving(store, tally, runs=True, pause=PAUSE) as (url, [server]):
            _probe(bench, url, probes, "unloaded", round(UNLOADED_SHARE * seconds), lambda: 0)
            with Process("-m", flood.__name__, url, OFFERED, seconds, cwd=ROOT) as offering:
                offering.expect("flooding")
                memory = _probe(
                    bench,
                    url,
                    probes,
                    "overloaded",
                    seconds,
                    lambda: resident_megabytes(server, tally),
                )
                check(offering.wait() == 0, f"the load failed:\n{offering.output[-3000:]}")
        offered = json.loads(offering.output.splitlines()[-1])
        answers = offered["answers"]
        check(set(answers) == {"202", "429"}, f"the answers were {sorted(answers)}")
        accepted = {number for number, _ in answers["202"]}
        lost = _run_the_rest(ours, store, tally, accepted)

    results.add(FLOW, f"offered to {ours.name}", OFFERED * seconds / offered["seconds"])
    for status, each in sorted(answers.items()):
        results.add(FLOW, f"answered {status}", len(each) / offered["seconds"])
        results.add_latencies(LATENCY, status, [latency for _, latency in each])
    results.add(LOST, "accepted", len(accepted))
    results.add(LOST, "accepted and lost", lost)
    quarter = seconds // 4
    results.add(MEMORY, "second quarter", max(memory[quarter : 2 * quarter]))
    results.add(MEMORY, "last quarter", max(memory[-quarter:]))


def _probe(bench, url, task_ids, condition, seconds, read_gauge):
    """Times a get and a cancel of one queued task after another. Reads the gauge each second."""
    latencies, readings = {"get": [], "cancel": []}, []
    with Client(url) as client:
        began = time.monotonic()
        for second in bench.progress(range(1, seconds + 1), f"({condition})"):
            while time.monotonic() < began + second:
                path = f"/tasks/{next(task_ids)}"
                for probe, method, target, state in (
                    ("get", "GET", path, "Queued"),
                    ("cancel", "POST", f"{path}/cancel", "Cancelled"),
                ):
                    time.sleep(PROBE_INTERVAL / 2)
                    sent = time.perf_counter()
                    answer = client.ask(method, target)
                    latencies[probe].append(time.perf_counter() - sent)
                    check(json.loads(answer)["state"] == state, f"{probe} answered {answer}")
            readings.append(read_gauge())
    for probe, each in latencies.items():
        bench.results.add_latencies(LATENCY, f"{probe}, {condition}", each)
    return readings


def _run_the_rest(ours, store, tally, accepted):
    """Finishes the queue with no pause. Returns how many accepted tasks did not run and succeed."""
    with ours.draining(store, tally):
        wait_until(lambda: ours.has_finished(store, 0), "the queue was never emptied")
    ids = store.column("SELECT id FROM tasks JOIN endings USING (seq) WHERE state = 'Succeeded'")
    succeeded = set(map(int, ids))
    check(succeeded <= accepted, "a task that got a 429 was stored")
    return sum(not (number in succeeded and tally.starts[number]) for number in accepted)
