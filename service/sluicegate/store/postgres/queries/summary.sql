CREATE FUNCTION rules.summary() RETURNS json LANGUAGE sql STABLE {PLANNER} AS $$
    SELECT json_build_object(
        'now', rules.clock(),
        'counts', array(
            SELECT json_build_array(kind, state, tasks) FROM rules.counts WHERE tasks > 0
        ),
        'waiting', (
            SELECT coalesce(json_object_agg(kind, tasks), '{}') FROM (
                SELECT kind, sum(waiting) AS tasks FROM rules.counts GROUP BY kind
            ) AS by_kind WHERE tasks > 0
        ),
        'capacity_used', (SELECT coalesce(sum(queued + waiting), 0) FROM sluicegate.lanes)
            + (SELECT count(*) FROM rules.staged),
        'waiting_capacity_used', (SELECT coalesce(sum(sleeping), 0) FROM sluicegate.lanes),
        'oldest_ready', (
            SELECT coalesce(json_object_agg(kind, run_at), '{}') FROM (
                SELECT kind, min(run_at) AS run_at FROM (
                    SELECT kind, run_at FROM sluicegate.lanes, LATERAL (
                        SELECT run_at FROM sluicegate.live
                        WHERE node IS NULL AND blockers + 0 = 0 AND kind = lanes.kind
                        ORDER BY run_at LIMIT 1
                    ) AS oldest
                    WHERE queued + queued_children + waiting + sleeping + waiting_children > 0
                    UNION ALL SELECT kind, run_at FROM rules.staged WHERE blockers = {STAGED}
                ) AS ready GROUP BY kind
            ) AS by_kind
        ),
        'lost_nodes', array(
            SELECT json_build_array(id, name, started_at, seen_at, lost_at, tasks)
            FROM sluicegate.lost_nodes ORDER BY lost_at DESC, id
        ),
        'nodes', array(
            SELECT json_build_object(
                'id', id, 'name', name, 'concurrency', concurrency,
                'started_at', started_at, 'seen_at', seen_at, 'timeout', timeout,
                'kinds', array(
                    SELECT kind FROM sluicegate.node_kinds WHERE node = nodes.id ORDER BY kind
                ),
                'running', (
                    SELECT count(*) FROM rules.claimed
                    WHERE node = nodes.id COLLATE "C" AND NOT is_ahead
                )
            ) FROM sluicegate.nodes ORDER BY id
        )
    )
$$;
