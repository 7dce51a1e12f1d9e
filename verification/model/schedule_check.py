"""Adds schedules to a run. Nodes plan ticks as the scheduler does, but some send them late."""

from sluicegate.models.tasks import TaskDraft
from sluicegate.schedules.schedule import Schedule
from sluicegate.schedules.scheduler import plan_tick
from sluicegate.schedules.timing import read_timing
from sluicegate.store import commands
from sluicegate.store.commands import ORDER, Admit, Amendment, NewTick, Tick
from tests.support.clock import Clock

from .check import Check
from .reads import Model
from .workload import Mix, Workload

MIX = Mix(steps=200, capacity=3, batch=2, keyed=0, delayed=0, bounded=0, pauses=0.5, stages=0)
NAMES = ["a", "b:1", "b:2", "c", "d", "ü@x"]
GROUPS = [None, "acme"]


async def check_schedules(address, seed, model_type=Model):
    clock = await Clock(address).install()
    model = model_type(clock.now)
    async with ScheduleCheck(address, clock, model, ScheduleWorkload(MIX, seed, model)) as run:
        for _ in range(MIX.steps):
            await run.step()


class ScheduleWorkload(Workload):
    def __init__(self, mix, seed, model):
        super().__init__(mix, seed, model)
        self._planned = []

    def pause(self):
        """Now and then the clock jumps ahead, or steps back."""
        return self.random.choice([-20, -4, 20]) if self.chance(0.1) else super().pause()

    def commit(self, me):
        """Most commits have one shape, as SQLite compiles every rule again for each new one."""
        if self.chance(0.08):
            return super().commit(me)
        if self.chance(0.05):
            return [commands.Withdraw()]
        if self.chance(0.3):
            return [self._renew(me)]
        pick, actions = self.random, ["pause", "pause", "resume", "resume", "resume", "remove"]
        amended = pick.choices(NAMES, k=2 * self.chance(0.3))
        wanted = [
            commands.Succeed([(*each, "0") for each in self._some_claims(me, 0.6)]),
            commands.Define(
                [self._schedule() for _ in range(2 * self.chance(0.5))], len(NAMES) - 2
            ),
            commands.Amend([Amendment(name, pick.choice(actions)) for name in amended]),
            self._tick(me),
            commands.Claim(*self.slots()),
        ]
        return sorted(wanted, key=lambda each: ORDER.index(type(each)))

    def _schedule(self):
        pick = self.random
        schedule = Schedule.checked(
            pick.choice(NAMES),
            TaskDraft(self.kinds[0], '{"a":"é"}', True)
            if self.chance(0.8)
            else TaskDraft("x", "0"),
            every=2 if self.chance(0.7) else 5,
            catch_up=3 if self.chance(0.7) else None,
            group=GROUPS[self.chance(0.2)],
        )
        return schedule.to_declare() if self.chance(0.5) else schedule.to_set()

    def _tick(self, me):
        model = self._model
        found = model.due_schedules(me, 4, with_held=True)
        self._planned += [
            plan_tick(each, read_timing(each.timing), model.now) for each in found.due + found.held
        ]
        steps = [step for step in self._planned if self.chance(0.75)]
        self._planned = [
            step for step in self._planned[-12:] if step not in steps or self.chance(0.2)
        ]
        if model.schedules and self.chance(0.2):
            stored = self.random.choice([*model.schedules.values()]).stored
            task = stored.task(self.new_task().id)
            steps.append((NewTick(stored.name, stored.version, task.id), task))
        steps = {tick.name: (tick, task) for tick, task in steps}.values()
        tasks = [task for _, task in steps if task]
        return Tick(
            [tick for tick, _ in steps], Admit(tasks, self.capacity() + 1, group_capacity=1)
        )


class ScheduleCheck(Check):
    async def _look_at_commit(self, store, commands, results):
        admits = [each.admit for each in commands if isinstance(each, Tick)]
        return await super()._look_at_commit(store, [*commands, *admits], results)

    async def _compare_reads(self, me):
        await super()._compare_reads(me)
        model, pick, store = self._model, self._workload.random, self._stores[me]
        asked = pick.choice([1, 50]), pick.random() < 0.8
        self._compare("due", await store.due_schedules(*asked), model.due_schedules(me, *asked))
        every_row = model.schedule_rows(None, "", len(NAMES))
        self._compare("schedules", await store.schedules_named(NAMES), every_row)
        asked = pick.choice(GROUPS), pick.choice(["", *NAMES]), pick.choice([1, 2, 50])
        self._compare(f"page{asked}", await store.schedules(*asked), model.schedule_rows(*asked))
