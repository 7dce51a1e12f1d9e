"""Calls the `submitting` hooks, and tells those that are context managers how each submit ended."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from typing import Self

import msgspec

from sluicegate.hooks import Hooks
from sluicegate.models.submits import NewTask, TaskRequest, meta_text

log = logging.getLogger("sluicegate")

_Entered = list[tuple[Context, AbstractContextManager[object]]]


class Submits:
    """Surrounds one call that submits tasks. Leaving it ends each submit that is still open."""

    __slots__ = ("_open", "hooks")

    def __init__(self, hooks: Sequence[Hooks]) -> None:
        self.hooks = hooks
        # The key is `id(task)`, since a batch may hold equal tasks with different answers.
        self._open: dict[int, tuple[NewTask, _Entered]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        while self._open:
            _, (_, entered) = self._open.popitem()
            _leave(entered, error)

    def begin(self, request: TaskRequest, new: NewTask) -> NewTask:
        """The task with the hooks' entries in its meta. Each hook sees those of the ones before."""
        options = {name: getattr(request, name) for name in TaskRequest.__struct_fields__}
        options.update(kind=new.draft.kind, input=msgspec.json.decode(new.draft.json), id=new.id)
        options.update(priority=new.priority, unique=new.unique)
        shown, meta = TaskRequest(**options), dict(request.meta or {})
        entered: _Entered = []
        try:
            for hook in self.hooks:
                meta.update(_enter(hook, msgspec.structs.replace(shown, meta=meta.copy()), entered))
            new = msgspec.structs.replace(new, meta=meta_text(meta))
        except BaseException as error:
            _leave(entered, error)
            raise
        if entered:
            self._open[id(new)] = new, entered
        return new

    def end(self, tasks: Iterable[object], answers: Iterable[object]) -> None:
        """Ends these tasks' submits. An answer that is an exception is its task's refusal."""
        if self._open:
            for new, answer in zip(tasks, answers, strict=False):
                if found := self._open.pop(id(new), None):
                    _leave(found[1], answer if isinstance(answer, BaseException) else None)


def _enter(hook: Hooks, request: TaskRequest, entered: _Entered) -> Mapping[str, str]:
    entries = hook.submitting(request)
    if isinstance(manager := entries, AbstractContextManager):
        # The submits of a batch overlap, so none may see the context variables that another sets.
        context = copy_context()
        entries = context.run(manager.__enter__)
        entered.append((context, manager))
    if not isinstance(entries, Mapping | None):
        raise TypeError(
            f"{type(hook).__name__}.submitting must return a mapping of strings or None,"
            f" not {type(entries).__name__}"
        )
    return entries or {}


def _leave(entered: _Entered, error: BaseException | None) -> None:
    """The outcome is already decided, so no hook may change what the submitter is told."""
    details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
    for context, manager in reversed(entered):
        try:
            context.run(manager.__exit__, *details)
        except Exception as fault:
            if fault is not error:
                log.exception("a submitting hook failed after its yield")
