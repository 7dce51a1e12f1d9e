CREATE FUNCTION rules.release(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT due_at FROM rules.next_due) <= now THEN
        PERFORM rules.count_staged(array(
            SELECT seq FROM sluicegate.live WHERE blockers & {STAGED} <> 0
            ORDER BY seq LIMIT {RELEASED_AT_ONCE}
        ));

        PERFORM rules.unblock(array(
            SELECT seq FROM sluicegate.live WHERE blockers & {TIME} <> 0 AND run_at <= now
            ORDER BY run_at LIMIT {RELEASED_AT_ONCE}
        ), {TIME});

        DELETE FROM sluicegate.starts WHERE frees_at <= now;
    END IF;
    RETURN 'null';
END $$;
