"""What it means for a task to match a filter, in SQL that both stores run.

Pages, counts and the bulk rule all use `MATCHES`, so they cannot disagree. In it, `asked` is a
`Filter` and `task` is a row of the view `findable`.
"""

from sluicegate.models.filters import Filter
from sluicegate.store.commands import Blocker

_TIME, _KEY, _STAGED, _TREE = map(int, (Blocker.TIME, Blocker.KEY, Blocker.STAGED, Blocker.TREE))

# The next two are spelled as in the index `live_waiting`. HOLD is the reason for a task's wait, or
# '' if its own row does not give one.
IS_HELD = "(blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE"
HOLD = f"""CASE
    WHEN blockers & {_TIME} <> 0 AND held_claim = live.claim THEN 'code'
    WHEN blockers & {_TIME | _TREE} <> 0
        AND wait_reason IN ('time', 'signal', 'children', 'undo', 'quota') THEN wait_reason
    WHEN blockers & {_KEY | _STAGED} = {_KEY} THEN 'key' WHEN blockers & {_TIME} <> 0 THEN 'time'
    ELSE ''
END"""
HOLDS = "VALUES ('code'), ('time'), ('key'), ('signal'), ('children'), ('undo'), ('quota'), ('')"
# Pairs of a state that callers see, and one that it stands for while no node has the task.
UNCLAIMED_STATES = """VALUES ('Queued', 'Queued'), ('Queued', 'QueuedChild'),
    ('Running', 'Waiting'), ('Running', 'Sleeping'), ('Running', 'WaitingChild'),
    ('Cancelling', 'Unwinding')"""


def _state_fits(state: str) -> str:
    return f"""{state} = coalesce(asked.state, {state}) AND CASE asked.action
        WHEN 'retry' THEN {state} IN ('Failed', 'Cancelled')
        WHEN 'cancel' THEN {state} IN ('Queued', 'Running')
        WHEN 'delete' THEN {state} IN ('Succeeded', 'Failed', 'Cancelled')
        ELSE true
    END"""


def _has(words: str, word: str) -> str:
    """Whether a text of words, each between spaces, has this one. The stores share no list type."""
    return f"replace({words}, ' ' || {word} || ' ', '') <> {words}"


def _id_begins(prefix: str) -> str:
    return f"substr(task.id, 1, length({prefix})) = {prefix}"


# A row of `counts` whose tasks may match.
COUNT_FITS = f"""counts.tasks > 0 AND counts.kind = coalesce(asked.kind, counts.kind)
    AND {_state_fits("counts.state")}"""

MATCHES = f"""{_state_fits("task.state")}
    AND (asked.kind IS NULL OR task.kind = asked.kind)
    AND (asked."group" IS NULL OR task.group_name = asked."group")
    AND (asked.kinds IS NULL OR {_has("asked.kinds", "task.kind")})
    AND (asked.tree IS NULL OR {_has("task.lineage", "asked.tree")})
    AND (asked.key IS NULL OR task.key IN (asked.key, asked.namespace || asked.key))
    AND (asked.error IS NULL OR task.error_type = asked.error)
    AND (asked.parent IS NULL OR task.parent_id = asked.parent)
    AND (asked.id_prefix IS NULL OR {_id_begins("asked.id_prefix")}
        OR {_id_begins("asked.namespace || asked.id_prefix")})
    AND (asked.since IS NULL OR coalesce(task.ended_at, task.accepted_at) >= asked.since)
    AND (asked.until IS NULL OR coalesce(task.ended_at, task.accepted_at) < asked.until)
    AND (asked.roots IS NOT TRUE OR task.parent IS NULL)
    AND (asked.waiting IS NULL OR task.waiting = asked.waiting)
    AND (asked.action IS NULL OR (
        task.parent IS NULL AND coalesce(task.ended_at, task.accepted_at) <= asked.began
        AND CASE asked.action
            WHEN 'retry' THEN NOT task.has_failed_undo
                AND NOT (task.state = 'Cancelled' AND coalesce(task.error_type, '') = 'Superseded')
            -- A failed undo is work that is still owed, so only its tree's id gives that up.
            WHEN 'delete' THEN NOT CASE
                WHEN asked.ids IS NULL THEN task.has_failed_undo ELSE task.has_live_undo
            END
            -- What a task was at `began` is not kept. So one that has moved on since is left out,
            -- if the filter asks about something that can change.
            ELSE coalesce(task.retried_at, 0) <= asked.began AND (
                coalesce(asked.state, asked.waiting, asked.error) IS NULL
                OR coalesce(task.moved_at, 0) <= asked.began
            )
        END
    ))"""

# SQLite has no record types, so this turns a column `filter` of JSON into the columns of `asked`.
FILTER_COLUMNS = ", ".join(
    f"""json_extract(filter, '$.{name}') AS "{name}\"""" for name in Filter.__struct_fields__
)

IN_RULES: dict[str, object] = {
    name: value for name, value in globals().items() if name.isupper() and name[0] != "_"
}
