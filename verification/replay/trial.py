"""Runs one program to its end, under the parks and crashes that a seed picks."""

import asyncio
import linecache
import logging
import time
import traceback
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from random import Random
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from sluicegate import Context, Service, TaskEnded
from sluicegate.ownership import journal
from verification.simulation import seams
from verification.simulation.loop import SECOND, Timeline
from verification.simulation.process import Process
from verification.simulation.setup import Role
from verification.simulation.store import InjectedError
from verification.simulation.world import START

from .programs import NEVER
from .witness import FAILURES, Witness, is_odd

PATIENCE = 30  # A task that has not ended after so many seconds never will.
MOST_CRASHES = 2  # A third in a row rightly fails a task.


class Verdict(NamedTuple):
    violation: tuple[str, str] | None  # The rule that was broken, and how.
    history: list[str]
    counts: Counter
    ending: dict | None


class Settings(NamedTuple):
    linger: float
    replay: bool
    concurrency: int
    grace: float


IN_MEMORY = Settings(linger=NEVER, replay=False, concurrency=100, grace=0)


def judge(program, seed, database):
    verdict = _run(program, seed, database, has_faults=True)
    if verdict.violation or program.has_races:
        return verdict
    calm = _run(program, seed, database, has_faults=False)
    if calm.violation:
        return calm
    verdict.counts["comparisons with a run in memory"] += 1
    for key in {**calm.ending, **verdict.ending}:
        if (got := verdict.ending.get(key)) != (right := calm.ending.get(key)):
            return verdict._replace(violation=("differs", f"{key} is {got}, not {right}"))
    return verdict


@patch.object(journal, "LONG_RECORDS", 4)
def _run(program, seed, database, has_faults):
    if program.is_real:
        return RealTrial(program, seed, has_faults).run()
    with seams.collecting_afterwards():
        return VirtualTrial(program, seed, has_faults, database).run()


async def root(ctx: Context, has_restarted: bool = False) -> str | None:
    trial = ctx.state.world
    with trial.witness.begin(ctx, has_restarted) as run:
        return await trial.handler(ctx, ctx.state.service, run)


def blocking_root(ctx: Context, has_restarted: bool = False) -> str | None:
    trial = ctx.state.world
    with trial.witness.begin(ctx, has_restarted) as run:
        return trial.handler(ctx, ctx.state.service, run)


async def child(ctx: Context, job: tuple[str, float, str]) -> str:
    witness = ctx.state.world.witness
    result = witness.begin_child(job[0], ctx.id)
    await asyncio.sleep(job[1])
    return witness.end_work(job, result)


async def mail(place: str) -> None:
    pass


def _declare(store, settings):
    service = Service(store, version="1", node_timeout=60)
    service.configure(is_under_test=True, **settings._asdict())
    for handler in (root, blocking_root):
        service.task(retries=1, backoff=0.01)(handler)
    service.quota("shared", limit=1)
    service.task(child)
    service.task(mail)
    return service


_declare_once = cache(_declare)


def _compile(source):
    """The product reads a handler's source to find its `finally` blocks."""
    name = f"<program {hash(source):x}>"
    for old in [each for each in linecache.cache if each.startswith("<program ")]:
        del linecache.cache[old]
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"__name__": "program", "asyncio": asyncio, "FAILURES": FAILURES, "is_odd": is_odd}
    exec(compile(source, name, "exec"), names)
    return names["handler"]


class Trial:
    """The caller's side, which is the same on both loops."""

    pace = 1

    def __init__(self, program, seed, has_faults):
        self.program, self.handler = program, _compile(program.source())
        self.random = random = Random(f"trial {seed}")
        self.lines, self.counts, self.ending = [], Counter(), None
        self.witness = Witness(program, random, self.note, self.now)
        self._asked = []
        self._is_over = False
        self._sent = Counter()  # The signals, by name.
        self.settings = IN_MEMORY
        if has_faults:
            self.settings = Settings(
                linger=random.choice([0, 0, 0.02, 0.05]) * self.pace,
                replay=random.random() < 0.1,
                concurrency=random.choice([1, 2, 100, 100]),
                grace=random.choice([0, 0.1]),
            )
        self.lines.append(f"{'':>9} {self.settings}")

    def note(self, text):
        self.lines.append(f"{self.now():9.4f} {text}")

    def fail(self, message, error=None):
        """A program may leave a failed branch unread, as Python allows."""
        if not (self._is_over or ("never retrieved" in message and isinstance(error, FAILURES))):
            trace = "".join(traceback.format_exception(error)) if error else ""
            self.witness.broke("error", f"{message}\n{trace}")

    def verdict(self):
        runs = self.witness.runs
        self.counts["parks"] += sum(run.ending == "left (wait)" for run in runs)
        self.counts["retries"] += self.witness.has_retried
        self.counts["values seen"] += sum(len(run.seen) for run in runs)
        return Verdict(self.witness.violation, self.lines[:], self.counts, self.ending)

    async def call(self, service):
        witness = self.witness
        await service.submit(blocking_root if self.program.is_blocking else root, id="root")
        if task := await self._until_done(service):
            for ask in self._asked:
                try:
                    witness.asked(ask.args[-1], await ask())
                except TaskEnded:
                    witness.asked(ask.args[-1], None)
            chunks = [chunk async for chunk in service.output("root")]
            mails = [each.input for each in (await service.list(kind="mail")).tasks]
            self.ending = witness.ended(task, chunks, mails)
            if task.error and self.program.may_retry and not (self._asked or witness.violation):
                await self._repair(service)

    async def _repair(self, service):
        """Runs a failed task again from one of its calls. The steps that are left must stand."""
        if names := [each.name for each in await service.steps("root")]:
            await service.pause(kind=(await service.get("root")).kind)
            task = await service.retry("root", from_step=(name := self.random.choice(names)))
            self.note(f"it is retried from {name}")
            self.counts["retries from a step"] += 1
            steps = [each for each in await service.steps("root") if each.type == "step"]
            self.witness.repaired({each.name for each in steps if each.state == "succeeded"})
            await service.resume(kind=task.kind)
            await self._until_done(service)

    async def _until_done(self, service):
        """Returns the ended task, unless a rule is broken first."""
        witness = self.witness
        with suppress(TaskEnded):
            await self._send_signals(service)
        deadline = self.now() + PATIENCE
        while not (task := await service.get("root")).done:
            if task.waiting and task.waiting.reason == "code":
                witness.broke("held", task.waiting.detail)
            elif self.now() > deadline:
                witness.gave_up(task)
            if witness.violation:
                return None
            await asyncio.sleep(0.2 * self.pace)
        return task

    async def _send_signals(self, service):
        """A retry, or a branch that outlives a failed `gather`, may need a second set."""
        may_fail = self.program.may_retry or "except FAILURES" in self.program.source()
        names = [*self.witness.signals.elements()]
        self.random.shuffle(names)
        sent, pace = self._sent, self.pace
        for name in names * (2 if may_fail and self.program.has_races else 1):
            await asyncio.sleep(self.random.uniform(0, self.random.choice([0, 0.02, 0.3])) * pace)
            value = f"{name}:{sent[name]}"
            if self.program.asks:
                self._asked.append(
                    ask := partial(service.ask, "root", name, value, signal_id=value)
                )
                with suppress(TimeoutError):
                    await ask(timeout=0)
            else:
                await service.signal("root", name, value)
            self.note(f"the signal {value} is sent")
            sent[name] += 1


class RealTrial(Trial):
    """Threads cannot run in virtual time. A real node parks its tasks, but never crashes."""

    pace = 0.05

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._began = time.monotonic()

    def now(self):
        return time.monotonic() - self._began

    def run(self):
        logging.disable(logging.CRITICAL)
        try:
            asyncio.run(self._serve())
        finally:
            logging.disable(logging.NOTSET)
        self.counts["runs on a real loop"] += 1
        return self.verdict()

    async def _serve(self):
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self.fail(context["message"], context.get("exception"))
        )
        service = _declare(":memory:", self.settings)
        service.state = SimpleNamespace(world=self, service=service)
        async with service:
            await self.call(service)


class VirtualTrial(Trial):
    """Stands in for the simulation's `World` and `Faults`, with one node at a time and a caller."""

    def __init__(self, program, seed, has_faults, database):
        super().__init__(program, seed, has_faults)
        random = self.random
        self.database, self.timeline = database, Timeline(random)
        self.setup = SimpleNamespace(
            commit_time=random.choice([0.0002, 0.003, 0.02]),
            read_time=random.choice([0.0001, 0.002, 0.01]),
            unwound_at_once=500,
        )
        self.faults = self
        self.history = SimpleNamespace(add=lambda who, what: self.note(f"{who} {what}"))
        self._role = Role(random.choice([0, 0.03, 0.1]) * has_faults, self.settings.concurrency)
        self._caller_role = Role(0, 0, only_connects=True)
        service = _declare_once("simulated", self.settings)
        self.services = {self._role: service, self._caller_role: service}
        self._everyone = []  # Keeping the dead keeps their `finally` blocks from running.
        self._node = None
        self._faults_left = MOST_CRASHES
        self.witness.on_sight = self._maybe_strike_soon

    def run(self):
        timeline = self.timeline
        with self.database.lent_to(self), seams.installed(self):
            self._everyone.append(caller := Process(self, "caller", self._caller_role))
            caller.run(self._call_from, caller)
            while not (self._is_over or self.witness.violation):
                timeline.run_until(timeline.now + SECOND // 20)
                if self.now() > 2 * PATIENCE:
                    self.witness.broke("hung", "a call of the service never returned")
            self._is_over = True
            for process in self._everyone[1:]:
                process.loop.is_dead = True
            caller.stop()  # The service outlives the trial, and would keep an open connection.
            timeline.run_until(timeline.now + SECOND)
        return self.verdict()

    async def _call_from(self, caller):
        while not caller.has_started:
            await asyncio.sleep(0.001)
        self._start_node()
        await self.call(caller.service)
        self._is_over = True

    def _start_node(self):
        if not self._is_over:
            self._node = Process(self, f"node{len(self._everyone)}", self._role)
            self._everyone.append(self._node)

    def now(self):
        return self.timeline.now / SECOND

    # The simulation's processes and stores call these.

    def wall_clock(self):
        return START + self.timeline.now

    def seems_alive(self, name):
        return any(each.name == name and not each.loop.is_dead for each in self._everyone)

    def committed(self, process, commands, receipt):
        self.counts["commits"] += 1
        node = self._node
        if node and node is not process and node.on_hint and not node.is_hinted:
            node.is_hinted = True
            self.timeline.after(0, 0.02, node.hint)

    def remove(self, process, how):
        was_dead, process.loop.is_dead = process.loop.is_dead, True
        if not (was_dead or self._is_over):
            self.note(f"{process.name} {how}")
            self.counts["shutdowns" if how == "exits" else "crashes"] += 1
            self.witness.node_ended()
            self.timeline.after(0, self.random.choice([0.01, 0.5]), self._start_node)

    def raise_failure(self):
        pass

    def before_read(self):
        pass

    def before_commit(self, process, commands, adds_tasks):
        if self._strikes(process):
            self.remove(process, "crashes before a commit")
            raise InjectedError("SQLITE_ABORT")

    def after_commit(self, process):
        if self._strikes(process):
            self.remove(process, "crashes after a commit")

    def _maybe_strike_soon(self):
        if self._strikes(node := self._node):
            strike = self._shut_down if self.random.random() < 0.6 else self._crash
            self.timeline.after(0, self.random.choice([0, 0.002, 0.05]), strike, node)

    def _shut_down(self, node):
        self.note(f"{node.name} is told to stop")
        node.stop()

    def _crash(self, node):
        self.remove(node, "crashes")

    def _strikes(self, process):
        if not (self._faults_left and self.witness.runs):
            return False
        strikes = self.random.random() < process.role.fragility
        self._faults_left -= strikes
        return strikes
