"""The options of a handler, each with its default, its check and its help."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from sluicegate.models.options import RATE, UNCHECKED, Constraint, Option, count, declared, seconds
from sluicegate.models.quotas import Uses, check_uses
from sluicegate.models.tasks import Duration

DEFAULT_QUEUE = "default"
_NAME = re.compile(r"\w[\w.:-]{0,99}")


def check_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : -"
            + (" (see name=)" if what == "kind" else "")
        )
    return name


def _check_errors(name: str, given: Any) -> tuple[type[BaseException], ...]:
    errors = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in errors):
        raise ValueError(
            f"{name} must be an exception class or a tuple of them, not {given!r:.100}:"
            " to decide by more than the class, catch the error and raise Retry or DoNotRetry"
        )
    return errors


_TRUTH = Constraint(lambda _, value: bool(value))


class RetryOptions(TypedDict, total=False):
    """What steps and handlers both take."""

    retries: Annotated[int, Option(count(0), "How many more attempts follow a failure.", default=0)]
    backoff: Annotated[
        Duration, Option(seconds(), "The wait before the first retry. It doubles.", default=1)
    ]
    max_backoff: Annotated[
        Duration | None, Option(seconds(), "The longest such wait. By default, about an hour.")
    ]
    retry_on: Annotated[
        type[BaseException] | tuple[type[BaseException], ...] | None,
        Option(Constraint(_check_errors), "Retry only these exceptions, timeouts and `Retry`."),
    ]
    timeout: Annotated[
        Duration | None, Option(seconds(0.001), "How long an attempt may run before it fails.")
    ]


class StepOptions(RetryOptions, total=False):
    """What `@step` takes."""

    uses: Annotated[
        Uses | None,
        Option(Constraint(check_uses), "The units of each quota, or a function of the arguments."),
    ]


class RunOptions(RetryOptions, total=False):
    """How a handler's tasks are run. Django's `task` takes these too."""

    process: Annotated[
        bool, Option(_TRUTH, "Run this plain def in a process, not a thread.", default=False)
    ]
    rerun: Annotated[
        bool, Option(_TRUTH, "Run it again after a crash that left it half done.", default=True)
    ]
    limit: Annotated[int | None, Option(count(1), "How many may run at once, across all nodes.")]
    rate: Annotated[
        tuple[int, Duration] | None, Option(RATE, "So many starts in a period, across all nodes.")
    ]
    signals: Annotated[
        Mapping[str, Any] | None, Option(UNCHECKED, "The type of each signal. Others are refused.")
    ]


class TaskOptions(RunOptions, total=False):
    """What `@service.task` takes. Each but `name` is a field of `Handler`."""

    name: Annotated[str | None, Option(UNCHECKED, "The kind. By default, the function's name.")]
    default: Annotated[bool, Option(_TRUTH, "Take the requests that name no kind.", default=False)]
    queue: Annotated[
        str,
        Option(Constraint(check_name), "Only nodes of this queue run it.", default=DEFAULT_QUEUE),
    ]


STEP_OPTIONS = declared(StepOptions)
TASK_OPTIONS = declared(TaskOptions)
