CREATE FUNCTION rules.renew(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    dead text[];
    crashed bigint[];
    has_joined boolean;
    is_rewinding boolean := rules.rewind(now);
BEGIN
    -- If no node has renewed for a while, the store was unreachable, so everyone gets a fresh
    -- lease.
    UPDATE sluicegate.nodes SET expires_at = now + timeout
    WHERE (SELECT max(seen_at + timeout / 3) FROM sluicegate.nodes) < now;

    INSERT INTO sluicegate.nodes (id, format, name, concurrency, timeout, started_at, seen_at,
        expires_at, group_limit, hang_timeout, declared, retention, has_done_hook, rules)
    SELECT me, {FORMAT}, name, concurrency, timeout, now, now, now + timeout, group_limit,
        hang_timeout, declared, retention, has_done_hook, '$VERSION'
    FROM jsonb_populate_record(NULL::sluicegate.nodes, body)
    ON CONFLICT (epoch, id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at
    RETURNING started_at = now INTO has_joined;

    INSERT INTO sluicegate.node_kinds (kind, node, process, rerun, max_running, max_starts, period,
        version)
    SELECT kind, me, process, rerun, max_running, max_starts, period, version
    FROM jsonb_populate_recordset(NULL::sluicegate.node_kinds, body -> 'kinds')
    ON CONFLICT DO NOTHING;

    INSERT INTO sluicegate.lost_nodes (id, name, started_at, seen_at, lost_at, tasks)
    SELECT id, name, started_at, seen_at, now,
        (SELECT count(*) FROM rules.claimed WHERE node = nodes.id COLLATE "C")
    FROM sluicegate.nodes WHERE expires_at < now ON CONFLICT DO NOTHING;
    DELETE FROM sluicegate.lost_nodes WHERE id = me OR lost_at <= now - {LOST_NODES_KEPT} OR id IN (
        SELECT id FROM sluicegate.lost_nodes WHERE id <> me
        ORDER BY lost_at DESC, id OFFSET {LOST_NODES}
    );

    dead := array(SELECT id FROM sluicegate.nodes WHERE expires_at < now ORDER BY id);
    crashed := array(
        SELECT seq FROM rules.claimed WHERE dead <> '{}' AND node = ANY (dead) AND NOT is_ahead
    );
    PERFORM rules.remove_node(id, now, (body -> 'limit')::integer) FROM unnest(dead) AS id;
    PERFORM rules.agree_on_group_limit(), rules.try_holds(me, now), rules.wake_outdated(me, now);
    IF has_joined OR dead <> '{}' THEN
        PERFORM rules.agree_on_kinds();
    END IF;

    RETURN json_build_object(
        'crashes', (
            SELECT coalesce(json_agg(json_build_array(
                id, tasks.kind, coalesce(endings.attempt, live.attempt),
                (coalesce(endings.state, verdict) IS NOT DISTINCT FROM 'Failed')::integer
            ) ORDER BY tasks.seq), '[]')
            FROM sluicegate.tasks
                LEFT JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq])
                LEFT JOIN sluicegate.live ON live.seq = ANY (ARRAY[tasks.seq])
            WHERE tasks.seq = ANY (crashed) AND live.node IS NULL
        ),
        'is_recovering',
        (is_rewinding OR EXISTS (SELECT FROM sluicegate.nodes WHERE id = ANY (dead)))::integer,
        'schedules_due_at', rules.schedules_due_at(),
        'declares', EXISTS (SELECT FROM sluicegate.declarers WHERE node = me)::integer,
        'should_prune', (
            EXISTS (SELECT FROM rules.pruned) OR rules.prunable(now, 1) <> '{}'
            OR (SELECT true FROM sluicegate.undos WHERE is_dropped ORDER BY number LIMIT 1) IS TRUE
            OR (SELECT min(sent_at) FROM rules.aliases_by_time)
                <= now - (SELECT max(retention) FROM sluicegate.kinds) IS TRUE
        )::integer
    );
END $$;

-- Extends the lease of a node that is alive but too busy to renew it, up to its hang_timeout.
CREATE FUNCTION rules.vouch_for(node text) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    now bigint := rules.clock();
BEGIN
    SET LOCAL synchronous_commit = off;  -- The lock must not be held while a replica is waited for.
    PERFORM pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0);
    UPDATE sluicegate.nodes
    SET expires_at = greatest(expires_at, least(now + timeout, seen_at + hang_timeout))
    WHERE id = node;
    RETURN FOUND;
END $$;
