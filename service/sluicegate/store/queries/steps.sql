-- A task's records, with their values as far as the byte budget goes. One value that is larger than
-- the budget uses none of it. A task always gives a row.
-- Each row ends with the record's children counted by state (an undo's task is its one child), and
-- with whether the task's handler is over.
QUERY (task_id text) RETURNS (
    name text, number integer, type text, change bigint, place bigint, started_at bigint,
    deadline bigint, ended_at bigint, has_failed boolean, is_void boolean, total integer,
    spawned integer, unfinished integer, fails_fast boolean, first_child bigint, first_failure text,
    value text, digest text, version text, is_given_up boolean, tries integer,
    child_states json, is_over boolean
) AS
SELECT name, number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
    total, spawned, unfinished, fails_fast, first_child,
    (SELECT id FROM sluicegate.tasks AS child WHERE child.seq = first_failure),
    CASE WHEN {VALUE_BYTES} <= {BYTE_BUDGET} AND {BYTE_BUDGET} >= sum({VALUE_BYTES})
        FILTER (WHERE {VALUE_BYTES} <= {BYTE_BUDGET}) OVER (ORDER BY place)
        OR has_failed OR type = 'spawn' THEN value END,
    digest, version, is_given_up, tries,
    CASE
        WHEN spawned > 0 AND NOT (has_failed OR is_void OR has_dropped OR unfinished > 0)
            THEN {JSON_OBJECT}('Succeeded', spawned)
        WHEN type = 'undo' THEN (
            SELECT {JSON_OBJECT_AGG}(state, 1) FROM (
                SELECT {SHOWN_STATE} AS state FROM sluicegate.live WHERE seq = first_child
                UNION ALL SELECT state FROM sluicegate.endings WHERE seq = first_child
            ) AS its_task
        )
        WHEN total IS NOT NULL THEN (
            SELECT coalesce({JSON_OBJECT_AGG}(state, children), '{}') FROM (
                SELECT coalesce(
                    (SELECT {SHOWN_STATE} FROM sluicegate.live WHERE seq = child.seq),
                    (SELECT state FROM sluicegate.endings WHERE seq = child.seq)
                ) AS state, count(*) AS children
                FROM sluicegate.tasks AS child
                WHERE child.parent = tasks.seq AND child.record = name AND {IS_IN_RECORD}
                GROUP BY 1
            ) AS counted
        )
    END,
    (SELECT coalesce(verdict, 'Queued') = 'Queued' FROM sluicegate.live WHERE seq = tasks.seq)
        IS NOT TRUE
FROM sluicegate.tasks LEFT JOIN sluicegate.records ON records.seq = ANY (ARRAY[tasks.seq])
WHERE id = :task_id
