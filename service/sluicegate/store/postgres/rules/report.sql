CREATE FUNCTION rules.report(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sluicegate.reports (seq, attempt, progress)
    SELECT seq, attempt, value ->> 2
    FROM jsonb_array_elements(body -> 'reports') JOIN sluicegate.live
        ON seq = ANY (ARRAY[(value -> 0)::bigint]) AND claim = (value -> 1)::integer
    WHERE {IS_CLAIMED}
    ON CONFLICT (seq) DO UPDATE SET attempt = excluded.attempt, progress = excluded.progress;

    PERFORM rules.note_news();
    RETURN 'null';
END $$;
