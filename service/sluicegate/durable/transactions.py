"""`ctx.transaction`: a step whose record commits together with the function's own writes.

The handler's side is `Transaction`, which the step calls in place of the function. It never knows
for sure how a COMMIT ended. So the node takes the step's outcome from the store, where the first
record wins: a failure that is stored makes a COMMIT that is still on its way fail too.

If a node freezes and loses the task, its COMMIT fails. The next run ends its database session, to
free the rows.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sluicegate.context import Context
from sluicegate.durable.replay import Caller, Replay
from sluicegate.durable.steps import Outcome, not_committed, write_result
from sluicegate.errors import InvalidCall
from sluicegate.models import machine
from sluicegate.models.records import Fence
from sluicegate.models.text import size_of
from sluicegate.values.results import ResultCodec

MOST_CONFLICTS = 100


async def prepare(replay: Replay, caller: Caller, name: str) -> tuple[Fence | None, int]:
    """For a step that has begun, returns its `Fence` and the bytes left for its result."""
    step = replay.running_steps[name]
    fence = await replay.journal.fence(name, step.digest)
    if name in replay.running_steps:
        replay.running_steps[name] = step._replace(is_fenced=fence is not None)
    return fence, replay.journal.bytes_left


class Work(NamedTuple):
    begin: Callable[[], Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def call(self, value: Any) -> Any:
        return self.function(*(() if value is None else (value,)), *self.args, **self.kwargs)


@dataclass(slots=True)
class Transaction:
    """Runs the function inside `begin()`, and has the fence add the step's record before COMMIT.

    Under a `Harness` there is no fence, and the node records the outcome as any step's.
    """

    name: str
    context: Context
    work: Work
    codec: ResultCodec
    fence: Fence | None
    bytes_left: int
    conflicts: int = 0

    def run(self) -> Outcome:
        fence, began = self.fence, machine.current.monotonic()
        while True:
            try:
                with (manager := self._manager(AbstractContextManager)) as value:
                    if fence:
                        fence.begin(connection := fence.connection_of(manager, value))
                    outcome = self._outcome(self.work.call(value))
                    if fence:
                        fence.end(connection, outcome.text, machine.current.monotonic() - began)
                    return outcome
            except Exception as error:
                if not self._should_repeat(error):
                    raise
            else:
                raise not_committed(self.name)  # The manager has swallowed an error.

    async def run_async(self) -> Outcome:
        fence, began = self.fence, machine.current.monotonic()
        while True:
            try:
                async with (manager := self._manager(AbstractAsyncContextManager)) as value:
                    if fence:
                        await fence.begin(connection := fence.connection_of(manager, value))
                    outcome = self._outcome(await self.work.call(value))
                    if fence:
                        seconds = machine.current.monotonic() - began
                        await fence.end(connection, outcome.text, seconds)
                    return outcome
            except Exception as error:
                if not self._should_repeat(error):
                    raise
            else:
                raise not_committed(self.name)

    def _manager(self, wanted: type) -> Any:
        if not isinstance(manager := self.work.begin(), wanted):
            if inspect.iscoroutine(manager):
                manager.close()
            raise InvalidCall(
                f"the transaction {self.name!r} cannot use the {type(manager).__name__} that begin"
                " gave: an async def needs one for `async with`, and a plain def one for `with`"
            )
        return manager

    def _outcome(self, result: Any) -> Outcome:
        if inspect.iscoroutine(result):
            result.close()
            raise InvalidCall(
                f"the function of the transaction {self.name!r} returned a coroutine: give an async"
                " def, and its arguments after it"
            )
        outcome = write_result(self.name, self.codec, result)
        if size_of(outcome.text) > self.bytes_left:
            raise InvalidCall(f"{self.name!r} would pass the limit on the size of a task's records")
        return outcome

    def _should_repeat(self, error: Exception) -> bool:
        """Above READ COMMITTED, the task's other records can cause a serialization failure."""
        if not (self.fence and self.fence.is_conflict(error)) or self.context.cancelled:
            return False
        self.conflicts += 1
        return self.conflicts < MOST_CONFLICTS
