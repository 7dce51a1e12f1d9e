CREATE FUNCTION rules.poll(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    due bigint := (SELECT due_at FROM rules.next_due);
BEGIN
    IF due IS NOT NULL THEN  -- Most commits of a drain need not set up the larger query.
        due := (SELECT due_at FROM rules.next_due_for WHERE node = me);
    END IF;
    RETURN json_build_object(
        'cancelling', array(
            SELECT json_build_array(seq, claim) FROM rules.cancelling WHERE node = me
        ),
        'claims', array(
            SELECT json_build_array(seq, claim) FROM rules.claimed
            WHERE (body -> 'lists_claims')::boolean AND node = me
        ),
        'changed', array(
            SELECT value -> 0 FROM jsonb_array_elements(body -> 'journals')
            WHERE (value -> 1)::bigint
                < (SELECT changes FROM sluicegate.journals WHERE seq = (value -> 0)::bigint)
        ),
        'due_at', due
    );
END $$;
