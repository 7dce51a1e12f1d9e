-- Each group is found with one seek and counted in the index, so the errors are not parsed again.
WITH RECURSIVE types (kind, type) AS (
    SELECT kind, '' FROM counts
    WHERE state = 'Failed' AND tasks > 0 AND kind = coalesce(:of_kind, kind)
    UNION ALL SELECT kind, (
        SELECT json_extract(error, '$.type') FROM endings INDEXED BY failures
        WHERE state = 'Failed' AND kind = types.kind AND json_extract(error, '$.type') > type
        ORDER BY 1 LIMIT 1
    ) FROM types WHERE type IS NOT NULL
), failed AS NOT MATERIALIZED (
    SELECT seq, kind, json_extract(error, '$.type') AS type, ended_at, is_child
    FROM endings INDEXED BY failures WHERE state = 'Failed' AND ended_at >= :since
), grouped AS MATERIALIZED (
    SELECT * FROM (
        SELECT kind, type, (
            SELECT seq FROM failed WHERE kind = types.kind AND type = types.type
            ORDER BY ended_at DESC, is_child DESC, seq DESC LIMIT 1
        ) AS latest
        FROM types
    ) WHERE latest IS NOT NULL
), shown AS MATERIALIZED (
    SELECT grouped.*, attempt, ended_at AS last_at, (
        SELECT count(*) FROM failed WHERE kind = grouped.kind AND type = grouped.type
    ) AS tasks
    FROM grouped CROSS JOIN endings ON seq = latest
    ORDER BY tasks DESC, last_at DESC, latest DESC LIMIT :most
)
SELECT json_array(:now, (SELECT count(*) FROM grouped), json_group_array(json_array(
    kind, tasks, (SELECT sum(NOT is_child) FROM failed WHERE kind = shown.kind AND type = shown.type),
    (SELECT min(ended_at) FROM failed WHERE kind = shown.kind AND type = shown.type), last_at,
    (SELECT id FROM tasks WHERE seq = latest), (SELECT error FROM endings WHERE seq = latest),
    (SELECT traceback FROM attempts WHERE seq = latest AND number = attempt)
)))
FROM shown
