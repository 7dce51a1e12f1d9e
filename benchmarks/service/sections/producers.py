"""Processes that submit one task at a time, when a commit takes 2 ms as on a hosted database."""

import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

from tests.support.postgres import ThrowawayPostgres
from tests.support.servers import ROOT

from ..checks import check
from ..results import RATE, Measure, Target
from ..stores import POSTGRES, POSTGRES_SETTINGS, postgres_store

SUBMITS = Measure("One at a time, with commits of 2 ms", RATE)


class Case(NamedTuple):
    name: str
    role: str
    processes: int


ONE = Case("Sluicegate, 1 process", "submit", 1)
EIGHT = Case("Sluicegate, 8 processes", "submit", 8)
PLAIN = Case("plain inserts, 8 processes", "insert", 8)


def targets(size):
    return [
        Target(
            f"Eight producers, over {title}",
            (SUBMITS, EIGHT.name),
            over=[(SUBMITS, other.name)],
            at_least=at_least,
            aim=aim,
        )
        for title, other, at_least, aim in [
            ("one", ONE, 3, 6),
            ("eight plain inserters", PLAIN, 0.4, 0.7),
        ]
    ]


def run(bench):
    if POSTGRES not in bench.engines:
        return
    with ThrowawayPostgres(**POSTGRES_SETTINGS, commit_delay=2000, commit_siblings=0) as server:
        for case in bench.turns([ONE, EIGHT, PLAIN]):
            with postgres_store(server) as store:
                bench.results.add(SUBMITS, case.name, _rate(case, store, bench.size.seconds))


def _rate(case, store, seconds):
    store.execute("CREATE TABLE plain (number integer)")
    module = f"{__package__.rpartition('.')[0]}.producer"
    command = [sys.executable, "-m", module, case.role, store.address, str(seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with ExitStack() as stack:
        producers = [
            stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(case.processes)
        ]
        check(all(each.stdout.readline() for each in producers), "a producer did not start")
        for each in producers:
            print(file=each.stdin, flush=True)
        count = sum(int(each.stdout.readline()) for each in producers)
    stored = store.value(f"SELECT count(*) FROM {'plain' if case is PLAIN else 'tasks'}")
    check(stored == count + case.processes, f"{count:,} were answered, and {stored:,} are stored")
    return count / seconds
