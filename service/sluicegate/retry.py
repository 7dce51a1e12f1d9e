"""How a handler asks to run again."""

from datetime import timedelta

from sluicegate.models.settings import check_seconds


class Retry(Exception):
    """Raise this from a handler to free its worker, and run again as a new attempt.

    Args:
        after: Seconds, or a `timedelta`, to wait first. The default is the handler's backoff.
        counts: Whether it uses one of `retries`. If it does and none is left, the task fails.
    """

    _after: float | None = None
    _counts = True

    def __init__(self, after: float | timedelta | None = None, *, counts: bool = True) -> None:
        super().__init__(after)
        self._after = None if after is None else check_seconds("after", after)
        self._counts = bool(counts)

    @property
    def after(self) -> float | None:
        """The wait in seconds."""
        return self._after

    @property
    def counts(self) -> bool:
        return self._counts

    def __str__(self) -> str:
        wait = "" if self._after is None else f" after {self._after:g} s"
        return f"the handler asked to run again{wait}"
