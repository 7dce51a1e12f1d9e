CREATE FUNCTION rules.advance(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    reviewed bigint[] := '{}';
    expired bigint[];
    kinds json := '{}';
    freed text[];
BEGIN
    IF (SELECT due_at FROM rules.next_due) <= now THEN
        PERFORM rules.count_staged(array(
            SELECT seq FROM sluicegate.live WHERE blockers & {STAGED} <> 0
            ORDER BY seq LIMIT {ADVANCED_AT_ONCE}
        ));

        SELECT array_agg(seq), coalesce(json_object_agg(id, kind), '{}') INTO expired, kinds FROM (
            SELECT seq, kind, (SELECT id FROM sluicegate.tasks WHERE seq = live.seq)
            FROM sluicegate.live
            WHERE {MAY_EXPIRE} AND expires_at <= now ORDER BY expires_at LIMIT {ADVANCED_AT_ONCE}
        ) AS oldest;
        PERFORM rules.end_unstarted(expired, 'Failed', '{EXPIRED_ERROR}', now);

        PERFORM rules.unblock(array(
            SELECT seq FROM sluicegate.live WHERE blockers & {TIME} <> 0 AND run_at <= now
            ORDER BY run_at LIMIT {ADVANCED_AT_ONCE}
        ), {TIME});

        WITH forgotten AS (DELETE FROM sluicegate.starts WHERE frees_at <= now RETURNING kind)
        SELECT array_agg(DISTINCT substr(kind, 2)) INTO freed FROM forgotten
        WHERE starts_with(kind, ' ');
        PERFORM rules.hold_groups(freed);

        reviewed := array(
            SELECT seq FROM sluicegate.live WHERE blockers & {REVIEW} <> 0
            ORDER BY seq DESC LIMIT {REVIEWED_AT_ONCE}
        );
        PERFORM rules.review(reviewed, now);
    END IF;
    RETURN json_build_object('reviewed', cardinality(reviewed), 'expired', kinds);
END $$;
