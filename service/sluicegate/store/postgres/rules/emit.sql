CREATE FUNCTION rules.add_chunk(given jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    its_attempt integer := (
        SELECT attempt FROM sluicegate.live
        WHERE seq = task AND claim = (given -> 'claim')::integer AND {IS_CLAIMED}
    );
BEGIN
    IF its_attempt IS NOT NULL THEN
        PERFORM rules.note_change(task, octet_length(given ->> 'value'));
        INSERT INTO sluicegate.chunks (seq, number, attempt, anchor, bytes, value) VALUES (
            task, (given -> 'number')::integer, its_attempt, given ->> 'anchor',
            (given -> 'bytes')::bigint, given ->> 'value'
        ) ON CONFLICT DO NOTHING;
    END IF;
    IF its_attempt IS NOT NULL AND given -> 'drops_below' <> '0' THEN
        DELETE FROM sluicegate.chunks WHERE seq = task AND bytes < (given -> 'drops_below')::bigint
            AND number < (SELECT min(number) FROM sluicegate.chunks WHERE seq = task)
                + least(octet_length(given ->> 'value') + 1, {CHUNKS_DROPPED_AT_ONCE});
    END IF;
    RETURN its_attempt IS NOT NULL;
END $$;

CREATE FUNCTION rules.emit(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(array(
        SELECT rules.add_chunk(value) FROM jsonb_array_elements(body -> 'chunks')
    ));
END $$;
