-- A task's records, with their values as far as the byte budget goes. A task always gives a row.
-- Each ends with its children's counts by state, an undo's task being its one child, and
-- with whether the task's handler is over.
SELECT name, number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
    total, spawned, unfinished, fails_fast, first_child,
    (SELECT id FROM tasks AS child WHERE child.seq = first_failure),
    CASE WHEN sum(length(CAST(value AS BLOB))) OVER (ORDER BY place) <= {BYTE_BUDGET}
        OR has_failed OR type = 'spawn' THEN value END,
    digest, version, is_given_up,
    CASE
        WHEN spawned > 0 AND NOT (has_failed OR is_void OR has_dropped OR unfinished > 0)
            THEN json_object('Succeeded', spawned)
        WHEN type = 'undo' THEN (
            SELECT json_group_object(state, 1) FROM (
                SELECT {SHOWN_STATE} AS state FROM live WHERE seq = first_child
                UNION ALL SELECT state FROM endings WHERE seq = first_child
            ) AS its_task
        )
        WHEN total IS NOT NULL THEN (
            SELECT json_group_object(state, children) FROM (
                SELECT coalesce(
                    (SELECT {SHOWN_STATE} FROM live WHERE seq = child.seq),
                    (SELECT state FROM endings WHERE seq = child.seq)
                ) AS state, count(*) AS children
                FROM tasks AS child WHERE child.parent = tasks.seq AND child.record = name
                    AND child.seq BETWEEN first_child AND last_child
                GROUP BY 1
            )
        )
    END,
    NOT EXISTS (SELECT 1 FROM live WHERE seq = tasks.seq AND coalesce(verdict, 'Queued') = 'Queued')
FROM tasks LEFT JOIN records USING (seq) WHERE id = :task_id
