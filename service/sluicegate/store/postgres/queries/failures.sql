-- The groups are counted in the index, and only each one's latest failure is read.
CREATE FUNCTION rules.failures(of_kind text, since bigint, most integer) RETURNS json
LANGUAGE sql STABLE {PLANNER} AS $$
    WITH grouped AS (
        SELECT counts.kind, of_type.*, (
            SELECT seq FROM sluicegate.endings
            WHERE state = 'Failed' AND kind = counts.kind AND error_type = of_type.error_type
                AND error_type IS NOT NULL AND ended_at >= last_at
            ORDER BY ended_at DESC, is_child DESC, seq DESC LIMIT 1
        ) AS latest
        FROM rules.counts AS counts, LATERAL (
            SELECT error_type, count(*) AS tasks, count(*) FILTER (WHERE NOT is_child) AS roots,
                min(ended_at) AS first_at, max(ended_at) AS last_at
            FROM sluicegate.endings
            WHERE state = 'Failed' AND kind = counts.kind AND error_type IS NOT NULL
                AND ended_at >= since
            GROUP BY error_type ORDER BY error_type
        ) AS of_type
        WHERE counts.state = 'Failed' AND counts.tasks > 0
            AND counts.kind = coalesce(of_kind, counts.kind)
    )
    SELECT json_build_array(rules.clock(), (SELECT count(*) FROM grouped), array(
        SELECT (
            SELECT json_build_array(
                kind, tasks, roots, first_at, last_at,
                (SELECT id FROM sluicegate.tasks WHERE seq = latest), error,
                (SELECT traceback FROM sluicegate.attempts WHERE seq = latest AND number = attempt)
            )
            FROM sluicegate.endings WHERE seq = latest
        )
        FROM grouped ORDER BY tasks DESC, last_at DESC, latest DESC LIMIT most
    ))
$$;
