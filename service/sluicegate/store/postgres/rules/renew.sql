CREATE FUNCTION rules.renew(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    dead text[];
    crashed bigint[];
BEGIN
    PERFORM rules.rewind(now);

    -- If nobody has been heard for a while, the store was out, so everyone gets a fresh lease.
    UPDATE sluicegate.nodes SET expires_at = now + timeout
    WHERE (SELECT max(seen_at + timeout / 3) FROM sluicegate.nodes) < now;

    INSERT INTO sluicegate.nodes (id, format, name, concurrency, timeout, started_at, seen_at,
        expires_at, group_limit)
    SELECT me, {FORMAT}, name, concurrency, timeout, now, now, now + timeout, group_limit
    FROM jsonb_to_record(body) AS (name text, concurrency integer, timeout bigint,
        group_limit integer)
    ON CONFLICT (id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at;

    INSERT INTO sluicegate.node_kinds (kind, node, process, rerun, max_running, max_starts, period)
    SELECT kind, me, process, rerun, max_running, max_starts, period
    FROM jsonb_populate_recordset(NULL::sluicegate.node_kinds, body -> 'kinds')
    ON CONFLICT DO NOTHING;

    INSERT INTO sluicegate.lost_nodes (id, name, started_at, seen_at, lost_at, tasks)
    SELECT id, name, started_at, seen_at, now,
        (SELECT count(*) FROM sluicegate.live WHERE node = nodes.id COLLATE "C")
    FROM sluicegate.nodes WHERE expires_at < now;
    DELETE FROM sluicegate.lost_nodes WHERE id = me OR lost_at <= now - {LOST_NODES_KEPT} OR id IN (
        SELECT id FROM sluicegate.lost_nodes WHERE id <> me
        ORDER BY lost_at DESC, id OFFSET {LOST_NODES}
    );

    dead := array(SELECT id FROM sluicegate.nodes WHERE expires_at < now ORDER BY id);
    crashed := array(SELECT seq FROM sluicegate.live WHERE dead <> '{}' AND node = ANY (dead));
    PERFORM rules.remove_node(id, now) FROM unnest(dead) AS id;
    PERFORM rules.agree_on_group_limit();

    RETURN json_build_object(
        'crashes', (
            SELECT coalesce(json_agg(json_build_array(
                id, tasks.kind, coalesce(endings.attempt, live.attempt),
                (coalesce(endings.state, verdict) IS NOT DISTINCT FROM 'Failed')::integer
            ) ORDER BY tasks.seq), '[]')
            FROM sluicegate.tasks
                LEFT JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq])
                LEFT JOIN sluicegate.live ON live.seq = ANY (ARRAY[tasks.seq])
            WHERE tasks.seq = ANY (crashed)
        ),
        'schedules_due_at', rules.schedules_due_at(),
        'declares', EXISTS (SELECT FROM sluicegate.declarers WHERE node = me)::integer,
        'oldest_ended_at', coalesce(
            (SELECT 0 FROM sluicegate.journals WHERE pruned_id IS NOT NULL LIMIT 1),
            least(
                (SELECT min(ended_at) FROM sluicegate.endings WHERE NOT is_child),
                (SELECT min(sent_at) FROM sluicegate.aliases)
            )
        )
    );
END $$;
