CREATE FUNCTION rules.release(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    reviewed bigint[] := '{}';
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

        reviewed := array(
            SELECT seq FROM sluicegate.live WHERE blockers & {REVIEW} <> 0
            ORDER BY seq DESC LIMIT {REVIEWED_AT_ONCE}
        );
        PERFORM rules.review(reviewed, now);
    END IF;
    RETURN to_json(cardinality(reviewed));
END $$;
