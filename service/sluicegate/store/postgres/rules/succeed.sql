CREATE FUNCTION rules.succeed(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
    keys text[];
BEGIN
    -- A claim that is no longer the task's own matches no row, so the new owner wins.
    WITH ended AS (
        DELETE FROM sluicegate.live USING jsonb_array_elements(body -> 'results')
        WHERE seq = ANY (ARRAY[(value -> 0)::bigint]) AND claim = (value -> 1)::integer
            AND state <> 'Queued'
        RETURNING seq, kind, state, key, claim, attempt, size, run_at, started_at,
            value ->> 2 AS result
    ), stored AS (
        INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
            ended_at, cleanup, result)
        SELECT seq, kind, 'Succeeded', claim, attempt, size + octet_length(result), run_at,
            started_at, now, 'finished', result
        FROM ended
    )
    SELECT array_agg(rules.moved(kind, state, 'Succeeded')),
        array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO movements, keys FROM ended;

    PERFORM rules.move(movements), rules.pass_keys(keys);
    RETURN 'null';
END $$;
