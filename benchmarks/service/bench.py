"""What every section is given: sizes, fresh stores, an order of turns, and a place for results."""

import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import NamedTuple

import psutil
from tqdm import tqdm

from tests.support.postgres import ThrowawayPostgres

from .contenders import BARE, Peer
from .results import Results
from .stores import NO_STORE, POSTGRES, POSTGRES_SETTINGS, SQLITE, postgres_store, sqlite_store
from .tally import Tally


class Size(NamedTuple):
    rounds: int
    seconds: int  # of one sample
    stored: int  # the small store; the large one has ten times as many
    overload_seconds: int
    aged: int  # the tasks that run behind an open snapshot before it is measured
    turns: int  # of one conversation


FULL = Size(rounds=3, seconds=3, stored=100_000, overload_seconds=60, aged=100_000, turns=50_000)
QUICK = Size(rounds=1, seconds=1, stored=10_000, overload_seconds=10, aged=2000, turns=4000)


class Bench(ExitStack):
    def __init__(self, size, engines, with_peers):
        super().__init__()
        self.size = size
        self.engines = engines
        self.results = Results()
        self.section = ""
        self.with_peers = with_peers

    def chosen(self, contenders):
        return [
            each
            for each in contenders
            if each is BARE
            or (each.engine in self.engines and (self.with_peers or not isinstance(each, Peer)))
        ]

    def turns(self, items, rounds=None):
        """Each item once a round. The first turn moves on, so drift falls on all of them alike."""
        rounds = rounds or self.size.rounds
        firsts = [number * len(items) // rounds for number in range(rounds)]
        return self.progress([item for n in firsts for item in items[n:] + items[:n]])

    def progress(self, items, doing=""):
        with tqdm(items, desc=f"{self.section} {doing}".strip(), unit="turn") as bar:
            for item in bar:
                bar.set_postfix_str(getattr(item, "name", str(item)))
                yield item

    def store(self, engine):
        if engine == POSTGRES:
            return postgres_store(self._postgres)
        return sqlite_store() if engine == SQLITE else nullcontext(NO_STORE)

    @contextmanager
    def tally(self):
        with tempfile.NamedTemporaryFile(prefix="sluicegate-tally-") as file:
            yield Tally(file.name)

    @cached_property
    def _postgres(self):
        return self.enter_context(ThrowawayPostgres(**POSTGRES_SETTINGS))


def resident_megabytes(process, tally):
    """Less the tally, which is the harness's."""
    maps = psutil.Process(process.pid).memory_maps()
    return sum(each.rss for each in maps if each.path != tally.path) / 1e6
