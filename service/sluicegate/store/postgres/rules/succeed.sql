CREATE FUNCTION rules.succeed(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
    keys text[];
    seqs bigint[];
    children bigint[];
BEGIN
    -- A claim that is no longer the task's own matches no row, so the new owner wins.
    WITH ended AS (
        DELETE FROM sluicegate.live USING jsonb_array_elements(body -> 'results')
        WHERE seq = ANY (ARRAY[(value -> 0)::bigint]) AND claim = (value -> 1)::integer
            AND {IS_CLAIMED} AND verdict IS NULL
        RETURNING seq, kind, state, key, parent, claim, attempt, size, run_at, started_at,
            group_name, ran_on, value ->> 2 AS result
    ), stored AS (
        INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
            ended_at, is_child, cleanup, result, ran_on)
        SELECT seq, kind, 'Succeeded', claim, attempt, size + octet_length(result), run_at,
            started_at, now, parent IS NOT NULL, 'finished', result, ran_on
        FROM ended
    )
    SELECT array_agg(rules.moved(kind, state, 'Succeeded', in_group => group_name)),
        array_agg(key) FILTER (WHERE key IS NOT NULL),
        array_agg(seq), array_agg(seq) FILTER (WHERE parent IS NOT NULL)
    INTO movements, keys, seqs, children FROM ended;

    PERFORM rules.move(movements), rules.pass_keys(keys), rules.add_announcements(seqs),
        rules.update_parents(children, now);

    -- A cancel that found a child to stop has left a verdict, which beats the result.
    IF coalesce(cardinality(movements), 0) < jsonb_array_length(body -> 'results') THEN
        PERFORM rules.end_runs(jsonb_agg(jsonb_build_object(
            'seq', value -> 0, 'claim', value -> 1, 'outcome', 'cancelled', 'cleanup', 'finished'
        )), now)
        FROM jsonb_array_elements(body -> 'results');
    END IF;
    RETURN 'null';
END $$;
