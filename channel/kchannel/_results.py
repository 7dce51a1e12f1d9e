"""How an operation ends: the result of those that do not raise, and the errors of those that do."""

from typing import Generic, Never, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ChannelClosed(Exception):
    """The channel takes no more elements (on sending), or has no more (on receiving)."""


class ChannelCancelled(ChannelClosed):
    """The channel was cancelled. The cause given to `cancel`, if any, is `__cause__`."""


class ChannelResult(Generic[T_co]):
    """A success with a value, or a failure: full, empty or closed. True only on success."""

    __slots__ = ()

    @property
    def is_success(self) -> bool:
        return isinstance(self, Success)

    @property
    def is_failure(self) -> bool:
        """Anything but success, so a closed channel too."""
        return not isinstance(self, Success)

    @property
    def is_closed(self) -> bool:
        return isinstance(self, Closed)

    @property
    def value(self) -> T_co:
        """The element. Raises what `receive` would if closed, `RuntimeError` if full or empty."""
        raise RuntimeError(f"{self!r} has no value; check is_success first")

    @property
    def cause(self) -> BaseException | None:
        """What `close` was given, or the `ChannelCancelled` of a cancelled channel."""
        return None

    def __bool__(self) -> bool:
        return isinstance(self, Success)


class Success(ChannelResult[T_co]):
    __slots__ = ("_value",)

    def __init__(self, value: T_co) -> None:
        self._value = value

    @property
    def value(self) -> T_co:
        return self._value

    def __repr__(self) -> str:
        return f"<ChannelResult success {self._value!r}>"


class NotReady(ChannelResult[Never]):
    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<ChannelResult {self._reason}>"


class Closed(ChannelResult[Never]):
    __slots__ = ("_cause", "_traceback")

    def __init__(self, cause: BaseException | None) -> None:
        self._cause = cause
        self._traceback = None if cause is None else cause.__traceback__

    @property
    def value(self) -> Never:
        raise self.error()

    @property
    def cause(self) -> BaseException | None:
        return self._cause

    def error(self) -> BaseException:
        if self._cause is None:
            return ChannelClosed("the channel is closed")
        # Every raise lengthens a traceback, so each one starts again from the original.
        return self._cause.with_traceback(self._traceback)

    def raised(self, error: BaseException) -> bool:
        return isinstance(error, ChannelClosed) if self._cause is None else error is self._cause

    def __repr__(self) -> str:
        cause = "" if self._cause is None else f" by {self._cause!r}"
        return f"<ChannelResult closed{cause}>"


SENT = Success(None)
FULL = NotReady("full")
EMPTY = NotReady("empty")


def as_cancellation(cause: BaseException | None) -> ChannelCancelled:
    if isinstance(cause, ChannelCancelled):
        return cause
    error = ChannelCancelled("the channel was cancelled")
    error.__cause__ = cause
    return error


def check_cause(cause: object) -> None:
    if cause is not None and not isinstance(cause, BaseException):
        raise TypeError(f"cause must be an exception instance, not {cause!r}")
