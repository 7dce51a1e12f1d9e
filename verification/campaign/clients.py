"""Seeded clients that submit, resubmit, cancel, poll and hang up. Each keeps to one node."""

import asyncio
import itertools
from collections import deque

from verification.campaign.calls import PATIENCE
from verification.campaign.work import FOREVER, GRACE, KILL_AFTER, NODE_TIMEOUT, Plan, Step

KINDS = {
    "coroutine": 70,
    "thread": 15,
    "once": 6,
    "coroutine-timed": 3,
    "thread-timed": 3,
    "tree": 3,
    "limited": 1.5,
    "process": 0.6,
    "process-timed": 0.4,
    "no-such-kind": 0.5,
}
KEYS = 20


class Clients:
    def __init__(self, cluster):
        self.goal = 0  # they submit flat out until this many are accepted, and then trickle
        self.should_stop = False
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
            running = [attempt.id for attempt in self._lately_started if not attempt.ending]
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
        if self._lately_sent and random.random() < 0.15:
            again = random.choice(self._lately_sent)
            other = Plan(delay=0.001) if again["kind"] == "tree" else [Step(work=0.001)]
            return again if random.random() < 0.8 else again | {"input": other}
        [kind] = random.choices([*KINDS], [*KINDS.values()])
        steps = [_step(kind, random) for _ in range(random.choice((1, 1, 2, 3)))]
        task = {"id": next(self._ids), "kind": kind, "input": steps}
        if kind == "tree":
            task["input"] = _plan(random, levels=3, receives=random.random() < 0.5)
            if task["input"].receives:
                self._to_signal.append(task["id"])
        # A tree takes no key, as one whose signal was refused would hold it until the audit.
        elif random.random() < 0.05:
            task["key"] = f"key-{random.randrange(KEYS)}"
        if random.random() < 0.05:
            task["delay"] = random.uniform(0, 0.3)
        if random.random() < 0.1:
            task["priority"] = 1
        self._lately_sent.append(task)
        return task


def _step(kind, random):
    work = random.choice((0, 0, 0, 0.005, 0.03, 0.15)) if random.random() < 0.99 else 4 * GRACE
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
        delay=random.choice((0, 0, 0.02, 0.2)),
        receives=receives,
        fails=random.random() < 0.25,
    )


def _patience(random):
    return random.choice((0, 0.002, 0.02)) if random.random() < 0.08 else PATIENCE
