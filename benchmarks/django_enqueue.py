"""Measure Django's `enqueue_many` beside `submit_many`, on each store, with no worker running."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import batched

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import default_task_backend

from sluicegate import TaskRequest, call
from sluicegate.django import enqueue_many, task
from tests.support.django import on_postgres
from tests.support.postgres import ThrowawayPostgres, fresh_database

# Each way to enqueue, and the way to submit that it is compared with.
PAIRS = {
    "enqueue_many": "submit_many",
    "enqueue_many in atomic()": "submit_many in atomic()",
}


def remind(user_id):
    pass


def sample(database, way, count):
    """Runs in a new process. Returns the seconds that passed, and those of this process's CPU."""
    settings.configure(
        DATABASES={"default": database},
        INSTALLED_APPS=["sluicegate.django"],
        TASKS={"default": {"BACKEND": "sluicegate.django.Backend"}},
    )
    django.setup()
    call_command("migrate", verbosity=0)
    declared, blocking = task(remind), default_task_backend.service.blocking
    kind = blocking.get(declared.enqueue(0).id).kind
    is_atomic = way.endswith("atomic()")
    # Only PostgreSQL lets a submit join a transaction. On SQLite it commits each batch by itself.
    joins = connection if is_atomic and connection.vendor == "postgresql" else None

    began, began_cpu = time.perf_counter(), time.process_time()
    with transaction.atomic() if is_atomic else nullcontext():
        if way.startswith("enqueue_many"):
            enqueue_many(call(declared, number) for number in range(count))
        else:
            requests = (TaskRequest(kind, {"args": [n], "kwargs": {}}) for n in range(count))
            for batch in batched(requests, 1000):
                blocking.submit_many(batch, connection=joins)
    spent = time.perf_counter() - began, time.process_time() - began_cpu

    if (stored := blocking.count()) != count + 1:
        raise AssertionError(f"{way} stored {stored - 1:,} of {count:,} tasks")
    return spent


@contextmanager
def new_database(server):
    if server:
        with fresh_database(server.address) as address:
            yield on_postgres(address)
    else:
        with tempfile.TemporaryDirectory(prefix="sluicegate-benchmark-") as folder:
            yield {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db.sqlite3"}


def measure(server, way, count):
    context = multiprocessing.get_context("spawn")
    with new_database(server) as database, ProcessPoolExecutor(1, context) as process:
        return process.submit(sample, database, way, count).result()


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.django_enqueue", description=__doc__
    )
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--store", choices=["sqlite", "postgres"], help="only this one")
    options = parser.parse_args()

    print(
        f"| Store | {options.tasks:,} tasks | Seconds | `submit_many` | Ratio | Of caller's CPU |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for store in [options.store] if options.store else ["sqlite", "postgres"]:
        with ThrowawayPostgres() if store == "postgres" else nullcontext() as server:
            for pair in PAIRS.items():
                rounds = [
                    [spent for way in pair for spent in measure(server, way, options.tasks)]
                    for _ in range(options.rounds)
                ]
                ours, our_cpu, base, base_cpu = map(statistics.median, zip(*rounds, strict=True))
                figures = (ours, base, ours / base, our_cpu / base_cpu)
                print(
                    f"| {store} | {pair[0]} |", *(f"{each:.2f} |" for each in figures), flush=True
                )


if __name__ == "__main__":
    main()
