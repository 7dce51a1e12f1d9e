"""The check for trees. It adds the invariants and the reads of journals, and runs to the end."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import asyncpg
from msgspec.structs import replace

from sluicegate.models.filters import Filter
from sluicegate.store import is_postgres
from sluicegate.store.commands import Bulk, Leave, Poll, Prune
from sluicegate.store.rows import decoded
from tests.support.clock import Clock

from .check import Check
from .invariants import TABLES, Invariants
from .reads import Model
from .tree_workload import TreeWorkload

MOST_CALM_STEPS = 150


async def check_trees(address, mix, seed, model_type=Model, store_bug=None):
    """Raises `BrokenInvariant` or `Disagreement`."""
    clock = await Clock(address).install()
    model = model_type(clock.now)
    workload = TreeWorkload(mix, seed, model)
    async with TreeCheck(address, clock, model, workload, store_bug) as run:
        for _ in range(mix.steps):
            await run.step()
        await run.finish()


class TreeCheck(Check):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._invariants = Invariants()
        self._followed = {}  # By task: the last change read, and the records known to be done.

    async def __aenter__(self):
        """The tables are read on a connection of the check's own."""
        if is_postgres(self._address):
            self._inspector = await asyncpg.connect(self._address)
            self.push_async_callback(self._inspector.close)
        else:
            await self._start_node()  # It creates the file.
            self._inspector = self.enter_context(closing(sqlite3.connect(self._address)))
        return self

    async def finish(self):
        """The faults stop, so one new node must bring every task to its end."""
        model = self._model
        if self._caller and self._caller.is_in_transaction():
            await self._caller.execute("ROLLBACK")
            model.end_transaction(commits=False)
        for name in self._stores:
            await self._commit(name, [Leave()])
        me = await self._start_node()
        for _ in range(MOST_CALM_STEPS):
            await self._calm_step(me)
            if not model.where(ended_at=None):
                break
        self._invariants.check_all_ended()
        await self._compare_reads(me)
        kept = [task for task in model.where(parent=None) if model.failed_undos(task)]
        for ids in (None, [task.new.id for task in kept]):
            deletion = Filter(action="delete", began=model.now, ids=ids)
            await self._commit(me, [Bulk(deletion, [task.seq for task in kept])])
        for _ in range(MOST_CALM_STEPS):
            await self._commit(me, [Prune(1000)])
            if not model.tasks:
                break
            await self._calm_step(me)  # A dead node's retention holds until its lease runs out.
        self._invariants.check_all_pruned()

    async def _calm_step(self, me):
        self._clock.advance(1)
        self._model.now = self._clock.now
        await self._commit(me, self._workload.calm_commit(me))

    async def _look_at_commit(self, store, commands, results):
        tables = await self._tables()
        self._invariants.check(commands, results, tables)
        new = [row for row in tables.tasks if row.id not in self._model.tasks]
        undos = sorted((row.seq, row.id) for row in new if row.parent and row.record is None)
        return {row.id: row.seq for row in new}, [id for _, id in undos]

    async def _tables(self):
        if is_postgres(self._address):
            each = (
                "(SELECT coalesce(json_agg(each), '[]') FROM (SELECT {} FROM sluicegate.{}) each)"
            )
            sql = ", ".join(each.format(columns, name) for name, columns in TABLES.items())
            [texts] = await self._inspector.fetch(f"SELECT {sql}")
            found = [[row.values() for row in json.loads(text)] for text in texts]
        else:
            queries = [f"SELECT {columns} FROM {name}" for name, columns in TABLES.items()]
            found = [self._inspector.execute(sql).fetchall() for sql in queries]
        tables = SimpleNamespace()
        for (name, columns), rows in zip(TABLES.items(), found, strict=True):
            named = (dict(zip(columns.split(", "), row, strict=True)) for row in rows)
            setattr(tables, name, [SimpleNamespace(**row) for row in named])
        return tables

    async def _compare_reads(self, me):
        await super()._compare_reads(me)
        model, workload, store = self._model, self._workload, self._stores[me]
        if model.quotas:
            self._compare("quotas", await store.quotas(), model.quota_states())
        tasks = workload.some(model.where(has_journal=True, ended_at=None), 3)
        for task in tasks:
            await self._follow(store, task)
        for task in workload.some(model.where(has_journal=True), 1) + tasks:
            await self._compare_journal(store, task)
        for task in workload.some(model.where(has_journal=True), 1):
            await self._compare_output(store, task)
            asked = workload.page(parent=task.new.id)
            page, wanted = await store.page(*asked), model.page(*asked)
            self._compare(f"page{asked}", list(map(decoded, page.tasks)), wanted.tasks)
            self._compare(f"the cursor of page{asked}", page.next_cursor, wanted.next_cursor)

    async def _follow(self, store, task):
        """A node that polls, and reads only what has changed, learns of each record that ends."""
        seen, known = self._followed.get(task.seq, (0, {}))
        [polled] = (await store.commit([Poll(journals=[(task.seq, seen)])])).results
        if polled.changed:
            seen, changed = await store.records(task.seq, seen)
            known |= {(each.name, each.number): each.ended_at for each in changed}
        self._followed[task.seq] = seen, known
        wanted = {key: record.ended_at for key, record in task.records.items()}
        self._compare(f"changes of {task.new.id}", {key: known.get(key) for key in wanted}, wanted)

    async def _compare_journal(self, store, task):
        id, wanted = task.new.id, self._model.records(task)
        _, records = await store.records(task.seq, 0)
        records.sort(key=lambda each: each.place)
        records = [replace(each, change=0, place=0) for each in records]
        self._compare(f"records of {id}", records, wanted)
        requests = [("nobody", "same"), *((id, each) for each in ("same", *task.signals))]
        replies = [self._model.reply_to(*each) for each in requests]
        self._compare(f"replies of {id}", await store.replies(requests), replies)
        self._compare(f"steps of {id}", await store.steps(id), self._model.steps(task))
        for (name, _), record in task.records.items():
            if record.children:
                rows = await store.children(task.seq, name, record.children[0].seq)
                ended = self._model.ended_children(record)
                self._compare(f"children {name} of {id}", list(map(tuple, rows)), ended)
                inputs = await store.child_inputs(task.seq, name, record.children[0].seq)
                self._compare(f"inputs {name} of {id}", inputs, self._model.child_inputs(record))

    async def _compare_output(self, store, task):
        model, after = self._model, self._workload.random.randint(0, 2)
        self._compare("output", await store.output(task.seq, after), model.output(task, after))
        emits = await store.emits(task.seq, task.attempt)
        self._compare("emits", emits, model.emits(task, task.attempt))
