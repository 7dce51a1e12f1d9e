"""Names an agent's durable calls, in the same way on every run of the handler.

A name is a path, such as `support-2/1/refund/call_7`: the handler's second run of the agent
`support`, its first model request, and a tool with the id of its call. The model's answer is
recorded with those ids, so tools that run in parallel keep their names in any order.
"""

import asyncio
import hashlib
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic_ai import RunContext

from sluicegate import Context

T = TypeVar("T")

MAX_NAME = 200

scope: ContextVar[str] = ContextVar("sluicegate_agent_scope", default="")
"""The path of the agent run or the tool call that this code is part of."""


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    entered = variable.set(value)
    try:
        yield
    finally:
        variable.reset(entered)


def durable_context() -> Context | None:
    """The running task's context, if this code may make durable calls."""
    ctx = Context.current()
    return None if ctx is None or ctx.in_step else ctx


class Names:
    """What the agents in one run of a handler share. A replay starts with a new one."""

    def __init__(self) -> None:
        self._paths: dict[str | None, str] = {}  # By run id.
        self._uses: Counter[str] = Counter()
        self.subjects: dict[str | None, object] = {}  # By run id.
        self.approving = asyncio.Lock()

    @staticmethod
    def of(ctx: Context) -> "Names":
        return _by_context.get(ctx) or _by_context.setdefault(ctx, Names())

    def start_run(self, agent: str) -> str:
        """Numbers a run, and returns its id.

        The path would not do as the id. Pydantic AI refuses an id that the history already has,
        and a history outlives its numbers, through `ctx.restart` or the app's own database.
        """
        path, run_id = f"{scope.get()}/{agent}".lstrip("/"), str(uuid.uuid4())
        self._uses[path] += 1
        self._paths[run_id] = f"{path}-{self._uses[path]}"
        return run_id

    def run(self, run_id: str | None) -> str:
        """A run that was given a `run_id` has that as its path."""
        return self._paths.get(run_id) or str(run_id)

    def call(self, run: RunContext[Any], what: str) -> str:
        path = f"{self.run(run.run_id)}/{run.run_step}/{what}"
        return f"{path}/{run.tool_call_id}" if run.tool_call_id else path

    def take(self, path: str) -> str:
        """A valid name that this run of the handler has not used."""
        self._uses[path] += 1
        name = path if self._uses[path] == 1 else f"{path}#{self._uses[path]}"
        if len(name) <= MAX_NAME and name.isprintable() and name == name.strip():
            return name
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
        return f"{''.join(filter(str.isprintable, name)).strip()[: MAX_NAME - 17]}~{digest}"


_by_context: WeakKeyDictionary[Context, Names] = WeakKeyDictionary()


async def recorded_key(ctx: Context, path: str) -> str:
    """A key that a replay gets again. Unlike a name, it does not come back after a restart."""
    return await ctx.step(Names.of(ctx).take(path), _new_key)


async def _new_key() -> str:
    return uuid.uuid4().hex[:16]
