-- Each part reads an index that holds only what is wrong, and stops at a bound.
WITH RECURSIVE types (kind, type) AS (
    SELECT kind, '' FROM lanes WHERE failed > 0
    UNION ALL SELECT kind, (
        SELECT json_extract(error, '$.type') FROM endings INDEXED BY failures
        WHERE state = 'Failed' AND kind = types.kind AND json_extract(error, '$.type') > type
        ORDER BY 1 LIMIT 1
    ) FROM types WHERE type IS NOT NULL
), failed AS NOT MATERIALIZED (
    SELECT kind, json_extract(error, '$.type') AS type, ended_at
    FROM endings INDEXED BY failures WHERE state = 'Failed'
), errors AS MATERIALIZED (
    SELECT kind, type, (
        SELECT json_array(count(*), sum(ended_at >= :now - {RECENT})) FROM (
            SELECT ended_at FROM failed
            WHERE kind = types.kind AND type = types.type AND ended_at >= :now - {ROLLUPS_KEPT}
            ORDER BY ended_at DESC LIMIT {MOST_FAILURES}
        )
    ) AS counted, (
        SELECT min(ended_at) FROM failed
        WHERE kind = types.kind AND type = types.type AND ended_at >= :now - {ROLLUPS_KEPT}
    ) AS first_at
    FROM types
), retrying AS (
    -- A task waits for its next attempt, is in it, or has a step that waits for its next try. An
    -- attempt that has waited may last for months, so it counts only while it is recent.
    SELECT * FROM (
        SELECT seq, kind FROM live INDEXED BY live_retried
        WHERE failures > 0 AND state NOT IN {CANCELLED} AND coalesce(
            verdict = 'Queued', wait_reason IS NULL OR started_at >= :now - {RECENT}
        ) LIMIT {MOST_TROUBLED}
    )
    UNION SELECT seq, kind FROM (
        SELECT seq, {IS_RETRIED_STEP} AS is_retried FROM records INDEXED BY records_of_backoffs
        WHERE type = 'backoff' AND NOT is_void ORDER BY seq DESC LIMIT {MOST_TROUBLED}
    ) CROSS JOIN live USING (seq) WHERE is_retried AND verdict IS NULL
), group_bounds (name, capacity) AS (
    SELECT name, capacity FROM limits WHERE is_group = 1 AND capacity IS NOT NULL
)
SELECT json_object(
    'failed', json((
        SELECT json_group_array(json_array(
            kind, type, json_extract(counted, '$[0]'), json_extract(counted, '$[1]'), first_at
        )) FROM errors WHERE first_at IS NOT NULL
    )),
    'succeeded', json((
        SELECT json_group_object(kind, json_array(iif(failed > 0, (
            SELECT coalesce(sum(succeeded), 0) FROM rollups WHERE kind = lanes.kind
        ), 0), (
            SELECT coalesce(sum(succeeded), 0) FROM rollups
            WHERE kind = lanes.kind AND minute >= (:now - {RECENT}) / {MINUTE}
        ))) FROM lanes
    )),
    'retrying', json((
        SELECT json_group_array(json_array(kind, tasks, coalesce(
            (SELECT started_at FROM records WHERE seq = oldest AND {IS_RETRIED_STEP}),
            (SELECT min(ended_at) FROM attempts WHERE seq = oldest)
        ), coalesce(
            (SELECT json_extract(value, '$[0].type') FROM records
                WHERE seq = oldest AND {IS_RETRIED_STEP}),
            (SELECT json_extract(error, '$.type') FROM attempts
                WHERE seq = oldest ORDER BY number DESC)
        )))
        FROM (SELECT kind, count(*) AS tasks, min(seq) AS oldest FROM retrying GROUP BY kind)
    )),
    'held', json((
        SELECT json_group_array(json_array(
            kind, tasks, since, (SELECT wait_detail FROM live WHERE seq = oldest)
        )) FROM (
            SELECT kind, count(*) AS tasks, min(held_at) AS since, min(seq) AS oldest FROM (
                SELECT * FROM live INDEXED BY live_held
                WHERE {WAS_JUST_HELD} AND state NOT IN {CANCELLED} LIMIT {MOST_TROUBLED}
            ) GROUP BY kind
        )
    )),
    'stuck', json((
        SELECT json_group_array(json_array(kind, tasks, since)) FROM (
            SELECT kind, count(*) AS tasks, min(cancelled_at) AS since FROM (
                SELECT kind, cancelled_at FROM live INDEXED BY live_by_node
                WHERE node IS NOT NULL AND state = 'Cancelling'
                UNION ALL SELECT kind, cancelled_at FROM live INDEXED BY live_waiting
                WHERE {IS_HELD} AND kind IN (SELECT kind FROM lanes WHERE unwinding > 0)
                    AND state = 'Unwinding' AND {HOLD} = 'undo' LIMIT {MOST_TROUBLED}
            ) WHERE cancelled_at < :now - {LONG_WAIT} GROUP BY kind
        )
    )),
    'failed_undos', json((
        SELECT json_group_array(json_array(kind, tasks, since)) FROM (
            SELECT kind, count(*) AS tasks, min(ended_at) AS since
            FROM (SELECT DISTINCT undo FROM failed_undos LIMIT {MOST_TROUBLED})
                CROSS JOIN endings ON seq = undo
            GROUP BY kind
        )
    )),
    'full_groups', json((
        SELECT json_group_array(json_array(name, used, capacity)) FROM (
            SELECT name, capacity,
                (SELECT sum(capacity_used) FROM group_lanes WHERE group_name = name) AS used
            FROM group_bounds WHERE used >= capacity
            UNION ALL SELECT group_name, :group_capacity, sum(capacity_used) FROM group_lanes
            WHERE :group_capacity IS NOT NULL GROUP BY group_name
            HAVING sum(capacity_used) >= :group_capacity
                AND group_name NOT IN (SELECT name FROM group_bounds)
            ORDER BY 3 DESC, 1 LIMIT :most
        )
    )),
    'paused_kinds', json((
        SELECT json_group_array(name) FROM limits
        WHERE is_group = 0 AND is_paused AND name NOT LIKE ' %'
    )),
    'paused_groups', json((
        SELECT json_group_array(json_array(name, queued)) FROM (
            SELECT name,
                (SELECT coalesce(sum(queued), 0) FROM group_lanes WHERE group_name = name) AS queued
            FROM limits WHERE is_group = 1 AND is_paused ORDER BY 2 DESC, 1 LIMIT :most
        )
    )),
    'failing_schedules', json((
        SELECT json_group_array(name) FROM (
            SELECT name FROM schedules WHERE kind IN (SELECT kind FROM types)
                AND EXISTS (SELECT 1 FROM tasks WHERE id = last_task) AND (
                SELECT state FROM tasks INDEXED BY tasks_by_key CROSS JOIN endings USING (seq)
                WHERE ltrim(key) = ltrim('{SCHEDULE_KEY}' || name) AND key = '{SCHEDULE_KEY}' || name
                ORDER BY tasks.seq DESC
            ) = 'Failed' ORDER BY name LIMIT :most
        )
    ))
)
