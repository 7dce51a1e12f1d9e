CREATE FUNCTION rules.poll(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object(
        'cancelling', array(
            SELECT json_build_array(seq, claim) FROM sluicegate.live
            WHERE node = me AND state = 'Cancelling'
        ),
        'claims', array(
            SELECT json_build_array(seq, claim) FROM sluicegate.live
            WHERE (body -> 'lists_claims')::boolean AND node = me
        ),
        'due_at', (SELECT due_at FROM rules.next_due)
    );
END $$;
