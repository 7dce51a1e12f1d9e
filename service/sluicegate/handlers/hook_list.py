"""A service's hooks, sorted by the methods that they override."""

import inspect
from collections.abc import Iterable, Mapping

import msgspec

from sluicegate.handlers.options import meta_text
from sluicegate.hooks import Hooks
from sluicegate.store.commands import NewTask
from sluicegate.tasks import TaskRequest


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

    def call_submitting(self, request: TaskRequest, new: NewTask) -> NewTask:
        """The task with the hooks' entries in its meta. Each hook sees those of the ones before."""
        options = {name: getattr(request, name) for name in TaskRequest.__struct_fields__}
        options.update(kind=new.draft.kind, input=msgspec.json.decode(new.draft.input), id=new.id)
        shown, meta = TaskRequest(**options), dict(request.meta or {})
        for each in self.submitting:
            entries = each.submitting(msgspec.structs.replace(shown, meta=meta.copy()))
            if not isinstance(entries, Mapping | None):
                raise TypeError(
                    f"{type(each).__name__}.submitting must return a mapping of strings or None,"
                    f" not {type(entries).__name__}"
                )
            meta.update(entries or {})
        return msgspec.structs.replace(new, meta=meta_text(meta))


def _overriding(name: str, hooks: list[Hooks]) -> tuple[Hooks, ...]:
    """It refuses a method whose body would never run."""
    found = []
    for each in hooks:
        method, label = getattr(each, name), f"{type(each).__name__}.{name}"
        body = inspect.unwrap(method)
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{label} must be a plain def, not an async def")
        if inspect.isgeneratorfunction(method):
            advice = "needs @contextmanager" if name == "running" else "must not yield"
            raise TypeError(f"{label} {advice}")
        if getattr(method, "__func__", None) is not getattr(Hooks, name):
            found.append(each)
    return tuple(found)
