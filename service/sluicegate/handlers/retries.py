"""When work that has failed is tried again, for handlers and for `@step` functions alike."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, overload

from sluicegate.context import current_context, current_meter
from sluicegate.errors import InvalidCall
from sluicegate.handlers import callables
from sluicegate.handlers.endings import Ending, name_of
from sluicegate.models import machine
from sluicegate.models.handlers import STEP_OPTIONS, StepOptions
from sluicegate.models.options import checked
from sluicegate.models.quotas import Estimate

F = TypeVar("F", bound=Callable[..., Any])

MAX_BACKOFF = 3600.0

_POLICY = "_sluicegate_policy"

# The name of the running step, unless its function is a `@step`.
plain_step: ContextVar[str | None] = ContextVar("sluicegate_plain_step", default=None)


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """`RetryOptions` says what each option means. Durations are seconds."""

    retries: int
    backoff: float
    max_backoff: float | None
    retry_on: tuple[type[BaseException], ...] | None
    timeout: float | None

    def is_worth_retrying(self, ending: Ending) -> bool:
        """Classes are compared by name, as an error may come from a record or another process."""
        if ending.is_permanent or self.retry_on is None:
            return not ending.is_permanent
        names = set(map(name_of, self.retry_on))
        return not any(map(names.isdisjoint, ending.error_classes))

    def retry_delay(self, failures: int) -> float:
        """Seconds to wait after that many failures: doubling, jittered upwards, and capped."""
        doubled: float = self.backoff * 2 ** min(failures - 1, 64)
        jitter = machine.current.uniform(1, 1.25)
        if self.max_backoff is None:
            return min(doubled, max(MAX_BACKOFF, self.backoff)) * jitter
        return min(doubled * jitter, self.max_backoff)


@dataclass(frozen=True, slots=True)
class StepPolicy(RetryPolicy):
    uses: Mapping[str, Estimate] | None


@overload
def step(function: F, /, **options: Unpack[StepOptions]) -> F: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[F], F]: ...
def step(function: Any = None, /, **options: Any) -> Any:
    """Give a function its own retries, timeout and quotas, for when `ctx.step` calls it.

    Any other call of the function is an ordinary one, but it raises `InvalidCall` in a step that is
    no `@step`, or where a task would get past its quotas. See `StepOptions`.

    Raises `TypeError` or `ValueError` if an option is not valid.
    """
    policy = StepPolicy(**checked("step", options, STEP_OPTIONS))

    def declare(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(declare(function.__func__))
        if not callable(function):
            raise TypeError(
                f"step takes a function, and options by keyword, not {function!r:.100}:"
                " write @step(retries=3), and name each call in ctx.step(name, function)"
            )
        wrapper = _wrap(function, policy)  # One function may be given several policies.
        setattr(wrapper, _POLICY, policy)
        return wrapper

    return declare if function is None else declare(function)


def policy_of(function: Callable[..., Any]) -> StepPolicy | None:
    """The options of a `@step` function, even under a `partial` or another decorator."""
    if inspect.isfunction(function) and not vars(function):  # Most steps take this quick way.
        return None
    found = (getattr(each, _POLICY, None) for each in callables.layers(function))
    return next((each for each in found if isinstance(each, StepPolicy)), None)


def _wrap(function: Callable[..., Any], policy: StepPolicy) -> Callable[..., Any]:
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        _check_call(function, policy)
        return await function(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        _check_call(function, policy)
        return function(*args, **kwargs)

    return functools.wraps(function)(call_async if callables.is_async(function) else call)


def _check_call(function: Callable[..., Any], policy: StepPolicy) -> None:
    """Tries and quotas are a whole step's, so a part of a step cannot have its own."""
    inner = getattr(function, "__name__", "function")
    if outer := plain_step.get():
        raise InvalidCall(
            f"the step {outer!r} calls {inner}, whose @step options would not apply: write"
            f" ctx.step({outer!r}, {inner}, ...), or put @step on the function that calls it"
        )
    if policy.uses and current_context.get():
        meter = current_meter.get()
        if missing := policy.uses.keys() - (meter.uses if meter else ()):
            raise InvalidCall(
                f"{inner} would not wait for the quota {min(missing)!r}: call it as"
                f" ctx.step(name, {inner}, ...), or from a @step that uses that quota"
            )
