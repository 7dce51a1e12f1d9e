CREATE TEMP TABLE departed (id TEXT PRIMARY KEY);  -- The driver lists nodes whose lock is free.
CREATE TEMP TABLE dead_nodes (id, tasks);
CREATE TEMP TABLE crashed (seq INTEGER PRIMARY KEY, attempt);

CREATE TEMP TRIGGER renew INSTEAD OF INSERT ON renew_command BEGIN
    INSERT INTO rewind VALUES (new.now);

    -- If no node has renewed for a while, the store was unreachable, so everyone gets a fresh
    -- lease.
    UPDATE nodes SET expires_at = new.now + timeout
    WHERE (SELECT max(seen_at + timeout / 3) FROM nodes) < new.now;

    INSERT INTO nodes (id, format, name, concurrency, timeout, started_at, seen_at, expires_at,
        group_limit, hang_timeout, declared, retention, has_done_hook)
    VALUES (
        new.node, {FORMAT}, json_extract(new.body, '$.name'),
        json_extract(new.body, '$.concurrency'), json_extract(new.body, '$.timeout'),
        new.now, new.now, new.now + json_extract(new.body, '$.timeout'),
        json_extract(new.body, '$.group_limit'), json_extract(new.body, '$.hang_timeout'),
        json_extract(new.body, '$.declared'), json_extract(new.body, '$.retention'),
        json_extract(new.body, '$.has_done_hook')
    )
    ON CONFLICT (id) DO UPDATE SET seen_at = new.now, expires_at = excluded.expires_at;

    INSERT OR IGNORE INTO node_kinds (kind, node, process, rerun, max_running, max_starts, period,
        version)
    SELECT json_extract(value, '$.kind'), new.node, json_extract(value, '$.process'),
        json_extract(value, '$.rerun'), json_extract(value, '$.max_running'),
        json_extract(value, '$.max_starts'), json_extract(value, '$.period'),
        json_extract(value, '$.version')
    FROM json_each(new.body, '$.kinds');

    -- The kernel shows a death at once, so a node that is only silent has until its hang_timeout.
    INSERT INTO dead_nodes SELECT id, (SELECT count(*) FROM live WHERE node = nodes.id) FROM nodes
    WHERE id <> new.node
        AND (expires_at + max(hang_timeout - timeout, 0) < new.now OR id IN departed);

    INSERT OR IGNORE INTO lost_nodes (id, name, started_at, seen_at, lost_at, tasks)
    SELECT id, name, started_at, seen_at, new.now, tasks FROM dead_nodes JOIN nodes USING (id);
    DELETE FROM lost_nodes WHERE id = new.node OR lost_at <= new.now - {LOST_NODES_KEPT} OR id IN (
        SELECT id FROM lost_nodes WHERE id <> new.node
        ORDER BY lost_at DESC, id LIMIT -1 OFFSET {LOST_NODES}
    );

    INSERT INTO crashed SELECT seq, attempt FROM dead_nodes CROSS JOIN live ON node = dead_nodes.id
    WHERE NOT is_ahead;

    -- A node never keeps just one task, which would seem to have died alone.
    INSERT INTO remove_node SELECT id, new.now, tasks, (
        SELECT seq FROM live WHERE node = id AND tasks > json_extract(new.body, '$.limit') + 1
        ORDER BY +seq LIMIT 1 OFFSET json_extract(new.body, '$.limit')
    ) FROM dead_nodes ORDER BY id;
    INSERT INTO agree_on_group_limit VALUES (NULL);
    INSERT INTO agree_on_kinds SELECT NULL FROM nodes
    WHERE id = new.node AND (started_at = new.now OR EXISTS (SELECT 1 FROM dead_nodes));

    INSERT INTO try_holds SELECT id, new.now, tried_holds_to, (
        SELECT max(held_at) FROM (
            SELECT held_at FROM live INDEXED BY live_held
            WHERE held_claim = claim AND held_at > tried_holds_to
            ORDER BY held_at LIMIT {ADVANCED_AT_ONCE}
        )
    ) FROM nodes WHERE id = new.node;
    INSERT INTO wake_outdated VALUES (new.node, new.now);

    INSERT INTO find_prunable VALUES (new.now, 1);
    INSERT INTO results SELECT json_object(
        'crashes', json((
            SELECT json_group_array(json_array(
                id, tasks.kind, crashed.attempt, coalesce(endings.state, verdict) IS 'Failed'
            ))
            FROM crashed CROSS JOIN tasks USING (seq)
                LEFT JOIN endings USING (seq) LEFT JOIN live USING (seq)
            WHERE node IS NULL
        )),
        'is_recovering', EXISTS (SELECT 1 FROM dead_nodes JOIN nodes USING (id))
            OR (SELECT sum(count) FROM rewound) >= {REWOUND_AT_ONCE},
        'schedules_due_at', (SELECT due_at FROM schedules_due),
        'declares', EXISTS (SELECT 1 FROM declarers WHERE node = new.node),
        'should_prune', EXISTS (SELECT 1 FROM journals WHERE pruned_id IS NOT NULL)
            OR EXISTS (SELECT 1 FROM prunable) OR EXISTS (SELECT 1 FROM undos WHERE is_dropped)
            OR EXISTS (
                SELECT 1 FROM aliases WHERE sent_at <= new.now - (SELECT max(retention) FROM kinds)
            )
    );
    DELETE FROM departed;
    DELETE FROM dead_nodes;
    DELETE FROM crashed;
END;
