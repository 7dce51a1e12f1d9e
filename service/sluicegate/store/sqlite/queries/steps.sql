-- A task's records, with their values as far as the byte budget goes. A task always gives a row.
SELECT name, number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
    total, spawned, unfinished, fails_fast, first_child,
    (SELECT id FROM tasks AS child WHERE child.seq = first_failure),
    CASE WHEN sum(length(CAST(value AS BLOB))) OVER (ORDER BY place) <= {BYTE_BUDGET}
        OR has_failed OR type = 'spawn' THEN value END
FROM tasks LEFT JOIN records USING (seq) WHERE id = :task_id
