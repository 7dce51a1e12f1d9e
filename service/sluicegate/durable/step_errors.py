"""Stores what a step raised, and raises the same on every run, the first included."""

from contextlib import suppress
from typing import Any

import msgspec

from sluicegate.context import Context
from sluicegate.durable.requests import Outcome
from sluicegate.errors import DoNotRetry, Retry, StepFailed
from sluicegate.handlers import endings
from sluicegate.models.records import blame
from sluicegate.models.tasks import TaskError
from sluicegate.values import payloads, results


class _Failure(msgspec.Struct, array_like=True, omit_defaults=True):
    error: TaskError
    traceback: str | None
    # `DoNotRetry` and `Retry` pass through a step as themselves, so these describe one of them.
    classes: list[str] = []  # The error's own comes first, and then its bases.
    attributes: dict[str, str] = {}


def write_failure(error: BaseException, context: Context | None = None) -> Outcome:
    ending = endings.raised(error, context)
    failure = _Failure(ending.error or TaskError(type(error).__name__, ""), ending.traceback)
    if control := endings.deciding_control(error):
        failure.classes = list(map(_name_of, type(control).__mro__))
        for name, value in {"args": control.args, **vars(control)}.items():
            with suppress(payloads.Unencodable):
                if not name.startswith("_sluicegate"):
                    failure.attributes[name] = results.for_type(Any).write(value)
    return Outcome(payloads.encode(failure), has_failed=True)


def read_failure(name: str, text: str, original: BaseException | None = None) -> BaseException:
    """`original` is kept for the log alone, since a replay could not show it to the handler."""
    failure = msgspec.json.decode(text, type=_Failure)
    error: BaseException
    if failure.classes:
        known = {_name_of(each): each for each in (*_family(DoNotRetry), *_family(Retry))}
        kind = next(known[each] for each in failure.classes if each in known)
        error = kind.__new__(kind)
        error.args = (failure.error.message,)
        for attribute, value in failure.attributes.items():
            with suppress(payloads.Unencodable, AttributeError):
                setattr(error, attribute, results.for_type(Any).read(value))
    else:
        error = StepFailed(name, failure.error, failure.traceback)
    return blame(endings.standing_for(error, failure.error, failure.traceback, original), (name, 0))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type[Exception]) -> list[type[Exception]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _family(child))]
