"""A handler: a function, and the options it was declared with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sluicegate.errors import InvalidRequest
from sluicegate.handlers.signature import Signature
from sluicegate.models import machine
from sluicegate.models.names import clean_name, invalid
from sluicegate.models.numbers import check_count, check_rate, check_seconds
from sluicegate.values import results
from sluicegate.values.payloads import Unencodable

DEFAULT_QUEUE = "default"
MAX_BACKOFF = 3600.0
_NAME = re.compile(r"\w[\w.:-]{0,99}")


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : -"
            + ("" if what == "queue" else " (see name=)")
        )


@dataclass(frozen=True, slots=True)
class Handler:
    kind: str
    signature: Signature
    default: bool = False
    retries: int = 0
    backoff: float = 1
    timeout: float | None = None
    process: bool = False
    rerun: bool = True
    limit: int | None = None
    rate: tuple[int, float] | None = None
    queue: str = DEFAULT_QUEUE
    signals: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        keep = partial(object.__setattr__, self)  # A duration is kept as its seconds.
        check_name("kind", self.kind)
        check_name("queue", self.queue)
        keep("retries", check_count("retries", self.retries, 0))
        keep("backoff", check_seconds("backoff", self.backoff))
        if self.timeout is not None:
            keep("timeout", check_seconds("timeout", self.timeout, 0.001))
        if self.limit is not None:
            keep("limit", check_count("limit", self.limit, 1))
        if self.rate is not None:
            keep("rate", check_rate(self.rate))
        if self.signals is not None:
            keep("signals", _checked_signals(self.kind, self.signals))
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
            raise results.signal_refusal(error) from None

    def retry_delay(self, failures: int) -> float:
        """Seconds to wait after that many failures: doubling, jittered upwards, and capped."""
        doubled: float = self.backoff * 2 ** min(failures - 1, 64)
        ceiling = max(MAX_BACKOFF, self.backoff)
        return min(doubled, ceiling) * machine.current.uniform(1, 1.25)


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
