SELECT json_object(
    'now', :now,
    'counts', json((
        SELECT json_group_array(json_array(kind, state, tasks)) FROM counts WHERE tasks > 0
    )),
    'waiting', json((
        SELECT json_group_object(kind, tasks) FROM (
            SELECT kind, sum(waiting) AS tasks FROM counts GROUP BY kind
        ) WHERE tasks > 0
    )),
    'capacity_used', (SELECT coalesce(sum(queued + waiting), 0) FROM lanes),
    'waiting_capacity_used', (SELECT coalesce(sum(sleeping), 0) FROM lanes),
    'oldest_ready', json((
        SELECT json_group_object(kind, since) FROM (
            SELECT kind, (
                SELECT min(run_at) FROM live INDEXED BY live_ready_since
                WHERE node IS NULL AND blockers = 0 AND kind = lanes.kind
            ) AS since
            FROM lanes
        ) WHERE since IS NOT NULL
    )),
    'lost_nodes', json((
        SELECT json_group_array(json_array(id, name, started_at, seen_at, lost_at, tasks))
        FROM (SELECT * FROM lost_nodes ORDER BY lost_at DESC, id)
    )),
    'nodes', json((
        SELECT json_group_array(json_object(
            'id', id, 'name', name, 'concurrency', concurrency,
            'started_at', started_at, 'seen_at', seen_at, 'timeout', timeout,
            'kinds', json((SELECT json_group_array(kind) FROM node_kinds WHERE node = nodes.id)),
            'running', (SELECT count(*) FROM live WHERE node = nodes.id AND NOT is_ahead)
        )) FROM nodes
    ))
)
