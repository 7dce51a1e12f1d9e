"""Makes each try of a `@step` wait for the quotas that it uses.

A step that has to wait gets a backoff record with no deadline, which the store ends when the step's
turn has come. The step then asks again. Its slots go back in the commit that stores how the try
ended, so a step that does not wait costs one commit more.
"""

import threading
from collections.abc import Mapping
from typing import Any

from sluicegate.durable import steps
from sluicegate.durable.journal import Usage
from sluicegate.durable.replay import Caller, Replay
from sluicegate.errors import InvalidCall
from sluicegate.handlers import endings
from sluicegate.models.quotas import Estimate, check_units


class Meter:
    """The handler's side: what one step expects to use, and what it says that it has used."""

    def __init__(
        self, step: str, uses: Mapping[str, Estimate], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._step = step
        self.uses = uses
        self._args, self._kwargs = args, kwargs
        self._used: dict[str, int] = {}
        self._lock = threading.Lock()  # A step's own threads may report at once.

    def estimates(self) -> dict[str, int]:
        return {
            quota: self._units(quota, each(*self._args, **self._kwargs) if callable(each) else each)
            for quota, each in self.uses.items()
        }

    def add(self, quota: str, units: float) -> None:
        if quota not in self.uses:
            raise InvalidCall(
                f"the step {self._step!r} does not use the quota {quota!r}: add it to `uses`"
            )
        with self._lock:
            self._used[quota] = self._used.get(quota, 0) + self._units(quota, units)

    def take(self) -> dict[str, int]:
        with self._lock:
            used, self._used = self._used, {}
        return used

    def _units(self, quota: str, units: object) -> int:
        try:
            return check_units(f"what the step {self._step!r} uses of {quota!r}", units)
        except ValueError as error:
            raise InvalidCall(str(error)) from None


def usage_of(meter: Meter | None, error: BaseException | None) -> Usage | None:
    """What the quotas have to learn from a try that has ended, if anything."""
    holds = endings.quota_holds(error) if error else {}
    return Usage(meter.take() if meter else {}, holds) if meter or holds else None


async def acquire(replay: Replay, caller: Caller, name: str, uses: dict[str, int]) -> None:
    journal = replay.journal
    # A transaction that has committed after all has no wait, and is not run again.
    while not await journal.quotas.acquire(name, uses) and journal.records[name, 0].quota:
        await steps.until_next_try(replay, name)
