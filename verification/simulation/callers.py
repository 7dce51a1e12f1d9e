"""The calls that a world's users make, each through the public API of some process."""

import json
from contextlib import aclosing, suppress

from sluicegate import (
    InvalidRequest,
    NotRetryable,
    OutcomeUnknown,
    QueueFull,
    Rejected,
    ScheduleNotFound,
    ScheduleRefused,
    Submission,
    TaskEnded,
    TaskNotFound,
    TaskRequest,
    TaskState,
    Unavailable,
)
from sluicegate.models.records import HIDDEN_TYPES
from sluicegate.store.constants import QUOTA_PREFIX

from .handlers import LEAVES, WAYS, some_work
from .loop import SECOND

GROUPS = ["acme", "bolt"]
_REFUSALS = (
    *(NotRetryable, QueueFull, ScheduleNotFound, ScheduleRefused),
    *(TaskEnded, TaskNotFound, Unavailable),
)


class Callers:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self._checker, self._model = world.checker, world.checker.model
        self._unanswered = {}  # By id: a request that may or may not have been stored.
        self._sent = []
        self._last_steps = {}  # By schedule: its last step before the calm.
        usual = {
            self._submit: 10,
            self._submit_a_backlog: 0.7,
            self._submit_again: 2,
            self._cancel: 2,
            self._retry: 2,
            self._signal: 3,
            self._ask: 2,
            self._wait: 1,
            self._read_output: 1,
            self._steer: 2,
            self._use_a_schedule: 1,
            self._act_in_bulk: 1.5,
        }
        # Each world leaves some calls and options out, and leans on others.
        self._calls = [*usual]
        self._weights = [each * self._random.choice([0, 1, 1, 3]) for each in usual.values()]
        self._weights[0] = usual[self._submit]
        options = ("key", "group", "priority", "delay", "expires", "debounce", "unique")
        self._chances = {name: self._random.choice([0, 0.15, 0.5]) for name in options}
        self._call_some()

    def let_everything_end(self):
        """Takes away what waits for a person: pauses, schedules and signals that were not sent."""
        model, started = self._model, self._started()
        if not started or started[0].calls > 20:
            return
        process, service = started[0], started[0].service
        for is_group, name in [key for key, each in model.limits.items() if each.is_paused]:
            field = "group" if is_group else "quota" if name.startswith(QUOTA_PREFIX) else "kind"
            subject = {field: name.strip()}
            process.run(self._call, process, lambda _, each=subject: service.resume(**each))
        for name, schedule in model.schedules.items():  # Each must first show that it goes on.
            has_moved = schedule.tried_at != self._last_steps.setdefault(name, schedule.tried_at)
            if has_moved and not schedule.is_paused:
                process.run(self._call, process, lambda _, each=name: service.pause_schedule(each))
        for task in model.where(ended_at=None):
            waits = [each for each in task.records.values() if each.type == "receive"]
            if any(not each.ended_at and not each.deadline for each in waits):
                process.run(self._call, process, self._signal, task.new.id)

    def delete_kept_trees(self):
        """No prune takes a tree with a failed undo, so a person must."""
        model, started = self._model, self._started()
        kept = [root.new.id for root in model.where(parent=None) if model.failed_undos(root)]
        if kept and started and not (process := started[0]).calls:
            self._tell(process, f"deletes {kept}")
            process.run(self._call, process, lambda _: process.service.delete_many(ids=kept))

    def _started(self):
        return [each for each in self._world.processes.values() if each.has_started]

    def _call_some(self):
        world = self._world
        if world.faults.are_on and world.timeline.now < world.setup.calls_end * SECOND:
            if started := self._started():
                process, calls = self._random.choice(started), self._random.choice([1, 1, 2, 3])
                for call in self._random.choices(self._calls, self._weights, k=calls):
                    process.run(self._call, process, call)
            pace = world.setup.pace if started else 0.02
            world.timeline.after(0, pace, self._call_some)

    async def _call(self, process, call, *arguments):
        if process.is_stopping and process.role.only_connects:
            return
        process.calls += 1
        try:
            await call(process, *arguments)
        except _REFUSALS as error:
            self._tell(process, f"is refused: {type(error).__name__}: {error}")
        finally:
            process.calls -= 1

    async def _submit(self, process):
        requests = [self._some_request() for _ in range(self._random.choice([1, 1, 1, 3]))]
        self._sent += requests
        await self._send(process, requests, is_first=True)

    async def _submit_a_backlog(self, process):
        """Most of its tasks are short, so a node claims ahead."""
        ways, number = (
            self._random.choices(["quick", *WAYS], [50] + [1] * len(WAYS), k=10),
            self._world.new_number,
        )
        groups = self._random.choice([[None], GROUPS])
        requests = [
            TaskRequest("plain", way, id=f"t{number()}", group=self._random.choice(groups))
            for way in ways
        ]
        await self._send(process, requests, is_first=True)

    async def _submit_again(self, process):
        if requests := [*self._unanswered.values()][:2] or self._sent[-1:]:
            await self._send(process, requests, is_first=False)

    async def _send(self, process, requests, is_first):
        checker, since = self._checker, self._checker.commits
        for request in requests:
            self._tell(process, f"submits {_shown(request)}")
            self._unanswered[request.id] = request
            checker.sending(request.id)
        try:
            answers = await process.service.submit_many(requests)
        except OutcomeUnknown:
            raise
        except Unavailable as error:
            answers = [error] * len(requests)
        for request, answer in zip(requests, answers, strict=True):
            self._unanswered.pop(request.id, None)
            if isinstance(answer, Submission):
                verdict = "accepted" if answer.accepted else f"the same as {answer.task.id}"
                self._tell(process, f"is told that {request.id} is {verdict}")
                checker.submitted(request, answer, since)
            elif isinstance(answer, QueueFull | Unavailable):
                self._tell(process, f"is told that {request.id} is refused: {answer}")
                checker.refused(request.id)
            else:
                raise answer

    async def _cancel(self, process):
        id, since = self._some_id(ended_at=None, is_undo=False), self._checker.commits
        self._tell(process, f"cancels {id}")
        task = await process.service.cancel(id, self._random.choice([0, 0.1, None]))
        self._saw(process, task, since)
        is_stopped = task.done or task.state is TaskState.CANCELLING
        self._checker.require(is_stopped, "a cancel is stored before it is answered", id)

    async def _retry(self, process):
        state = self._random.choice([TaskState.FAILED, TaskState.FAILED, TaskState.CANCELLED])
        id, since = self._some_id(state=state, record_key=None), self._checker.commits
        repair = self._some_repair(self._model.tasks.get(id))
        self._tell(process, f"retries {id} {repair}")
        try:
            self._saw(process, await process.service.retry(id, **repair), since)
        except InvalidRequest as error:
            if error.field != "from_step":  # Another retry may have forgotten the step.
                raise

    def _some_repair(self, task):
        """A tree's new plan leaves out its failure, so that no earlier call changes."""
        repair, random = {}, self._random
        records = task.records.items() if task else ()
        names = [name for (name, _), each in records if each.type not in HIDDEN_TYPES]
        if names and random.random() < 0.7:
            repair["from_step"] = random.choice(names)
        if task and task.kind in LEAVES and random.random() < 0.3:
            repair["input"] = random.choice(WAYS)
        elif task and task.kind == "tree" and random.random() < 0.3:
            plan = json.loads(task.new.draft.json)
            repair["input"] = [call for call in plan if call[0] != "fail"]
        return repair

    async def _signal(self, process, id=None):
        id = id or self._some_id(kind="tree", ended_at=None)
        number = self._world.new_number()
        for _ in range(self._random.choice([1, 1, 2])):
            self._tell(process, f"signals {number} to {id}")
            with suppress(OutcomeUnknown):
                is_new = await process.service.signal(id, "go", number, signal_id=str(number))
                self._checker.signalled(str(number), is_new)

    async def _ask(self, process):
        id, number = self._some_id(kind="tree", ended_at=None), self._world.new_number()
        for timeout in self._random.choice([[0.5], [0, 0.5], [0.5, 0.5]]):
            self._tell(process, f"asks {number} of {id}")
            with suppress(OutcomeUnknown, TimeoutError):
                try:
                    ask = process.service.ask(
                        id, "go", number, signal_id=str(number), timeout=timeout
                    )
                    self._checker.answered(number, await ask)
                except Rejected as rejection:
                    self._checker.answered(number, str(rejection))

    async def _wait(self, process):
        id, since = self._some_id(ended_at=None), self._checker.commits
        self._tell(process, f"waits for {id}")
        self._saw(process, task := await process.service.wait(id), since)
        self._checker.require(task.done, "a wait returns only once its task is done", id)

    async def _read_output(self, process):
        id = self._some_id(kind="tree")
        self._tell(process, f"follows the output of {id}")
        task, since = self._model.tasks.get(id), self._checker.commits
        had = task and len(task.chunks)
        async with aclosing(process.service.output(id)) as output:
            chunks = [chunk async for chunk in output]
        self._tell(process, f"has read {len(chunks)} chunks of {id}")
        if task and self._model.exists(task):
            self._checker.read_output(task, chunks, had, since)

    async def _steer(self, process):
        pick, service = self._random.choice, process.service
        subject = pick([{"kind": pick(["tree", *LEAVES])}, {"group": pick(GROUPS)}])
        limits = pick([{"limit": pick([1, 2, None])}, {"rate": pick([(1, 0.2), (2, 0.5), None])}])
        if "group" in subject and self._random.random() < 0.2:
            limits = {"capacity": pick([1, None])}
        elif self._world.setup.has_quota and self._random.random() < 0.4:
            subject, limits = {"quota": "model"}, {"limit": pick([1, 2, None])}
        call = pick([service.pause, service.resume, service.set_limits])
        arguments = subject | (limits if call == service.set_limits else {})
        self._tell(process, f"calls {call.__name__} with {arguments}")
        since = self._checker.commits
        await call(**arguments)
        if call != service.set_limits:
            self._checker.steered(subject, call == service.pause, since)

    async def _use_a_schedule(self, process):
        pick, service = self._random.choice, process.service
        name = pick(["set", "set", "declared"])
        changes = [service.pause_schedule, service.resume_schedule, service.remove_schedule]
        call = pick([service.set_schedule, service.run_schedule, service.run_schedule, *changes])
        if name not in self._model.schedules or call == service.set_schedule:
            self._tell(process, f"sets the schedule {name}")
            options = {"every": 1, "catch_up": 1, "group": pick([None, *GROUPS])}
            await service.set_schedule(name, *some_work(self._random), **options)
        else:
            self._tell(process, f"calls {call.__name__} for {name}")
            await call(name)

    async def _act_in_bulk(self, process):
        pick, service, since = self._random.choice, process.service, self._checker.commits
        call = pick([service.retry_many, service.cancel_many, service.delete_many])
        states = ["Queued", "Running"] if call == service.cancel_many else ["Failed", "Cancelled"]
        kinds = ["tree", "tree", *LEAVES]
        filters = pick([{"state": pick(states)}, {"kind": pick(kinds)}, {"group": pick(GROUPS)}])
        self._tell(process, f"calls {call.__name__} with {filters}")
        count = await call(**filters)
        self._tell(process, f"is told that {call.__name__} took {count}")
        self._checker.acted(process, count, since)

    def _some_request(self):
        random, pick = self._random, self._random.choice
        wanted = {name for name, chance in self._chances.items() if random.random() < chance}
        kind, input = some_work(random)
        options = {
            "key": pick(["k1", "k2"]),
            "group": pick(GROUPS),
            "priority": pick([-1, 1]),
            "delay": pick([0.05, 0.4]),
            "expires": pick([0.01, 0.3]),
            "debounce": pick([0.05, 0.3]),
            "unique": True,
        }
        if wanted & {"debounce", "unique"}:  # These need a key, and repeats of one kind.
            kind, input = "plain", pick(WAYS)
            wanted = wanted - {"delay", "unique" if "debounce" in wanted else ""} | {"key"}
        options = {name: value for name, value in options.items() if name in wanted}
        return TaskRequest(kind, input, id=f"t{self._world.new_number()}", **options)

    def _some_id(self, **fields):
        tasks = self._model.where(**fields) or self._model.where()
        return self._random.choice(tasks).new.id if tasks else "t0"

    def _saw(self, process, task, since):
        self._tell(process, f"sees {task.id} {task.state}")
        self._checker.saw(task, since)

    def _tell(self, process, what):
        self._world.history.add(process.name, f"a caller {what}")


def _shown(request):
    names = ("key", "group", "priority", "delay", "expires", "debounce", "unique")
    options = "".join(f" {name}={value}" for name in names if (value := getattr(request, name)))
    return f"{request.id}: {request.kind}({request.input}){options}"
