"""A handler: a function, and the options it was declared with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sluicegate.errors import InvalidRequest
from sluicegate.handlers.retries import RetryPolicy
from sluicegate.handlers.signature import Signature
from sluicegate.models.handlers import check_name
from sluicegate.models.names import clean_name, invalid
from sluicegate.values import results
from sluicegate.values.payloads import Unencodable


@dataclass(frozen=True, slots=True)
class Handler(RetryPolicy):
    """`TaskOptions` says what each option means. Durations are seconds."""

    kind: str
    signature: Signature
    default: bool
    process: bool
    rerun: bool
    limit: int | None
    rate: tuple[int, float] | None
    queue: str
    signals: Mapping[str, Any] | None = field(hash=False)

    def __post_init__(self) -> None:
        check_name("kind", self.kind)
        if self.signals is not None:
            object.__setattr__(self, "signals", _checked_signals(self.kind, self.signals))
        if self.process and self.signature.is_async:
            raise TypeError(f"{self.kind}: process=True needs a plain def, not an async def")
        if self.process and "<" in getattr(self.signature.function, "__qualname__", ""):
            raise TypeError(f"{self.kind}: process=True needs a function at a module's top level")

    def check_signal(self, name: str, text: str) -> str:
        """The text to store for a signal, or `InvalidRequest` if the declared ones rule it out."""
        if self.signals is None:
            return text
        if name not in self.signals:
            names = ", ".join(self.signals) or "none"
            raise invalid("name", f"{name!r} is not a signal of {self.kind!r}, which takes {names}")
        try:
            return results.for_type(self.signals[name]).settle(text)
        except Unencodable as error:
            raise error.for_field("value") from None


def _checked_signals(kind: str, signals: object) -> dict[str, Any]:
    if not isinstance(signals, Mapping):
        raise TypeError(f'{kind}: signals takes a type for each name, as in {{"approval": bool}}')
    checked = {}
    for name, annotation in signals.items():
        try:
            results.for_type(annotation)
            checked[clean_name("name", name)] = annotation
        except InvalidRequest as error:
            raise ValueError(f"{kind}: {name!r:.220} cannot name a signal; {error}") from None
        except TypeError as error:
            raise TypeError(
                f"{kind}: the signal {name!r} cannot be read from JSON: {error}"
            ) from None
    return checked
