"""The seam for a framework whose own task objects stand for handlers, as Django's do.

The framework declares a handler for each of its tasks. Its `Adapter` then says which handler and
input an object of its own means, wherever work is given.
"""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, TypeAlias

from msgspec import structs

from sluicegate.models.names import invalid
from sluicegate.models.submits import SUBMIT_OPTIONS, TaskRequest
from sluicegate.models.tasks import Work

Adapter: TypeAlias = Callable[[Work | None, Any], TaskRequest | None]
"""Takes a handler and its input, or a `call`. Returns `None` for work that is not its own."""

wrap_step: ContextVar[Callable[[Callable[[], Any]], Callable[[], Any]] | None] = ContextVar(
    "sluicegate_wrap_step", default=None
)
"""A handler sets this to surround each try of its steps, in the thread or task that runs it."""


def options_of(request: TaskRequest) -> dict[str, Any]:
    """The options that a request gives."""
    return {name: value for name in SUBMIT_OPTIONS if (value := getattr(request, name)) is not None}


def merged(own: TaskRequest, given: TaskRequest) -> TaskRequest:
    """An adapter's request with the caller's options, which win.

    `meta` has the entries of both, and there the adapter's win.
    """
    options = options_of(given)
    if own.meta and given.meta:
        options["meta"] = {**given.meta, **own.meta}
    return structs.replace(own, **options)


def refuse_other_options(own: TaskRequest, allowed: Collection[str]) -> None:
    """An option that the task object carries, such as a key, must not be dropped in silence."""
    for name, value in options_of(own).items():
        if name not in allowed and value != SUBMIT_OPTIONS[name].default:
            raise invalid(
                name, f"is set on {own.kind!r}, and only a submit of it could follow that"
            )
