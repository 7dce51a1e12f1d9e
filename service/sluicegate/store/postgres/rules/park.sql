CREATE FUNCTION rules.park(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given jsonb;
    task bigint;
    its_claim integer;
    movement rules.movement;
    movements rules.movement[];
    cancelled jsonb := '[]';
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
        RETURNING kind, 'Running', state INTO movement;

        IF NOT FOUND THEN  -- A stored cancel beats a park.
            cancelled := cancelled || (given || '{"outcome": "cancelled"}');
            CONTINUE;
        END IF;
        movements := movements || movement;

        WITH awaited AS (
            UPDATE sluicegate.records SET awaited_by = its_claim
            FROM jsonb_array_elements(given -> 'awaited') AS key
            WHERE seq = task AND name = ANY (ARRAY[key ->> 0]) AND number = (key -> 1)::integer
            RETURNING ended_at
        )
        SELECT coalesce(bool_or(ended_at IS NOT NULL), given -> 'awaited' = '[]') INTO is_over
        FROM awaited;

        -- A record that was done before this commit could wake nobody, so the park itself does.
        IF is_over THEN
            PERFORM rules.wake(task, its_claim, now);
        END IF;
    END LOOP;

    PERFORM rules.move(movements), rules.set_back(cancelled, now);
    RETURN 'null';
END $$;
