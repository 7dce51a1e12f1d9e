"""A handler: a function, and the options it was declared with."""

import random
import re
from dataclasses import dataclass
from functools import partial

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
    default: bool = False
    retries: int = 0
    backoff: float = 1
    timeout: float | None = None
    process: bool = False
    rerun: bool = True
    limit: int | None = None
    rate: tuple[int, float] | None = None

    def __post_init__(self) -> None:
        keep = partial(object.__setattr__, self)  # A duration is kept as its seconds.
        check_name("kind", self.kind)
        keep("retries", check_count("retries", self.retries, 0))
        keep("backoff", check_seconds("backoff", self.backoff))
        if self.timeout is not None:
            keep("timeout", check_seconds("timeout", self.timeout, 0.001))
        if self.limit is not None:
            keep("limit", check_count("limit", self.limit, 1))
        if self.rate is not None:
            if not isinstance(self.rate, tuple | list) or len(self.rate) != 2:
                raise ValueError(f"rate is (starts, seconds), such as (10, 60), not {self.rate!r}")
            starts = check_count("rate's starts", self.rate[0], 1)
            keep("rate", (starts, check_seconds("rate's period", self.rate[1], 0.001)))
        if self.process and self.signature.is_async:
            raise TypeError(f"{self.kind}: process=True needs a plain def, not an async def")
        if self.process and "<" in getattr(self.signature.function, "__qualname__", ""):
            raise TypeError(f"{self.kind}: process=True needs a function at a module's top level")

    def retry_delay(self, failures: int) -> float:
        """Seconds to wait after that many failures: doubling, jittered upwards, and capped."""
        doubled: float = self.backoff * 2 ** min(failures - 1, 64)
        ceiling = max(MAX_BACKOFF, self.backoff)
        return min(doubled, ceiling) * random.uniform(1, 1.25)
