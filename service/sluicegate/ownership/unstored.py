"""The endings of claims, from the end of each handler until a commit has stored them."""

from collections import deque
from collections.abc import Callable
from functools import partial

from sluicegate.common.text import size_of
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store import commands
from sluicegate.store.commands import ClaimId, Parking, Setback
from sluicegate.store.constants import BYTE_BUDGET

ENDINGS_PER_COMMIT = 1000

_Ended = tuple[ClaimId, str | Setback | Parking]
"""A claim, with its result, its setback or what it waits for."""


class Unstored:
    def __init__(
        self, committer: Committer, on_stored: Callable[[list[ClaimId], None, int], None]
    ) -> None:
        self._committer = committer
        self._on_stored = on_stored
        self._waiting: deque[_Ended] = deque()
        self.append = self._waiting.append

    def add_to(self, commit: Commit) -> list[ClaimId]:
        """Returns the claims that this commit ends."""
        taken = self._take_smallest() if commit.is_probe else self._take()
        if not taken:
            return []
        claims = [claim for claim, _ in taken]
        results = [(seq, claim, end) for (seq, claim), end in taken if isinstance(end, str)]
        added: list[commands.Command[None]] = [commands.Succeed(results)] if results else []
        if len(results) < len(taken):
            if setbacks := [end for _, end in taken if isinstance(end, Setback)]:
                added.append(commands.Settle(setbacks))
            if parkings := [end for _, end in taken if isinstance(end, Parking)]:
                added.append(commands.Park(parkings))
        for command in added:
            commit.add(command, partial(self._on_stored, claims) if command is added[-1] else None)
        # The store refuses an ending whose claim is over, so sending one twice is safe.
        commit.failed.append(lambda _: self._waiting.extendleft(reversed(taken)))
        if self._waiting:
            self._committer.wake()
        return claims

    def _take(self) -> list[_Ended]:
        taken: list[_Ended] = []
        size = 0
        for _ in range(min(len(self._waiting), ENDINGS_PER_COMMIT)):
            taken.append(ended := self._waiting.popleft())
            if (size := size + _size(ended)) >= BYTE_BUDGET:
                break
        return taken

    def _take_smallest(self) -> list[_Ended]:
        """A result that still fits the disk is saved, even while a larger one does not."""
        if not self._waiting:
            return []
        self._waiting.remove(smallest := min(self._waiting, key=_size))
        return [smallest]


def _size(ended: _Ended) -> int:
    end = ended[1]
    return size_of(end if isinstance(end, str) else getattr(end, "traceback", None))
