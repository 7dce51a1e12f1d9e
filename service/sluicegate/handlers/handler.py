"""A handler: a function, and the options it was declared with."""

import random
import re
from dataclasses import dataclass

from sluicegate.common.settings import check_count, check_seconds
from sluicegate.handlers.signature import Signature

MAX_BACKOFF = 3600.0
_NAME = re.compile(r"\w[\w.:-]{0,99}")


def check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : - (see name=)"
        )


@dataclass(frozen=True, slots=True)
class Handler:
    kind: str
    signature: Signature
    default: bool
    retries: int
    backoff: float
    timeout: float | None
    process: bool
    rerun: bool
    limit: int | None
    rate: tuple[int, float] | None

    def __post_init__(self) -> None:
        check_name("kind", self.kind)
        check_count("retries", self.retries, 0)
        check_seconds("backoff", self.backoff)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, 0.001)
        if self.limit is not None:
            check_count("limit", self.limit, 1)
        if self.rate is not None:
            if not isinstance(self.rate, tuple) or len(self.rate) != 2:
                raise ValueError(f"rate is (starts, seconds), such as (10, 60), not {self.rate!r}")
            check_count("rate's starts", self.rate[0], 1)
            check_seconds("rate's period", self.rate[1], 0.001)
        if self.process and self.signature.is_async:
            raise TypeError(f"{self.kind}: process=True needs a plain def, not an async def")
        if self.process and "<" in getattr(self.signature.function, "__qualname__", ""):
            raise TypeError(f"{self.kind}: process=True needs a function at a module's top level")

    def retry_delay(self, failures: int) -> float:
        """Seconds to wait after that many failures: doubling, jittered upwards, and capped."""
        doubled: float = self.backoff * 2 ** min(failures - 1, 64)
        ceiling = max(MAX_BACKOFF, self.backoff)
        return min(doubled, ceiling) * random.uniform(1, 1.25)
