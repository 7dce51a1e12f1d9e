"""Answers `ctx.patched`, which lets a deploy add work without changing a task's past.

Each true answer is stored as a marker. A call that has none is false until the run has caught up,
so it stays false on every replay. That also holds in a rolling deploy, where an older node may run
one pass of a handler's loop after a newer node has run others.

If a deploy removes the call that a task recorded last, the old runs count as over after two new
waits or 100 new calls, and later if it removes more.
"""

from collections import Counter

from sluicegate.durable.journal import Journal
from sluicegate.durable.order import PendingCall
from sluicegate.durable.replay import Caller, Replay
from sluicegate.models.records import RecordKey

_PREFIX = " patched "


class _Patches:
    """Matches a run's calls of `patched` with the stored markers.

    A marker is found by its place in its branch. A deploy may rename the branches, so one that
    other code made is also found by its place among all calls of that name.
    """

    def __init__(self, journal: Journal) -> None:
        self.calls: Counter[tuple[str, str | None]] = Counter()  # By name, and by branch or all.
        self.last: Counter[str] = Counter()
        self.by_place: dict[tuple[str, str | None], RecordKey] = {}
        self.used: set[RecordKey] = set()
        for key, record in journal.records.items():
            if record.name.startswith(_PREFIX):
                self.last[record.name] = max(self.last[record.name], record.number)
                self.by_place[record.name, record.digest] = key
                if record.version != journal.version:
                    self.by_place[record.name, record.value] = key


async def patched(replay: Replay, caller: Caller, name: str) -> bool:
    patches, name = replay.state(_Patches), _PREFIX + name
    patches.calls.update([(name, caller.path), (name, None)])
    in_branch = f"{caller.path} {patches.calls[name, caller.path]}"
    among_all = str(patches.calls[name, None])
    found = (patches.by_place.get((name, place)) for place in (in_branch, among_all))
    recorded = next((key for key in found if key and key not in patches.used), None)
    if not (recorded or replay.has_caught_up(caller.path)):
        return False
    patches.last[name] += not recorded
    key = recorded or (name, patches.last[name])
    patches.used.add(key)
    # The write begins before the call's turn. If another branch's record were stored first, a
    # replay after a crash would find that record with no marker, and answer false.
    written = None if recorded else replay.journal.write(key, "marker", among_all, digest=in_branch)

    async def mark(call: PendingCall) -> bool:
        if written:
            await written
            await replay.replay_if_asked(call)
        return True

    return await replay.perform(
        caller, f"{name} {key[1]}", key, mark, is_recorded=bool(recorded), is_new=not recorded
    )
