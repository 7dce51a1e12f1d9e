"""Short stories of an operator or an app, each of which uses one feature while faults strike.

An episode judges nothing. It only makes the history in which a rule could be broken. Its tasks
have ids of their own, which other clients leave alone.
"""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

from verification.campaign.history import seconds
from verification.campaign.work import (
    BYE,
    GROUP_LIMIT,
    NODE_TIMEOUT,
    POISON,
    QUOTA_LIMIT,
    RATE,
    Chat,
    Step,
    Write,
)

OWN_IDS = "own-"
BRIEF, SLOW, FAILS = [Step(work=0.005)], [Step(work=0.1)], [Step(work=0.02, fails=True)]


class Episodes:
    def __init__(self, cluster, random):
        self._cluster = cluster
        self._calls = cluster.calls
        self._insist = cluster.insist
        self._random = random
        self._numbers = itertools.count()

    async def pause_a_group(self):
        group = self._name()
        await self._pause("group", group, kind="coroutine", group=group)

    async def pause_a_kind(self):
        await self._pause("kind", "steered", kind="steered")

    async def limit_a_kind(self):
        async with self._setting("kind", "steered", "limit", self._random.randint(1, 3)):
            await self._finish(await self._submit(5, SLOW, kind="steered"))

    async def steer_a_kind(self):
        await self._random.choice((self.pause_a_kind, self.limit_a_kind))()

    async def limit_a_group(self):
        async with self._setting("group", group := self._name(), "limit", 2):
            await self._finish(await self._submit(GROUP_LIMIT, SLOW, group=group))

    async def crowd_a_group(self):
        await self._finish(await self._submit(2 * GROUP_LIMIT, SLOW, group=self._name()))

    async def fill_a_group(self):
        async with self._setting("group", group := self._name(), "capacity", 3):
            batches = (self._submit(2, BRIEF, group=group, delay=2) for _ in range(3))
            ids = [*itertools.chain(*await asyncio.gather(*batches))]
            await self._cancel_many(ids, group=group)

    async def rate_a_group(self):
        async with self._setting("group", group := self._name(), "rate", [2, 0.2]):
            await self._finish(await self._submit(5, BRIEF, group=group))

    async def exceed_a_rate(self):
        await self._finish(await self._submit(RATE[0] + 2, BRIEF, kind="rated"))

    async def debounce(self):
        options, ids = {"kind": "debounced", "key": self._name(), "debounce": 0.3}, []
        for count in (2, 1, 1):
            ids += await self._submit(count, SLOW, **options)
            await asyncio.sleep(self._random.choice((0, 0.05, 0.3)))
        await self._finish(ids)

    async def submit_uniquely(self):
        options = {"kind": "unique", "key": self._name(), "unique": True}
        for _ in range(2):
            prefix = self._name()  # Two clients send the same ids, as one would after a timeout.
            batches = [self._submit(2, SLOW, each, **options) for each in (prefix, prefix, None)]
            await asyncio.gather(*batches)
            await asyncio.sleep(self._random.choice((0, 0.1)))

    async def let_expire(self):
        key = self._name()
        ids = await self._submit(1, SLOW, key=key, delay=0.5)
        await self._finish(ids + await self._submit(2, BRIEF, key=key, expires=0.05))

    async def watch_schedules(self):
        """The runs of this one outlast its interval, so some ticks must be skipped."""
        body = {"kind": "tick", "input": [Step(work=0.25)], "every": 0.1, "catch_up": 1}
        await self._insist(self._calls.send, "PUT /schedules/stored", body, until=bool)
        ticks = []
        while len(ticks) < 2 or ticks[-1] - ticks[0] < 0.7:
            views = await self._insist(self._calls.schedules)
            ticks += [seconds(v.next_at) for v in views if v.name == "stored" and v.next_at]
            await asyncio.sleep(0.2)

    async def retry_by_hand(self):
        ids = await self._submit(2, FAILS, kind="fragile")
        await self._finish(ids)
        for task_id in ids:
            await self._insist(self._calls.retry, task_id, until=_is_definite)

    async def act_in_bulk(self):
        """The bystanders' ids nearly have the same prefix."""
        prefix = self._name()
        failing = await self._submit(3, FAILS, f"{prefix}a", kind="fragile")
        bystanders = await self._submit(1, FAILS, f"{prefix}b", kind="fragile")
        await self._finish(failing + bystanders)
        await self._bulk("retry", failing, id_prefix=f"{prefix}a", state="Failed")
        await self._submit(1, BRIEF, f"{prefix}c", delay=1.5)
        waiting = await self._submit(3, BRIEF, f"{prefix}d", delay=2)
        await self._cancel_many(waiting, id_prefix=f"{prefix}d")
        for task_id in waiting:  # Once it is deleted, nobody can ask what became of its attempts.
            crashed = await self._insist(self._calls.crashed_attempts, task_id)
            self._cluster.history.written_off.update(crashed)
        await self._bulk("delete", waiting, id_prefix=f"{prefix}d")

    async def send_poison(self):
        """Each bad item goes between two good ones. A task's id ends with what it is."""
        await self._cluster.reject_poison()
        prefix, tasks = self._name(), []
        for where in ("submit", "result", "step", "emit"):
            for quality in ("good", "bad", "fine"):
                is_bad = quality == "bad"
                what = Write(POISON if is_bad and where == "submit" else where, is_bad)
                tasks.append({"id": f"{prefix}{quality}-{where}", "kind": "writer", "input": what})
        # A bad item needs room in each piece of a split commit, which a full queue may never give.
        await self._finish(await self._store(tasks, waits_for_room=False))

    async def converse(self):
        await asyncio.gather(*(self._chat() for _ in range(QUOTA_LIMIT + 2)))

    async def _chat(self):
        """Two messages come at once, so a restart may find one in the mailbox."""
        chat = Chat(turns=self._random.randint(1, 2))
        task = {"id": self._name(), "kind": "tree-chat", "input": chat, "priority": 2}
        for task_id in await self._store([task]):
            first, second, last = (f"{task_id}:{each}" for each in ("easy", "hopeless", BYE))
            await self._calls.ask(self._cluster.any_node(), task_id, first, patience=0.002)
            for messages in ((first, second, second), (first, last), (first, second, last)):
                await asyncio.gather(*(self._ask(task_id, each) for each in messages))

    async def _ask(self, task_id, message):
        with suppress(TimeoutError):  # The checker reports a request that is never answered.
            await self._insist(self._calls.ask, task_id, message, until=_is_settled)

    async def _pause(self, scope, name, /, **fields):
        ids = await self._submit(2, FAILS, **fields)  # The pause may find these between attempts.
        async with self._setting(scope, name, "paused", True, afterwards=False):
            ids += await self._submit(2, BRIEF, **fields)
            for task_id in ids[-2:]:
                await self._calls.get(self._cluster.any_node(), task_id, wait=0.2)

    @asynccontextmanager
    async def _setting(self, *what, afterwards=None):
        await self._insist(self._calls.steer, *what, until=bool)
        yield
        await self._insist(self._calls.steer, *what[:-1], afterwards, until=bool)

    async def _submit(self, count, steps, prefix=None, kind="coroutine", **fields):
        prefix = prefix or self._name()
        ids = [f"{prefix}{number}" for number in range(count)]
        return await self._store([{"id": id, "kind": kind, "input": steps, **fields} for id in ids])

    async def _store(self, tasks, waits_for_room=True):
        """Resends each task until it has its answer, and returns the ids that are stored."""
        stored, rest = {}, tasks

        def is_answered(answer):
            return _is_definite(answer) or (answer.problem == "queue-full" and not waits_for_room)

        async def send(node):
            nonlocal rest
            stored.update({t["id"]: t["id"] for t in rest if self._calls.may_be_pruned(t["id"])})
            if rest := [task for task in rest if task["id"] not in stored]:
                answers = await self._calls.submit_batch(node, rest)
                stored.update({each.alias or each.id: each.id for each in answers if each.task})
                rest = [task for task, a in zip(rest, answers, strict=True) if not is_answered(a)]
            return not rest

        await self._insist(send, until=bool)
        return [stored[task["id"]] for task in tasks if task["id"] in stored]

    async def _finish(self, ids):
        """It gives up in time, as a pause that got no answer may be stored after its resume."""
        with suppress(TimeoutError):
            async with asyncio.timeout(4 * NODE_TIMEOUT):
                for task_id in ids:
                    await self._insist(self._calls.get, task_id, 1, until=_is_over)

    async def _cancel_many(self, ids, **filters):
        await self._bulk("cancel", ids, **filters)
        await self._finish(ids)

    async def _bulk(self, action, ids, **filters):
        await self._insist(self._calls.bulk, action, filters, ids, until=bool)

    def _name(self):
        return f"{OWN_IDS}{next(self._numbers)}-"


EPISODES = (
    Episodes.pause_a_group,
    Episodes.steer_a_kind,
    Episodes.limit_a_group,
    Episodes.crowd_a_group,
    Episodes.fill_a_group,
    Episodes.rate_a_group,
    Episodes.exceed_a_rate,
    Episodes.debounce,
    Episodes.submit_uniquely,
    Episodes.let_expire,
    Episodes.watch_schedules,
    Episodes.retry_by_hand,
    Episodes.act_in_bulk,
    Episodes.send_poison,
    Episodes.converse,
)


def _is_definite(answer):
    return answer.status not in (None, 503) and answer.problem != "queue-full"


def _is_settled(answer):
    return _is_definite(answer) and answer.status not in (202, 429)


def _is_over(answer):
    return answer.status == 404 or (answer.task and answer.task.done)
