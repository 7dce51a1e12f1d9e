-- What a filter can ask about a task. A subquery here runs only if the filter needs it.
CREATE TEMP VIEW findable AS
SELECT tasks.seq, id, tasks.kind, coalesce({SHOWN_STATE}, endings.state) AS state,
    ltrim(tasks.key) AS key, tasks.group_name, tasks.parent, accepted_at,
    ended_at, retried_at,
    json_extract(coalesce(live.error, endings.error), '$.type') AS error_type,
    (SELECT id FROM tasks AS above WHERE above.seq = tasks.parent) AS parent_id,
    (WITH RECURSIVE line (seq) AS (
        SELECT tasks.seq UNION ALL SELECT above.parent FROM line CROSS JOIN tasks AS above USING (seq)
    ) SELECT ' ' || group_concat(seq, ' ') || ' ' FROM line) AS lineage,
    CASE WHEN live.seq IS NOT NULL AND node IS NULL THEN coalesce(
        nullif({HOLD}, ''), (SELECT reason FROM waits WHERE seq = tasks.seq), 'node'
    ) WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_REASON} FROM records {FIRST_WAIT})
    END AS waiting,
    max(live.started_at, coalesce((SELECT max(ended_at) FROM attempts WHERE seq = tasks.seq), 0))
        AS moved_at,
    EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = tasks.seq) AS has_failed_undo,
    EXISTS (
        SELECT 1 FROM failed_undos CROSS JOIN live AS undoing ON undoing.seq = undo
        WHERE ancestor = tasks.seq
    ) AS has_live_undo
FROM tasks
    LEFT JOIN live ON live.seq = tasks.seq
    LEFT JOIN endings ON endings.seq = tasks.seq;
