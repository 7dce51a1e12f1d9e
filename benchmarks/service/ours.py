"""Sluicegate as a contender: its real commands."""

import signal
from contextlib import contextmanager

from sluicegate.store.sqlite.file import SqliteFile
from tests.support.servers import ROOT, Process, serve

from . import handlers
from .checks import check, check_synchronous_is_full
from .seeding import seed
from .stores import SQLITE
from .tally import SLOTS, VARIABLE


class Ours:
    backlog_per_second = 20_000

    def __init__(self, engine, concurrency=None, kind="noop"):
        self.engine = engine
        self.name = f"Sluicegate, {engine}"
        self._kind = kind
        self._flags = []
        if concurrency:
            self.name += f", concurrency {concurrency:,}"
            self._flags = ["--concurrency", concurrency]
        if kind != "noop":
            self.name += ", plain def"

    @contextmanager
    def serving(self, store, tally, *, runs, pause=0):
        """Gives the URL, and the processes that take part."""
        flags = self._flags if runs else ["--concurrency", 0, "--capacity", SLOTS]
        variables = {VARIABLE: tally.path, handlers.PAUSE_VARIABLE: str(pause)}
        arguments = [handlers.__name__, "--store", store.address, *flags]
        with serve(*arguments, cwd=ROOT, **variables) as server:
            yield server.url, [server]
            _stop(server)

    @contextmanager
    def draining(self, store, tally, count=0, *, kinds=False, pause=0):
        """Queues `count` more tasks, then runs all that are queued."""
        if count:
            seed(store, count, kind=self._kind)
        command = ["-m", "sluicegate", "work", handlers.__name__, "--store", store.address]
        variables = {
            VARIABLE: tally.path,
            handlers.KINDS_VARIABLE: "yes" * kinds,
            handlers.PAUSE_VARIABLE: str(pause),
        }
        with Process(*command, *self._flags, cwd=ROOT, **variables) as worker:
            worker.expect("is running")
            yield worker
            _stop(worker)

    def queued(self, store):
        inputs = store.column(
            "SELECT input FROM tasks JOIN live USING (seq) WHERE live.kind = 'noop'"
        )
        return {int(each.split('"')[1]) for each in inputs}  # Its types may follow the JSON.

    def has_finished(self, store, count):
        ours = "FROM lanes WHERE kind LIKE 'noop%'"
        return (
            store.value(f"SELECT coalesce(sum(queued + running), 0) {ours}") == 0
            and store.value(f"SELECT coalesce(sum(succeeded), 0) {ours}") >= count
        )


def check_durability(store):
    """On PostgreSQL the settings are the server's, which every store checks."""
    if store.engine == SQLITE:
        file = SqliteFile(store.address, "check")
        check_synchronous_is_full(file.open())
        file.close()


def _stop(process):
    process.signal(signal.SIGTERM)
    check(process.wait() == 0, f"Sluicegate did not stop cleanly:\n{process.output}")
