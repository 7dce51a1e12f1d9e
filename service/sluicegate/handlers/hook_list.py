"""A service's hooks, sorted by the methods that they override."""

import inspect
from collections.abc import Iterable

from sluicegate.handlers.submits import Submits
from sluicegate.hooks import Hooks

_NO_HOOKS = Submits(())


class HookList:
    def __init__(self, hooks: Iterable[Hooks] = ()) -> None:
        given = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        for each in given:
            if not isinstance(each, Hooks):
                raise TypeError(f"hooks takes instances of a subclass of Hooks, not {each!r}")
        self.submitting = _overriding("submitting", given)
        self.running = _overriding("running", given)
        self.ended = _overriding("ended", given)
        self.done = _overriding("done", given)

    def submits(self) -> Submits:
        return Submits(self.submitting) if self.submitting else _NO_HOOKS


def _overriding(name: str, hooks: list[Hooks]) -> tuple[Hooks, ...]:
    """The hooks that override a method. Raises `TypeError` if its body would never run."""
    found = []
    for each in hooks:
        method, label = getattr(each, name), f"{type(each).__name__}.{name}"
        body = inspect.unwrap(method)
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{label} must be a plain def, not an async def")
        if inspect.isgeneratorfunction(method):
            may_yield = name in ("submitting", "running")
            advice = "needs @contextmanager" if may_yield else "must not yield"
            raise TypeError(f"{label} {advice}")
        if getattr(method, "__func__", None) is not getattr(Hooks, name):
            found.append(each)
    return tuple(found)
