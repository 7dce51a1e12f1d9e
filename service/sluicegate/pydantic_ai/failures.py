"""Carries Pydantic AI's own exceptions through a step's record.

A step's failure reaches the handler as `StepFailed`, but a fallback or an `except` clause goes by
an error's class. Only `Retry` and `DoNotRetry` pass through a step with their attributes. So one of
those describes the error, and every run, the first too, raises a copy made from the description.
"""

from collections.abc import Iterator
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_core import to_jsonable_python

from sluicegate import DoNotRetry, Retry

LONGEST_RETRY_AFTER = 3600

_PERMANENT = (exceptions.ModelRequestRejectedError, exceptions.ModelQuotaExceededError)


class Carrier(Exception):
    description: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.description['classes'][0].rpartition('.')[2]}: {self.description['text']}"


class TransientError(Carrier, Retry):
    pass


class PermanentError(Carrier, DoNotRetry):
    pass


def carry(error: Exception, quota: str | None) -> Carrier | None:
    """What a step raises in place of one of Pydantic AI's errors. A rate limit holds `quota`."""
    if not any(each.startswith("pydantic_ai.") for each in _classes(type(error))):
        return None
    carrier: Carrier
    if _is_permanent(error):
        carrier = PermanentError()
    else:
        after = model_error_retry_after(error, maximum=LONGEST_RETRY_AFTER)
        carrier = TransientError(after, quota=quota if _is_rate_limit(error) else None)
    carrier.description = _describe(error)
    return carrier


def rebuild(description: dict[str, Any]) -> Exception:
    """The error, as the nearest of its classes that is loaded. Nothing is imported."""
    loaded = {tuple(_classes(each)): each for each in _family(Exception)}
    names = description["classes"]
    kind = next(filter(None, (loaded.get(tuple(names[at:])) for at in range(len(names)))))
    if issubclass(kind, ExceptionGroup):
        return kind(description["args"][0], [rebuild(each) for each in description["members"]])
    error = kind.__new__(kind)
    error.args = tuple(description["args"])
    vars(error).update(description["attributes"])
    return error


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_permanent, error.exceptions))
    if isinstance(error, _PERMANENT) or is_non_retryable(error):
        return True
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else 500
    return 400 <= status < 500 and status not in (408, 409, 429)


def _is_rate_limit(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_is_rate_limit, error.exceptions))
    is_429 = isinstance(error, exceptions.ModelHTTPError) and error.status_code == 429
    return is_429 or isinstance(error, exceptions.ModelRateLimitError)


def _describe(error: Exception) -> dict[str, Any]:
    members = error.exceptions if isinstance(error, ExceptionGroup) else ()
    attributes = {name: each for name, each in vars(error).items() if not name.startswith("_")}
    return {
        "classes": _classes(type(error)),
        "text": str(error),
        "members": [_describe(each) for each in members],
        **to_jsonable_python(
            {"args": error.args, "attributes": attributes}, fallback=str, bytes_mode="base64"
        ),
    }


def _classes(kind: type) -> list[str]:
    """A class is known by all of its bases, since Pydantic AI gives some classes one name."""
    return [f"{each.__module__}.{each.__qualname__}" for each in kind.__mro__]


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
