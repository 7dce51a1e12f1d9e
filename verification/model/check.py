"""Takes the model and a real store through the same steps, and compares them on the way."""

import math
import reprlib
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import fields, is_dataclass
from types import SimpleNamespace

import asyncpg
import msgspec
from msgspec.structs import replace

from sluicegate.models.filters import Filter
from sluicegate.store import is_postgres
from sluicegate.store.commands import Admit, Announce, Claimed, Polled
from sluicegate.store.postgres import staging
from sluicegate.store.rows import decoded, read_task
from sluicegate.store.search import SeqRange
from sluicegate.store.statistics import Period
from tests.support import postgres
from tests.support.clock import Clock
from verification.planting import with_bug

from .reads import Model
from .state import Disagreement
from .workload import Workload

NEWEST = (Filter(), 2**62, 4, "result")

# Every commit's answers are compared. Reads cost several times as much, and a wrong state lasts.
STEPS_PER_READ = 3

# Makes PostgreSQL's store believe that its clock has gone back, which begins an epoch. A rule that
# puts a task before a mark then loses it, and the model notices.
SHORTEN_EPOCHS = """
    CREATE OR REPLACE FUNCTION public.end_epoch() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN NEW.marks := NEW.marks || '{"time": 9e18}'; RETURN NEW; END $$;
    CREATE OR REPLACE TRIGGER end_epoch BEFORE UPDATE OF commits ON sluicegate.store_rows
    FOR EACH ROW WHEN (NEW.commits % 3 = 0) EXECUTE FUNCTION public.end_epoch()"""

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 1500
_brief.maxlist = _brief.maxdict = 20


async def check(address, mix, seed, model_type=Model, store_bug=None):
    """Raises `Disagreement` at the first difference."""
    clock = await Clock(address).install()
    model = model_type(clock.now)
    async with Check(address, clock, model, Workload(mix, seed, model), store_bug) as run:
        for _ in range(mix.steps):
            await run.step()


class Check(AsyncExitStack):
    def __init__(self, address, clock, model, workload, store_bug=None):
        super().__init__()
        self._address, self._clock, self._model = address, clock, model
        self._workload, self._store_bug = workload, store_bug
        self._stores = {}
        self._announced = {}  # By number.
        model.sees_presence = not is_postgres(address)
        model.stages_submits = is_postgres(address)
        self._started = self._steps = 0
        self._caller = None
        self._recent = deque(maxlen=5)
        self.push_async_callback(self._kill_all)

    async def step(self):
        workload = self._workload
        while len(self._stores) < workload.mix.nodes:
            await self._start_node()
        me = workload.random.choice(list(self._stores))
        if workload.chance(workload.mix.pauses):
            self._clock.advance(workload.pause())
            self._model.now = self._clock.now
        if is_postgres(self._address) and workload.chance(workload.mix.stages):
            await self._use_a_transaction()
        else:
            await self._commit(me, workload.commit(me))
        self._steps += 1
        if self._steps % STEPS_PER_READ == 0:
            with self._model.unchanging():
                await self._compare_reads(workload.random.choice(list(self._stores)))
        if workload.chance(0.01):
            await self._kill(me)

    async def _commit(self, me, commands):
        self._recent.append((me, self._model.now, commands))
        store = self._stores[me]
        receipt = await store.commit(commands)
        chosen = await self._look_at_commit(store, commands, receipt.results)
        claims = [each for each in receipt.results if isinstance(each, Claimed)]
        expected = self._model.commit(me, list(map(self._for_model, commands)), *chosen, claims)
        self._compare("the time", receipt.now, self._model.now)
        for command, got, wanted in zip(commands, receipt.results, expected, strict=True):
            if isinstance(command, Announce):
                numbers = self._workload.announced[me] = [number for number, _ in got]
                self._announced.update(zip(numbers, wanted, strict=False))
                got = [decoded(read_task(row).task) for _, row in got]
            self._compare(type(command).__name__, in_order(got), in_order(wanted))

    def _for_model(self, command):
        if isinstance(command, Announce):
            seen = [self._announced.pop(each) for each in command.seen if each in self._announced]
            return replace(command, seen=seen)
        return command

    async def _look_at_commit(self, store, commands, results):
        """Returns what the store was free to choose: sequence numbers, and the ids of undos."""
        ids = [new.id for each in commands if isinstance(each, Admit) for new in each.tasks]
        return {id: stored.seq for id, stored in (await store.get(ids, "none")).items()}, []

    async def _use_a_transaction(self):
        """Stages a task, or ends the transaction. Nodes commit while it is open."""
        model, workload = self._model, self._workload
        if self._caller is None:
            self._caller = await asyncpg.connect(self._address)
            self.push_async_callback(self._caller.close)
        if not self._caller.is_in_transaction():
            new = replace(workload.new_task(), debounce=None, unique=False)
            capacity, in_group = workload.capacity(), workload.group_capacity()
            self._recent.append(("stage", new, capacity))
            await self._caller.execute("BEGIN")
            settings = SimpleNamespace(
                capacity=capacity, waiting_capacity=1_000_000, group_capacity=in_group
            )
            settings.schema = "sluicegate"
            [(is_new, stored, *_)] = await staging.stage(self._caller, [new], settings)
            seq = stored and stored.seq
            self._compare("stage", is_new, model.stage(new, capacity, in_group, seq))
            task = (model.tasks | model.uncommitted).get(new.id) or model.leads_to(new.id)
            self._compare("stage", stored and decoded(stored.task), task and model.snapshot(task))
            if workload.chance(0.4):
                return
        commits = workload.chance(0.85)
        self._recent.append(ending := "COMMIT" if commits else "ROLLBACK")
        await self._caller.execute(ending)
        model.end_transaction(commits=commits)

    async def _compare_reads(self, me):
        model, workload, store = self._model, self._workload, self._stores[me]
        payloads = workload.payloads()
        found = await store.get([*model.tasks, *workload.ids(1)], payloads)
        self._compare(
            "get",
            {id: (stored.seq, decoded(stored.task)) for id, stored in found.items()},
            {id: (task.seq, model.snapshot(task, payloads)) for id, task in model.tasks.items()},
        )
        for id in workload.ids(2):
            self._compare(f"attempts of {id}", await store.attempts(id), model.attempts(id))

        for asked in (workload.page(), NEWEST):
            page, wanted = await store.page(*asked), model.page(*asked)
            self._compare(f"page{asked}", list(map(decoded, page.tasks)), wanted.tasks)
            self._compare(f"the cursor of page{asked}", page.next_cursor, wanted.next_cursor)

        if workload.groups:
            self._compare("groups", await store.groups("", 100), model.groups())
            limits = [model.limits[each] for each in sorted(model.limits)]
            self._compare("limits", await store.limits(False, "", 100), limits)
            for id in workload.ids(1):
                task = model.leads_to(id)
                self._compare(
                    f"alias {id}", await store.own_ids([id]), [task.new.id if task else id]
                )

        asked = workload.filter(workload.chance(0.7))
        search, wanted = store.search(asked), [task.seq for task in model.matching(asked)]
        span, most = await search.narrow(SeqRange()), workload.random.choice([1, 2, 50])
        self._compare(f"oldest of {asked}", (await search.oldest(span, most))[0], wanted[:most])

        summary = await store.summary()
        nodes = [replace(node, kinds=sorted(node.kinds)) for node in summary.nodes]
        nodes.sort(key=lambda node: node.id)
        summary = replace(summary, counts=sorted(summary.counts), nodes=nodes)
        self._compare("summary", summary, model.summary())

        asked = workload.viewer.choice([None, *workload.kinds]), workload.viewer.choice([1, 15]), 3
        got, wanted = await store.rollups(*asked), model.rollups(*asked)
        self._compare(f"rollups{asked}", _filled(got), _filled(wanted))
        asked = asked[0], workload.viewer.choice([0, model.now - 3_000_000]), 2
        self._compare(f"failures{asked}", await store.failures(*asked), model.failures(*asked))
        self._compare("totals", await store.totals(), model.totals())

        slots = workload.slots()
        has_work, due_at = await store.peek(*slots)
        self._compare("the time that peek gives", due_at, model.due_at(me))
        if model.has_work(me, *slots):
            self._compare(f"peek{slots} of {me}", has_work, True)

    async def _start_node(self):
        self._started += 1
        name = f"node{self._started}"
        store = self._clock.create_store(self._address, name, lambda: None)
        if self._store_bug:
            store = with_bug(store, self._store_bug)
        await store.open()
        if is_postgres(self._address) and self._started == 1:
            postgres.execute(self._address, SHORTEN_EPOCHS)
        self._stores[name] = store
        return name

    async def _kill(self, name):
        self._recent.append(("kill", name))
        store = self._stores.pop(name)
        await store.close()
        if store.presence and name in self._model.nodes:
            self._model.nodes[name].is_known_dead = True

    async def _kill_all(self):
        for name in list(self._stores):
            await self._kill(name)

    def _compare(self, what, got, wanted):
        compare(what, got, wanted, self._recent)


def compare(what, got, wanted, steps=()):
    if _differs(got, wanted):
        path, got, wanted = _first_difference(got, wanted)
        lines = [f"{what}{path}", f"store: {_brief.repr(got)}", f"model: {_brief.repr(wanted)}"]
        if steps:
            lines += ["The last steps were:", *map(_brief.repr, steps)]
        raise Disagreement("\n".join(lines))


def in_order(result):
    """The order of a poll's lists means nothing. That of a claim's tasks does."""
    if isinstance(result, Polled):
        return replace(result, cancelling=sorted(result.cancelling), claims=sorted(result.claims))
    if isinstance(result, Claimed):  # The ids come first, to make a difference easy to read.
        return [task.id for task in result.tasks], result
    return result


def _filled(rollups):
    return {each.start_at: each for each in rollups.periods if each != Period(each.start_at)}


def _differs(got, wanted):
    """The stores write a map's progress with different numbers of digits."""
    if got == wanted:
        return False
    if isinstance(got, float) and isinstance(wanted, float):
        return not math.isclose(got, wanted, rel_tol=1e-12)
    ours, theirs = _parts(got), _parts(wanted)
    is_alike = ours and ours.keys() == theirs.keys()
    return not is_alike or any(_differs(ours[name], theirs[name]) for name in ours)


def _first_difference(got, wanted):
    ours, theirs = _parts(got), _parts(wanted)
    if ours.keys() == theirs.keys():
        for name in ours:
            if _differs(ours[name], theirs[name]):
                path, *values = _first_difference(ours[name], theirs[name])
                return f" > {name}{path}", *values
    return "", got, wanted


def _parts(value):
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}
