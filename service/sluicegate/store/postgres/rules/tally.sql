-- Adds a node's counts to the totals, unless a commit whose answer was lost has added them already.
CREATE FUNCTION rules.tally(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sluicegate.tallies AS old (node, number, sent_at)
    VALUES (me, (body -> 'number')::bigint, now)
    ON CONFLICT (node) DO UPDATE SET number = excluded.number, sent_at = now
    WHERE old.number < excluded.number;

    IF FOUND THEN
        INSERT INTO sluicegate.totals AS old (metric, kind, label, bucket, events, micros)
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, (value -> 4)::bigint,
            (value -> 5)::bigint
        FROM jsonb_array_elements(body -> 'additions')
        ON CONFLICT (metric, kind, label, bucket)
        DO UPDATE SET events = old.events + excluded.events, micros = old.micros + excluded.micros;
    END IF;

    DELETE FROM sluicegate.tallies WHERE sent_at < now - {TALLIES_KEPT};
    RETURN 'null';
END $$;
