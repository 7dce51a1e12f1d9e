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
            run_at = coalesce((given ->> 'until')::bigint, run_at),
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
