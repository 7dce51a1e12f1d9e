"""Everything that is measured, behind the same four calls."""

import json
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module

from tests.support.servers import ROOT, Process

from .ours import Ours
from .stores import POSTGRES, SQLITE
from .tally import VARIABLE


class Peer:
    """One module of `peers`, run in processes of its own."""

    def __init__(self, name, module, engine, **tuning):
        self.name = name
        self.engine = engine
        self._module = module
        self._module_name = f"{__package__}.peers.{module}"
        self._tuning = tuning

    def but(self, **tuning):
        """The same peer, with some of its module's `TUNING` changed."""
        changes = ", ".join(f"{name}={value}" for name, value in tuning.items())
        return Peer(f"{self.name}, {changes}", self._module, self.engine, **tuning)

    @property
    def module(self):
        return import_module(self._module_name)

    @property
    def settings(self):
        tuning = self.module.TUNING | self._tuning
        return f"{self.module.SETTINGS}; {', '.join(f'{k}={v}' for k, v in tuning.items())}"

    @property
    def backlog_per_second(self):
        return self.module.BACKLOG_PER_SECOND

    @contextmanager
    def serving(self, store, tally, *, runs):
        """Gives the URL, and the processes that take part."""
        with ExitStack() as stack:
            server = stack.enter_context(self._start("serve", store, tally, runs=runs))
            url, processes = server.expect(r"serving (\S+)")[1], [server]
            if runs and self.module.HAS_SEPARATE_WORKER:
                processes.append(stack.enter_context(self._start("work", store, tally)))
            yield url, processes

    @contextmanager
    def draining(self, store, tally, count):
        """Queues `count` tasks, then runs them."""
        with self._start("fill", store, tally, count=count) as filler:
            filler.expect("filled")
        store.settle()
        with self._start("work", store, tally):
            yield

    def queued(self, store):
        return self.module.queued(store)

    def has_finished(self, store, count):
        return self.module.has_finished(store, count)

    @contextmanager
    def _start(self, role, store, tally, **options):
        arguments = [
            role,
            self._module_name,
            store.address,
            *map(json.dumps, (options, self._tuning)),
        ]
        command = ["-m", f"{__package__}.peers", *arguments]
        with Process(*command, cwd=ROOT, **{VARIABLE: tally.path}) as process:
            try:
                yield process
            except Exception:
                print(process.output[-3000:], file=sys.stderr)
                raise


BARE = Peer("bare route", "bare", None)
HUEY = Peer("huey, SQLite", "huey", SQLITE)
DBOS = Peer("DBOS, SQLite", "dbos", SQLITE)
PGQUEUER = Peer("PgQueuer, PostgreSQL", "pgqueuer", POSTGRES)
PROCRASTINATE = Peer("Procrastinate, PostgreSQL", "procrastinate", POSTGRES)
ON_SQLITE = Ours(SQLITE)
ON_POSTGRES = Ours(POSTGRES)

OURS = [ON_SQLITE, ON_POSTGRES]
PEERS = [HUEY, DBOS, PGQUEUER, PROCRASTINATE]
QUEUES = [ON_SQLITE, HUEY, DBOS, ON_POSTGRES, PGQUEUER, PROCRASTINATE]
