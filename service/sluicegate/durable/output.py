"""Answers `ctx.emit`, so that a wake repeats no output and swallows none.

An emit has no name, so a replay has to work out which of its emits were already stored. A count
would confuse the branches of a `gather`, which may replay in another order. So each emit is counted
under its anchor: the last durable call of its own branch.

Within an anchor, equal values are matched first. An emit that matches none may be an old one with a
new value, such as a time, so it counts as new only when no old one is left unmatched. A deploy may
add or remove a call before an emit, and a loop over a set may end with another call. Either moves
the anchor, so an equal value that is still unmatched under another anchor counts too.
"""

import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from sluicegate.durable.order import PendingCall
from sluicegate.durable.replay import Caller, Replay


async def emit(replay: Replay, caller: Caller, text: str, anchor: str | None) -> None:
    """An emit inside a step has no anchor, since a replay skips the whole step."""
    # This comes before the call's turn, as even an emit that was given up must match its chunk.
    emitted = replay.journal.emit(text, anchor)
    if anchor is None:
        await emitted
        return

    async def store(call: PendingCall) -> None:
        if await emitted:
            await replay.mark_if_long(call)
            await replay.replay_if_asked(call)

    # The anchor would not do as the key: after a loop over a set, it differs from run to run.
    key = replay.numbered(f"emit {caller.path}")
    await replay.perform(caller, key, None, store, is_recorded=True, is_new=False)


def mark(anchor: str, text: str) -> str:
    """What is stored with a chunk, for a later run to know it by."""
    return f"{anchor} {zlib.crc32(text.encode()):08x}"


class EarlierEmits:
    def __init__(self, counts_by_mark: Mapping[str, int]) -> None:
        self._unmatched = Counter(counts_by_mark)
        self._left: Counter[str] = Counter()
        self._anchors: defaultdict[str, deque[str]] = defaultdict(deque)  # By a value's checksum.
        for each, count in counts_by_mark.items():
            anchor, _, checksum = each.rpartition(" ")
            self._left[anchor] += count
            self._anchors[checksum].append(anchor)
        self._held: defaultdict[str, deque[str]] = defaultdict(deque)

    def to_store(self, anchor: str, text: str) -> str | None:
        """Takes an emit, and returns the value that is now known to be new, if there is one."""
        if self._anchors and not self._unmatched[mark(anchor, text)]:
            others = self._anchors.get(mark("", text).lstrip(), ())
            while others and not self._unmatched[mark(others[0], text)]:
                others.popleft()
            anchor = others[0] if others else anchor
        if not self._left[anchor]:
            return text
        held, its_mark = self._held[anchor], mark(anchor, text)
        if self._unmatched[its_mark]:
            self._unmatched[its_mark] -= 1
            self._left[anchor] -= 1
            return held.popleft() if len(held) > self._left[anchor] else None
        if len(held) == self._left[anchor]:
            return text
        held.append(text)
        return None
