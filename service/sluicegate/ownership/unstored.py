"""The endings of claims, from the end of each handler until a commit has stored them."""

from collections import deque
from collections.abc import Callable
from typing import Any

from sluicegate.models.tasks import TaskError, TaskState
from sluicegate.models.text import size_of
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store import commands
from sluicegate.store.commands import ClaimId, NewHold, Parking, UnsuccessfulRun
from sluicegate.store.constants import BYTE_BUDGET
from sluicegate.store.interface import CommitRejected
from sluicegate.values import payloads

ENDINGS_PER_COMMIT = 1000

_Ended = tuple[ClaimId, str | UnsuccessfulRun | Parking]
"""A claim, with its result, its unsuccessful or what it waits for."""

# The store's own words could be rejected in turn, so only the log has them.
_REJECTED = payloads.encode(
    TaskError("InvalidResult", "the store rejected the way this attempt ended; the log says why")
)
_COMMANDS: dict[type, Callable[[list[Any]], commands.Command[None]]] = {
    str: lambda ended: commands.Succeed([(seq, claim, result) for (seq, claim), result in ended]),
    UnsuccessfulRun: lambda ended: commands.Settle([unsuccessful for _, unsuccessful in ended]),
    Parking: lambda ended: commands.Park([parking for _, parking in ended]),
}


class Unstored:
    def __init__(self, committer: Committer, on_stored: Callable[[list[ClaimId]], None]) -> None:
        self._committer = committer
        self._on_stored = on_stored
        self._waiting: deque[_Ended] = deque()
        self._holds: dict[ClaimId, tuple[NewHold, Callable[[], None]]] = {}
        self.append = self._waiting.append

    def hold(self, claim: ClaimId, detail: str, on_first_hold: Callable[[], None]) -> None:
        """Makes a hold of the claim's ending, which must leave its task waiting for a time."""
        self._holds[claim] = NewHold(*claim, detail), on_first_hold

    def add_to(self, commit: Commit) -> list[ClaimId]:
        """Returns the claims that this commit ends."""
        taken = self._take_smallest() if commit.is_probe else self._take()
        if not taken:
            return []
        for kind, command in _COMMANDS.items():
            if alike := [ended for ended in taken if type(ended[1]) is kind]:
                commit.add_items(alike, command, self._stored, self._fail_instead)
        claims = [claim for claim, _ in taken]
        if self._holds and (held := sorted(self._holds.keys() & claims)):
            commit.add_items(held, self._hold_command, self._held, self._drop_hold)
        # The store refuses an ending whose claim is over, so sending one twice is safe.
        commit.failed.append(lambda _: self._waiting.extendleft(reversed(taken)))
        if self._waiting:
            self._committer.wake()
        return claims

    def _stored(self, ended: list[_Ended], *_: object) -> None:
        self._on_stored([claim for claim, _ in ended])

    def _fail_instead(self, ended: _Ended, _: CommitRejected) -> None:
        claim, ending = ended
        cleanup = "finished" if isinstance(ending, str) else ending.cleanup
        failure = UnsuccessfulRun(*claim, TaskState.FAILED, "failed", cleanup, _REJECTED)
        if ending != failure:  # Otherwise the task stays claimed, as giving it back would rerun it.
            self.append((claim, failure))
            self._committer.wake()

    def _hold_command(self, claims: list[ClaimId]) -> commands.Hold:
        return commands.Hold([self._holds[claim][0] for claim in claims])

    def _held(self, claims: list[ClaimId], are_new: list[bool], _: int) -> None:
        for claim, is_new in zip(claims, are_new, strict=True):
            if (hold := self._holds.pop(claim, None)) and is_new:
                hold[1]()

    def _drop_hold(self, claim: ClaimId, _: CommitRejected) -> None:
        self._holds.pop(claim, None)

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
