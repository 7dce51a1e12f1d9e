"""Seeded clients that submit, resubmit, cancel, poll and hang up. Each keeps to one node."""

import asyncio
import itertools
from collections import deque

from verification.campaign.calls import PATIENCE
from verification.campaign.episodes import OWN_IDS
from verification.campaign.work import (
    FOREVER,
    GRACE,
    KILL_AFTER,
    NODE_TIMEOUT,
    Family,
    Order,
    Plan,
    Step,
    needs_a_process,
)

KINDS = {
    "coroutine": 70,
    "thread": 15,
    "once": 6,
    "coroutine-timed": 3,
    "thread-timed": 3,
    "limited": 1,
    "process": 0.3,
    "process-timed": 0.15,
    "no-such-kind": 0.5,
}
LATER_KINDS = {"tree": 3, "tree-retried": 2, "tree-turn": 3, "tree-process": 0.1}
TENANTS = 8
KEYS = 20

_OTHER_INPUTS = {
    list: [Step(work=0.001)],
    str: "other",
    Plan: Plan(delay=0.001),
    Family: Family(failures=9),
    Order: Order(work=0.001),
}


class Clients:
    def __init__(self, cluster):
        self.goal = 0  # they submit flat out until this many are accepted, and then trickle
        self.should_stop = False
        self._cluster = cluster
        self._calls = cluster.calls
        self._lately_started = cluster.ledger.lately_started
        self._lately_sent = deque(maxlen=200)
        self._to_signal = deque()
        self._ids = (f"task-{number}" for number in itertools.count())

    async def keep_submitting(self, node, random):
        while not self.should_stop:
            is_behind = self._calls.accepted < self.goal
            if random.random() < (0.3 if is_behind else 0.03):
                tasks = [self._task(random) for _ in range(random.randint(2, 30))]
                answers = await self._calls.submit_batch(node, tasks, _patience(random))
            else:
                wait = 0.1 if random.random() < 0.1 else 0
                task = self._task(random)
                answers = [await self._calls.submit(node, task, wait, _patience(random))]
            if not is_behind or answers[-1].status in (None, 429, 503):
                await asyncio.sleep(random.uniform(0, 0.1 if is_behind else 0.3))

    async def keep_following(self, node, random):
        while not self.should_stop:
            await asyncio.sleep(random.uniform(0, 0.08))
            if self._to_signal:
                task_id = self._to_signal.popleft()
                answer = await self._calls.signal(node, task_id, _patience(random))
                if answer.status in (None, 503):
                    self._to_signal.append(task_id)
            roll = random.random()
            if roll < 0.1 or not self._lately_sent:
                task = self._task(random)
                await asyncio.gather(
                    self._calls.submit(node, task), self._cancel(node, task["id"], random)
                )
                continue
            running = [
                attempt.id
                for attempt in self._lately_started
                if not attempt.ending and not attempt.id.startswith(OWN_IDS)
            ]
            task_id = random.choice(running or [random.choice(self._lately_sent)["id"]])
            if roll < 0.4:
                task_id = random.choice(self._lately_sent)["id"]
            if random.random() < 0.4:
                await self._cancel(node, task_id, random)
            await self._calls.get(node, task_id, random.choice((0, 0, 0.2)), _patience(random))

    async def _cancel(self, node, task_id, random):
        wait = random.choice((0, 0.05, 1, 1, 1.5 * NODE_TIMEOUT))
        await self._calls.cancel(node, task_id, wait, _patience(random))

    def _task(self, random):
        again = self._lately_sent and random.random() < 0.15 and random.choice(self._lately_sent)
        if again and not self._calls.may_be_pruned(again["id"]):
            other = _OTHER_INPUTS[type(again["input"])]
            return again if random.random() < 0.8 else again | {"input": other}
        is_current = self._cluster.is_current
        kinds = KINDS | LATER_KINDS if is_current else KINDS
        if is_current and self._cluster.database:
            kinds = kinds | {"order": 1.5}
        [kind] = random.choices([*kinds], [*kinds.values()])
        steps = [_step(kind, random) for _ in range(random.choice((1, 1, 2, 3)))]
        task = {"id": next(self._ids), "kind": kind, "input": steps}
        if kind == "tree":
            task["input"] = _plan(random, levels=3, receives=random.random() < 0.5)
            if task["input"].receives:
                self._to_signal.append(task["id"])
        elif kind == "tree-turn":
            task["input"] = "hopeless" if random.random() < 0.2 else "easy"
        elif kind.startswith("tree"):
            task["input"] = _family(random)
        elif kind == "order":
            task["input"] = Order(random.choice((0, 0.02, 0.2)), commits=random.random() < 0.7)
        # A tree or a process can wait for long, and would hold up all that have its key.
        elif not needs_a_process(kind) and random.random() < 0.05:
            task["key"] = f"key-{random.randrange(KEYS)}"
        if is_current and random.random() < 0.2:
            task["group"] = f"tenant-{min(random.randrange(TENANTS), random.randrange(TENANTS))}"
        if is_current and not kind.startswith("tree") and random.random() < 0.05:
            task["expires"] = random.choice((0.01, 0.1, 1))
        if random.random() < 0.05:
            task["delay"] = random.uniform(0, 0.3)
        if random.random() < 0.1:
            task["priority"] = 1
        self._lately_sent.append(task)
        return task


def _step(kind, random):
    work = random.choice((0, 0, 0, 0.005, 0.03, 0.15)) if random.random() < 0.99 else 4 * GRACE
    if needs_a_process(kind):
        work += 0.1
    cleanup = random.choice((0, 0, 0, 0, 0.005, 0.1))
    if kind.endswith("-timed") and random.random() < 0.4:
        work = FOREVER
        if kind == "process-timed" and random.random() < 0.3:
            cleanup = 4 * KILL_AFTER
    return Step(work, cleanup, fails=random.random() < 0.1, stubborn=random.random() < 0.1)


def _plan(random, levels, receives=False):
    children = random.choice((0, 1, 1, 2)) if levels > 2 else 0
    return Plan(
        children=[_plan(random, levels - 1) for _ in range(children)],
        leaves=[
            [_step("leaf", random) for _ in range(2)] for _ in range(random.choice((0, 1, 2, 3)))
        ],
        awaits_children=random.random() < 0.7,
        cancels_a_child=random.random() < 0.2,
        delay=random.choice((0, 0, 0.02, 0.2)),
        receives=receives,
        fails=random.random() < 0.25,
    )


def _family(random):
    return Family(
        leaves=[[_step("leaf", random) for _ in range(2)] for _ in range(random.randint(1, 3))],
        leaf_kind="process-leaf" if random.random() < 0.04 else "leaf",
        failures=random.choice((0, 1, 1, 2)),
    )


def _patience(random):
    return random.choice((0, 0.002, 0.02)) if random.random() < 0.08 else PATIENCE
