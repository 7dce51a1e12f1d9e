"""What the store is told when a task leaves memory to wait."""

from sluicegate.durable.journal import Pause
from sluicegate.store.commands import ClaimedTask, Parking

_REASONS = {"receive": "signal", "delay": "time"}


def parking_for(task: ClaimedTask, pause: Pause) -> Parking:
    """Of several waits, it shows the one that somebody can do most about: a signal comes first."""
    by_reason = {_REASONS.get(each.type, "children"): each for each in reversed(pause.awaited)}
    reason = next((each for each in ("signal", "children") if each in by_reason), "time")
    times = [pause.until, *(each.deadline for each in pause.awaited)]
    deadlines = [each for each in times if each is not None]
    return Parking(
        task.seq,
        task.claim,
        [(each.name, each.number) for each in pause.awaited],
        reason,
        (by_reason[reason].name or None) if by_reason else None,
        min(deadlines, default=None),
        "children" in by_reason,
        pause.cleanup,
    )
