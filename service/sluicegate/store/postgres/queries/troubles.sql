-- Each part reads an index that holds only what is wrong, and stops at a bound.
CREATE FUNCTION rules.troubles(group_capacity integer, most integer) RETURNS json
LANGUAGE sql STABLE {PLANNER} AS $$
    WITH RECURSIVE clock AS MATERIALIZED (
        SELECT rules.clock() - {ROLLUPS_KEPT} AS a_day_ago, rules.clock() - {RECENT} AS lately
    ), failed AS NOT MATERIALIZED (
        SELECT kind, error_type, ended_at FROM sluicegate.endings
        WHERE state = 'Failed' AND error_type IS NOT NULL
    ), types (kind, type) AS (
        SELECT kind, (
            SELECT error_type FROM failed WHERE kind = lanes.kind ORDER BY error_type LIMIT 1
        ) FROM sluicegate.lanes WHERE lanes.failed > 0
        UNION ALL SELECT kind, (
            SELECT error_type FROM failed WHERE kind = types.kind AND error_type > type
            ORDER BY error_type LIMIT 1
        ) FROM types WHERE type IS NOT NULL
    ), retrying AS (
        -- A task waits for its next attempt, is in it, or has a step that waits for its next try. An
        -- attempt that has waited may last for months, so it counts only while it is recent.
        (SELECT seq, kind FROM sluicegate.live
            WHERE failures > 0 AND (state NOT IN {CANCELLED} AND coalesce(
                verdict = 'Queued', wait_reason IS NULL OR started_at >= (SELECT lately FROM clock)
            )) IS TRUE ORDER BY seq + 0 LIMIT {MOST_TROUBLED})
        UNION SELECT live.seq, kind FROM (
            SELECT seq, {IS_RETRIED_STEP} AS is_retried FROM sluicegate.records
            WHERE type = 'backoff' AND NOT is_void ORDER BY seq DESC LIMIT {MOST_TROUBLED}
        ) AS tried JOIN sluicegate.live ON live.seq = ANY (ARRAY[tried.seq])
        WHERE is_retried AND verdict IS NULL
    )
    SELECT json_build_object(
        'failed', array(
            SELECT json_build_array(kind, type, tasks, recent, (
                SELECT ended_at FROM failed
                WHERE kind = types.kind AND error_type = type AND ended_at >= a_day_ago
                ORDER BY ended_at LIMIT 1
            )) FROM clock, types, LATERAL (
                SELECT count(*) AS tasks, count(*) FILTER (WHERE ended_at >= lately) AS recent FROM (
                    SELECT ended_at FROM failed
                    WHERE kind = types.kind AND error_type = type AND ended_at >= a_day_ago
                    ORDER BY ended_at DESC LIMIT {MOST_FAILURES}
                ) AS latest
            ) AS counted WHERE tasks > 0
        ),
        'succeeded', (
            SELECT coalesce(json_object_agg(kind, json_build_array(CASE WHEN lanes.failed > 0 THEN (
                SELECT coalesce(sum(succeeded), 0) FROM sluicegate.rollups WHERE kind = lanes.kind
            ) ELSE 0 END, (
                SELECT coalesce(sum(succeeded), 0) FROM sluicegate.rollups
                WHERE kind = lanes.kind AND minute >= lately / {MINUTE}
            ))), '{}') FROM clock, sluicegate.lanes
        ),
        'retrying', array(
            SELECT json_build_array(kind, tasks, coalesce(
                (SELECT started_at FROM sluicegate.records
                    WHERE seq = oldest AND {IS_RETRIED_STEP} LIMIT 1),
                (SELECT min(ended_at) FROM sluicegate.attempts WHERE seq = oldest)
            ), coalesce(
                (SELECT sluicegate.error_type(value) FROM sluicegate.records
                    WHERE seq = oldest AND {IS_RETRIED_STEP} LIMIT 1),
                (SELECT sluicegate.error_type(error) FROM sluicegate.attempts
                    WHERE seq = oldest ORDER BY number DESC LIMIT 1)
            )) FROM (
                SELECT kind, count(*) AS tasks, min(seq) AS oldest FROM retrying GROUP BY kind
            ) AS by_kind
        ),
        'held', array(
            SELECT json_build_array(
                kind, count(*), min(held_at), (array_agg(wait_detail ORDER BY seq))[1]
            ) FROM (
                SELECT seq, kind, held_at, wait_detail FROM sluicegate.live
                WHERE held_claim = claim AND ({WAS_JUST_HELD} AND state NOT IN {CANCELLED}) IS TRUE
                ORDER BY held_at LIMIT {MOST_TROUBLED}
            ) AS held GROUP BY kind
        ),
        'stuck', array(
            SELECT json_build_array(kind, count(*), min(cancelled_at)) FROM (
                SELECT kind, cancelled_at FROM rules.cancelling
                UNION ALL SELECT kind, cancelled_at FROM sluicegate.lanes, LATERAL (
                    SELECT cancelled_at FROM sluicegate.live
                    WHERE {IS_HELD} AND kind = lanes.kind AND state = 'Unwinding' AND {HOLD} = 'undo'
                    ORDER BY -seq DESC LIMIT {MOST_TROUBLED}
                ) AS undoing WHERE unwinding > 0
            ) AS cancelled WHERE cancelled_at < rules.clock() - {LONG_WAIT} GROUP BY kind
        ),
        'failed_undos', array(
            SELECT json_build_array(kind, count(*), min(ended_at)) FROM (
                SELECT DISTINCT undo FROM sluicegate.failed_undos ORDER BY undo LIMIT {MOST_TROUBLED}
            ) AS undos JOIN sluicegate.endings ON seq = ANY (ARRAY[undo]) GROUP BY kind
        ),
        'full_groups', array(
            SELECT json_build_array(name, used, capacity) FROM (
                SELECT name, capacity, (
                    SELECT sum(capacity_used) FROM sluicegate.group_lanes WHERE group_name = name
                ) AS used
                FROM sluicegate.limits WHERE is_group AND capacity IS NOT NULL
                UNION ALL SELECT group_name, group_capacity, sum(capacity_used)
                FROM sluicegate.group_lanes WHERE group_capacity IS NOT NULL GROUP BY group_name
                HAVING CASE WHEN sum(capacity_used) >= group_capacity THEN (
                    SELECT capacity FROM sluicegate.limits WHERE is_group AND name = group_name
                ) IS NULL END
            ) AS bounded WHERE used >= capacity ORDER BY used DESC, name LIMIT most
        ),
        'paused_kinds', array(
            SELECT name FROM sluicegate.limits
            WHERE is_group = false AND is_paused AND name NOT LIKE ' %'
        ),
        'paused_groups', array(
            SELECT json_build_array(name, tasks) FROM sluicegate.limits, LATERAL (
                SELECT coalesce(sum(queued), 0) AS tasks FROM sluicegate.group_lanes
                WHERE group_name = name
            ) AS counted WHERE is_group AND is_paused ORDER BY tasks DESC, name LIMIT most
        ),
        'failing_schedules', array(
            SELECT name FROM sluicegate.schedules
            WHERE CASE WHEN kind IN (SELECT kind FROM types)
                AND (SELECT true FROM sluicegate.tasks WHERE id = last_task) THEN (
                SELECT state FROM (
                    SELECT seq, key FROM sluicegate.tasks
                    WHERE key IS NOT NULL AND ltrim(key) = ltrim('{SCHEDULE_KEY}' || name)
                    ORDER BY -seq OFFSET 0
                ) AS runs JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[runs.seq])
                WHERE key = '{SCHEDULE_KEY}' || name ORDER BY -runs.seq LIMIT 1
            ) = 'Failed' END ORDER BY name LIMIT most
        )
    )
$$;
