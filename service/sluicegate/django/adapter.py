"""Makes a `TaskRequest` of a Django task, for an enqueue or for any call that takes a handler."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from typing import Any

from django import tasks
from django.utils import timezone
from msgspec import UNSET

from sluicegate import Call, InvalidRequest, TaskRequest
from sluicegate.django import declarations, results
from sluicegate.django.declarations import AnyTask
from sluicegate.django.signatures import Parameters
from sluicegate.models.submits import RootOptions

_SCALARS = frozenset([str, int, float, bool, type(None)])


def request_for(work: Any, input: Any, kind_of: Callable[[AnyTask], str]) -> TaskRequest | None:
    """`None` if the work is no Django task. Raises `InvalidRequest` for arguments with no JSON."""
    task = work.handler if isinstance(work, Call) else work
    if not isinstance(task, tasks.Task):
        return None
    if task is work:
        args, kwargs = _arguments(task, input)
    elif input is UNSET:
        args, kwargs = work.args, work.kwargs
    else:
        raise InvalidRequest("input: give either a call or an input, not both", "input")
    try:
        stored = as_input(args, kwargs)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"input: {error}", "input") from None
    return TaskRequest(kind_of(task), stored, **submit_options(task))


def as_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    # Django's round trip changes no scalar, and would take a third of a large enqueue's time.
    if _SCALARS.issuperset(map(type, (*args, *kwargs.values()))):
        return {"args": [*args], "kwargs": {**kwargs}}
    return {"args": results.as_json(args), "kwargs": results.as_json(kwargs)}


def submit_options(task: AnyTask) -> dict[str, Any]:
    given: dict[str, Any] = {"priority": int(task.priority)}
    given |= declarations.options_of(task, RootOptions)
    if moment := task.run_after:
        if timezone.is_naive(moment):
            moment = timezone.make_aware(moment, timezone.get_default_timezone())
        meta = {**given.get("meta", {}), results.RUN_AFTER: moment.isoformat()}
        given |= {"run_at": moment.astimezone(UTC), "meta": meta}
    return given


def _arguments(task: AnyTask, input: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """As for any handler, an input is the only argument, or a mapping of several by name."""
    if input is UNSET:
        return (), {}
    parameters = Parameters.of(task)
    names = parameters.names or parameters.by_position
    if isinstance(input, Mapping) and len(names) > 1:
        return (), input
    return ((), {names[0]: input}) if names and parameters.most == 0 else ((input,), {})
