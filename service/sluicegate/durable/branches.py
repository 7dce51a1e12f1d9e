"""A handler's branches: its asyncio task and those that it starts, with their timers and threads.

To stop a handler cleanly, or to take it out of memory, the service has to know all that it has
going. asyncio keeps no such tree, and users start work with plain `create_task`, `timeout` and
`to_thread`. So the node wraps the loop's task factory, `call_at`, `call_later` and
`run_in_executor`. Each wrapper finds the running handler in a context variable, and notes the new
work in its `Branches`. Outside a handler, a wrapper costs one read of that variable.
"""

import asyncio
import zlib
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from sluicegate.context import Context, current_context, current_try
from sluicegate.durable.order import PendingCall
from sluicegate.durable.sleeps import Sleep, Sleeps
from sluicegate.errors import Suspended
from sluicegate.runtime import interpreter
from sluicegate.runtime.threads import call_on_loop
from sluicegate.values import digests

TIMERS_BETWEEN_SWEEPS = 100

in_durable_call: ContextVar[bool] = ContextVar("sluicegate_in_call", default=False)
"""True inside a step. What a step starts is no branch of the handler, since a replay skips it."""

_EXITS = (SystemExit, KeyboardInterrupt)


class Branch(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, to see each time that it runs, and to throw `Suspended` into it.

    An `async def` would not do as the wrapper: a cancel before its task starts would skip it.
    """

    task: asyncio.Task[Any]
    branches: "Branches | None" = None
    path = ""  # Names the branch among the handler's, in the same way on each run.
    started: Counter[int] | None = None  # The branches that it has started, by their labels.
    batch: "Batch | None" = None
    timeouts = 0  # How many timeouts the branch has started.
    started_in: BaseException | None = None  # The error that its parent was handling then.
    is_in_step = False
    call: PendingCall | None = None  # The durable call that the branch is in.
    is_guarded = False  # The task's `cancel` has been replaced; see `cancellation.py`.
    is_cancel_due = False  # A cancel is waiting for the branch to finish its cleanup.
    is_suspension_due = False  # The next cancel is thrown as `Suspended`.

    def __init__(self, coroutine: Any) -> None:
        self.coroutine = coroutine

    def send(self, value: Any = None) -> Any:
        if self.batch:
            self.batch.sort()
        return self._resume(self.coroutine.send, value)

    def throw(self, *exception: Any) -> Any:
        error = exception[0]
        if self.batch:
            self.batch.sort()
        if self.is_suspension_due:
            self.is_suspension_due, error = False, Suspended()
        try:
            return self._resume(self.coroutine.throw, error)
        finally:
            del exception, error  # The error's traceback holds this frame.

    def close(self) -> None:
        self.coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self

    __next__ = send

    def __getattr__(self, name: str) -> Any:
        return getattr(self.coroutine, name)  # Debuggers and anyio read its frame and its name.

    def parent(self) -> asyncio.Task[Any] | None:
        path, live = self.path.rpartition("/")[0], self.branches.live if self.branches else {}
        return next((task for task, each in live.items() if each.path == path), None)

    def name_child(self, child: "Branch") -> None:
        """Names it by its function and string arguments, as a loop over a set has no order."""
        texts = [each[:200] for each in interpreter.arguments_of(child) if type(each) is str]
        label = zlib.crc32(repr((getattr(child, "__qualname__", ""), texts)).encode())
        self.started = self.started or Counter()
        self.started[label] += 1
        child.path = f"{self.path}/{label:x}.{self.started[label]}"

    def detach(self) -> None:
        if self.is_guarded:
            del self.task.cancel
        self.branches = self.call = self.started_in = None
        self.is_guarded = self.is_cancel_due = False
        vars(self).pop("task", None)  # The task holds the branch.

    def _resume(self, resume: Callable[[Any], Any], value: Any) -> Any:
        if (branches := self.branches) and "task" not in vars(self):  # The task is eager.
            branches.add(self, asyncio.current_task())
        try:
            return resume(value)
        except StopIteration:
            if self.is_cancel_due and self.path:  # Whoever awaits this task has to get the cancel.
                raise asyncio.CancelledError from None
            raise
        except _EXITS as error:
            # A bare exit would stop the event loop. `endings.raised` takes it out of the group.
            raise BaseExceptionGroup("a task of the handler tried to exit", [error]) from None
        except (Suspended, BaseExceptionGroup) as error:
            if isinstance(error, Suspended) or error.split(Suspended)[1] is None:
                raise asyncio.CancelledError from None  # `gather` and its kin know only this.
            raise
        finally:
            del value
            if self.branches is not None:
                self.branches.note_activity(self)


class MainBranch(Branch):
    """The handler's own task. Its coroutine catches every exception, so `send` can be quick."""

    def send(self, value: Any = None) -> Any:
        awaited = self.coroutine.send(value)
        if self.branches is not None:
            self.branches.note_activity(self)
        return awaited

    __next__ = send


class Batch:
    """The branches of one `as_completed`, which starts them in the order of their addresses.

    A replay needs one order. The caller never sees these tasks, so before the first one runs, the
    coroutines are sorted and given to the tasks again.
    """

    def __init__(self, parent: Branch, given: Any) -> None:
        self.parent, self.given = parent, given
        self.branches: list[Branch] = []

    def sort(self) -> None:
        is_listed = isinstance(self.given, list | tuple)
        places = {id(each): place for place, each in enumerate(self.given if is_listed else ())}

        def key(coroutine: Any) -> Any:
            if is_listed:
                return places.get(id(coroutine), -1)
            name = getattr(coroutine, "__qualname__", "")
            return name, digests.digest(interpreter.arguments_of(coroutine), {})

        coroutines = sorted((each.coroutine for each in self.branches), key=key)
        for branch, coroutine in zip(self.branches, coroutines, strict=True):
            branch.coroutine, branch.batch = coroutine, None
            self.parent.name_child(branch)
        self.branches, self.given = [], None


class Timer:
    """A callback that a branch has scheduled. See `timeouts.py` for how one is adopted."""

    handle: asyncio.TimerHandle

    def __init__(self, owner: Branch | None, callback: Callable[..., object], *args: Any) -> None:
        self.owner = owner
        self.is_timeout = interpreter.is_timeout(callback)
        self.is_adopted = self.is_due = False
        if owner and self.is_timeout:
            owner.timeouts += 1
            self.name = f"in {owner.path} {owner.timeouts}"
            self.offsets = interpreter.running_offsets()
            self.state = interpreter.state_of_timeout(callback, args)
        self._callback: Callable[[], object] | None = partial(
            interpreter.firing_early(callback), *args
        )

    @property
    def is_pending(self) -> bool:
        return self._callback is not None and not self.handle.cancelled()

    def __call__(self) -> None:
        branches = self.owner.branches if self.owner and self.is_timeout else None
        self.is_due = bool(branches and branches.holds_timeout and branches.holds_timeout(self))
        if not (self.is_due or self.is_adopted):
            self.fire()

    def fire(self) -> None:
        callback, self._callback = self._callback, None
        if callback and not self.handle.cancelled():
            del self.handle  # The handle holds this timer, so the two are a reference cycle.
            callback()


class Branches:
    def __init__(self, loop: asyncio.AbstractEventLoop, main: Branch | None) -> None:
        self.loop = loop
        self.live: dict[asyncio.Task[Any], Branch] = {}
        self.own = 0  # How many live branches no step started.
        self.ended = 0  # How many such branches have ended.
        self.threads = 0
        self.sleeps = Sleeps()
        self.holds_timeout: Callable[[Timer], bool] | None = None
        self.on_activity: list[Callable[[Branch | None], None]] = []
        self._timers: list[Timer] = []
        self._batch: Batch | None = None
        if main:
            self.add(main, main.task)

    @property
    def current(self) -> Branch | None:
        return self.live.get(asyncio.current_task(self.loop))  # type: ignore[arg-type]

    @property
    def timers(self) -> list[Timer]:
        if self._timers:
            self._timers = [each for each in self._timers if each.is_pending]
        return self._timers

    @property
    def has_timeouts(self) -> bool:
        timers = self._timers  # Each durable call asks, and most handlers have none.
        return bool(timers) and any(
            each.is_timeout and each.is_pending for each in reversed(timers)
        )

    def add(self, branch: Branch, task: Any) -> None:
        if "task" not in vars(branch) or branch.branches is None:
            branch.task, branch.branches = task, self
            self.live[task] = branch
            self.own += not branch.is_in_step
            task.add_done_callback(self._remove)
            self.note_activity(branch)

    def note_activity(self, branch: Branch | None) -> None:
        """A branch has run, or with `None`, a thread has ended."""
        for callback in self.on_activity:
            callback(branch)

    def awaited_by(self, branch: Branch, *, or_some: bool = False) -> list[Branch] | None:
        """The branches that this one is blocked on, or `None` if it waits for anything else too.

        With `or_some`, whatever else it waits for is only left out.
        """
        awaited = interpreter.awaited_by(branch.task)
        if awaited == "its_tasks":
            return self._started_by(branch)
        if awaited and interpreter.is_agents_handover(branch.task, branch.parent):
            return [branch, *self._started_by(branch)]
        if isinstance(awaited, list):
            found = [self.live.get(each) for each in awaited]  # type: ignore[call-overload]
            branches = [each for each in found if each]
            return branches if or_some or (found and len(branches) == len(found)) else None
        # A lock that none of them holds is shared with other code, which may release it.
        for each in self.live.values() if awaited else ():
            is_waiting = each.call or isinstance(interpreter.awaited_by(each.task), list)
            if is_waiting and interpreter.is_inside(each.coroutine, awaited):
                return [each]
        return None

    async def until_threads_end(self) -> None:
        ended = asyncio.Event()
        self.on_activity.append(lambda _: ended.set())
        while self.threads:
            ended.clear()
            await ended.wait()

    def close(self) -> None:
        """Lets go of the tasks that outlive the handler, such as a library's background task."""
        for task, branch in self.live.items():
            task.remove_done_callback(self._remove)
            branch.detach()
        for timer in self._timers:
            timer.owner = None
        self.live, self.on_activity, self._timers = {}, [], []

    def wrap(self, coroutine: Any) -> Branch:
        branch = Branch(coroutine)
        branch.branches, branch.is_in_step, branch.path = self, in_durable_call.get(), "?"
        if (parent := self.current) and not branch.is_in_step:
            branch.started_in = interpreter.caught_error() or parent.started_in
            if parent.path in self.sleeps.counts:
                self.sleeps.counts[parent.path] = 0
            if (given := interpreter.given_to_as_completed()) is None:
                parent.name_child(branch)
                return branch
            if self._batch is None or self._batch.given is not given:
                self._batch = Batch(parent, given)
            branch.batch = self._batch
            self._batch.branches.append(branch)
        return branch

    def start_timer(self, schedule: Callable[[Timer], asyncio.TimerHandle], *call: Any) -> Any:
        timer = Timer(self.current, *call)
        timer.handle = schedule(timer)
        is_long = len(self._timers) % TIMERS_BETWEEN_SWEEPS == TIMERS_BETWEEN_SWEEPS - 1
        (self.timers if is_long else self._timers).append(timer)
        return timer.handle

    def start_sleep(self, schedule: Callable[..., Any], seconds: float, *call: Any) -> Any:
        """A sleep with no rival is left alone, unless an earlier one was held and made it late."""
        branch = self.current
        is_alone = self.own == 1 and not self.has_timeouts
        if not branch or (is_alone and branch.path not in self.sleeps.counts):
            return schedule(*call)
        return schedule(self.sleeps.add(branch.path, seconds, interpreter.is_in_loop(), *call))

    def start_thread(
        self, schedule: Callable[[Any], asyncio.Future[Any]], call: Callable[[], Any]
    ) -> asyncio.Future[Any]:
        """Cancelling the future does not stop a call that has begun, so the thread reports."""
        unclaimed = [call]  # The thread or a cancel takes it, whichever is first.
        if timed := current_try.get():
            ended: Future[None] = Future()

        def run() -> Any:
            try:
                call = unclaimed.pop()
            except IndexError:
                return None
            try:
                return call()
            finally:
                call_on_loop(self.loop, on_end)

        def give_up(_: object) -> None:
            try:
                unclaimed.pop()
            except IndexError:
                return
            on_end()

        def on_end() -> None:
            self.threads -= 1
            self.note_activity(None)
            if timed:
                timed.threads.discard(ended)
                ended.set_result(None)

        future = schedule(run)
        self.threads += 1
        if timed:
            timed.threads.add(ended)
        future.add_done_callback(give_up)
        return future

    def _started_by(self, branch: Branch) -> list[Branch]:
        prefix = f"{branch.path}/"
        return [each for each in self.live.values() if each.path.startswith(prefix)]

    def _remove(self, task: asyncio.Task[Any]) -> None:
        if branch := self.live.pop(task, None):
            self.own -= not branch.is_in_step
            self.ended += not branch.is_in_step
            self.sleeps.counts.pop(branch.path, None)
            self.note_activity(branch)
            branch.detach()


class TaskFactory:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        given = options.get("context")
        context = current_context.get() if given is None else given.get(current_context)
        if context is None and self.previous is None:  # Each of the host app's tasks comes here.
            return asyncio.Task(coroutine, loop=loop, **options)
        if context is None or not asyncio.iscoroutine(coroutine):
            return self.create(loop, coroutine, **options)
        if (branches := _branches_of(context, loop)) is None:
            return self.create(loop, Branch(coroutine), **options)
        task = self.create(loop, branch := branches.wrap(coroutine), **options)
        if not task.done():
            branches.add(branch, task)
        return task

    def create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if self.previous is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        if options.get("context") is None:  # uvloop always passes it, and old factories take none.
            options.pop("context", None)
        return self.previous(loop, coroutine, **options)

    def __getattr__(self, name: str) -> Any:
        # anyio looks at a factory's code to see if it is eager.
        return getattr(self.previous, name)


@contextmanager
def following_handlers(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    factory = TaskFactory(loop.get_task_factory())
    wrappers = {
        "call_at": _following_timers(loop, loop.call_at),
        "call_later": _following_timers(loop, loop.call_later),
        "run_in_executor": _following_threads(loop, loop.run_in_executor),
    }
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.callback(_restore, vars(loop), name, wrapper, vars(loop).get(name))
            setattr(loop, name, wrapper)
        loop.set_task_factory(factory)
        try:
            yield
        finally:
            if loop.get_task_factory() is factory:  # Otherwise someone has wrapped ours in turn.
                loop.set_task_factory(factory.previous)


def _restore(attributes: dict[str, Any], name: str, ours: object, previous: object) -> None:
    if attributes.get(name) is ours:
        attributes.update({name: previous}) if previous else attributes.pop(name)


def _branches_of(context: Context, loop: object) -> Branches | None:
    branches: Branches | None = context._run.branches_on(loop) if context._run else None
    return branches


def _following_timers(loop: object, schedule: Callable[..., Any]) -> Callable[..., Any]:
    def schedule_timer(*call: Any, **named: Any) -> Any:
        handler = current_context.get()
        if (
            handler is None
            or len(call) < 2
            or named.get("context") is not None
            or in_durable_call.get()
        ):
            return schedule(*call, **named)
        when, callback, *args = call
        is_sleep, run = interpreter.is_sleep(callback), handler._run
        if (
            (is_sleep and not (run and (run.has_branches or run.has_replay)))
            or type(callback) in (Timer, Sleep)  # One of the loop's two methods calls the other.
            or not (branches := _branches_of(handler, loop))
        ):
            return schedule(*call, **named)
        if is_sleep:
            return branches.start_sleep(partial(schedule, when, **named), *call)
        return branches.start_timer(partial(schedule, when, **named), callback, *args)

    return schedule_timer


def _following_threads(loop: object, schedule: Callable[..., Any]) -> Callable[..., Any]:
    def run_in_executor(executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        handler = current_context.get()
        is_thread = handler and isinstance(executor, ThreadPoolExecutor | None)
        if handler and is_thread and (branches := _branches_of(handler, loop)):
            return branches.start_thread(partial(schedule, executor), partial(func, *args))
        return schedule(executor, func, *args)

    return run_in_executor
