"""Answers `ctx.restart`.

A restart is a return whose result is the next input. So the run waits for its steps and children as
after any return, and only then parks the task with a `Restart`.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from sluicegate.durable import children, receives
from sluicegate.durable.journal import Suspension
from sluicegate.durable.replay import Caller, Replay
from sluicegate.handlers.endings import Ending
from sluicegate.models.records import RESULT, Restart

_RESTART = "restart"  # The digest of a kept result that is a `Restart`.


async def restart(replay: Replay, caller: Caller, input: Any) -> None:
    """Notes the input with which to start again. Of two branches that restart, the first wins."""
    draft = replay.children.own_draft(input)
    replay.restart = replay.restart or Restart(draft.input, draft.is_named, [])


def earlier_return(replay: Replay) -> Ending | None:
    """`children.earlier_return`, for a handler that may have restarted."""
    ending = children.earlier_return(replay)
    if ending and replay.journal.records[RESULT].digest == _RESTART:
        replay.restart = msgspec.json.decode(ending.result or "", type=Restart)
        receives.note_seen(replay, but_for=replay.restart.unseen)
    return ending


async def join(replay: Replay, ending: Ending, is_cancelled: bool) -> Ending | Suspension:
    """`children.join`, for a handler that may have restarted, even if it caught `Restarting`."""
    if replay.restart is None:
        return await children.join(replay, ending, is_cancelled)
    records = replay.journal.records.values()
    restart = replace(
        replay.restart,
        unseen=receives.unseen(replay),
        dropped_rows=sum(1 + (each.total or 0) for each in records),  # A child may leave an undo.
        dropped_bytes=sum(len(each.value or "") for each in records),
    )
    ending = replace(ending, result=msgspec.json.encode(restart).decode())
    joined = await children.join(replay, ending, is_cancelled, _RESTART)
    return Suspension([], restart=restart) if joined is ending else joined
