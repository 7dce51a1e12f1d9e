CREATE FUNCTION rules.park(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given jsonb;
    task bigint;
    its_claim integer;
    movement rules.movement;
    movements rules.movement[];
    cancelled jsonb := '[]';
    awaited jsonb;
    is_done boolean;
    is_over boolean;
BEGIN
    FOR given IN SELECT jsonb_array_elements(body -> 'parkings') LOOP
        task := given -> 'seq';
        its_claim := given -> 'claim';
        UPDATE sluicegate.live SET node = NULL,
            state = CASE
                WHEN parent IS NOT NULL THEN 'WaitingChild'
                WHEN (given -> 'awaits_children')::boolean THEN 'Waiting'
                ELSE 'Sleeping'
            END,
            run_at = CASE WHEN timed_at = 0 THEN now  -- See _rewind.sql.
                ELSE coalesce((given ->> 'until')::bigint, run_at) END,
            timed_at = NULL,
            parked_by = (
                SELECT version FROM sluicegate.node_kinds WHERE kind = live.kind AND node = me
            ),
            blockers = blockers | CASE WHEN given ->> 'until' IS NULL THEN {TREE} ELSE {TIME} END,
            wait_reason = given ->> 'reason', wait_detail = given ->> 'detail',
            cleanup = given ->> 'cleanup'
        WHERE seq = task AND claim = its_claim AND state = 'Running'
        RETURNING kind, 'Running', state, NULL, NULL, group_name INTO movement;

        IF NOT FOUND THEN  -- A stored cancel beats a park.
            cancelled := cancelled || (given || '{"outcome": "cancelled"}');
            CONTINUE;
        END IF;
        movements := movements || movement;
        PERFORM rules.restart_task(task, nullif(given -> 'restart', 'null'));

        is_over := given -> 'awaited' = '[]' AND given ->> 'until' IS NULL;
        FOR awaited IN SELECT jsonb_array_elements(given -> 'awaited') LOOP
            UPDATE sluicegate.records SET awaited_by = its_claim
            WHERE (seq, name, number) = (task, awaited ->> 0, (awaited -> 1)::integer)
            RETURNING ended_at IS NOT NULL INTO is_done;
            is_over := is_over OR is_done IS TRUE;
        END LOOP;

        -- A record that was done before this commit could wake nobody, so the park itself does.
        IF is_over THEN
            PERFORM rules.wake(task, its_claim, now);
        END IF;
    END LOOP;

    PERFORM rules.move(movements), rules.end_runs(cancelled, now);
    RETURN 'null';
END $$;

-- Makes some tasks due that other code parked to wait for a signal. While nodes differ in their
-- version, they would only wake each other's tasks. Two ranges skip this version's in the index.
CREATE FUNCTION rules.wake_outdated(me text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.live
    SET run_at = now, blockers = blockers & ~{TREE} | {TIME}, parked_by = NULL
    WHERE seq = ANY (array(
        SELECT seq FROM (
            SELECT kind, max(version) AS version FROM sluicegate.node_kinds GROUP BY kind
            HAVING min(version) = max(version) AND bool_or(node = me)
        ) AS agreed, LATERAL (
            (SELECT seq FROM sluicegate.live
            WHERE kind = agreed.kind AND {AWAITS_SIGNAL} AND parked_by < version
            ORDER BY parked_by LIMIT {WOKEN_BY_A_HEARTBEAT})
            UNION ALL (SELECT seq FROM sluicegate.live
            WHERE kind = agreed.kind AND {AWAITS_SIGNAL} AND parked_by > version
            ORDER BY parked_by LIMIT {WOKEN_BY_A_HEARTBEAT})
        ) AS outdated LIMIT {WOKEN_BY_A_HEARTBEAT}
    ));
END $$;
