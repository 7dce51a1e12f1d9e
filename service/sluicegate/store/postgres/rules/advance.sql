CREATE FUNCTION rules.advance(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    most integer := body -> 'limit';
    reached integer := 0;
    reviewed bigint[] := '{}';
    expired bigint[];
    kinds json := '{}';
    freed text[];
    expected bigint := body #>> '{expected,now}';
    latest bigint := body #>> '{expected,latest}';
    trusted bigint := CASE WHEN now > latest THEN expected ELSE now END;
BEGIN
    IF (SELECT due_at FROM rules.next_due) <= now THEN
        PERFORM rules.count_oldest_staged();

        -- The clock has jumped ahead. Tasks that were timed before that keep the time left.
        IF now > latest AND (body #>> '{expected,has_jumped}')::boolean THEN
            UPDATE sluicegate.live SET timed_at = now, expires_at = expires_at + now - expected
            WHERE {MAY_EXPIRE} AND expires_at > expected AND expires_at <= now
                AND coalesce(timed_at, 0) <= latest;
            trusted := now;
        END IF;

        SELECT array_agg(seq), coalesce(json_object_agg(id, kind), '{}') INTO expired, kinds FROM (
            SELECT seq, kind, (SELECT id FROM sluicegate.tasks WHERE seq = oldest.seq),
                sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
            FROM (
                SELECT seq, kind, size FROM rules.expiring WHERE expires_at <= trusted
                ORDER BY expires_at LIMIT {EXPIRED_AT_ONCE}
            ) AS oldest
        ) AS summed WHERE bytes_before < {BYTE_BUDGET};
        PERFORM rules.end_unstarted(expired, 'Failed', '{EXPIRED_ERROR}', now);

        PERFORM rules.unblock(array(
            SELECT seq FROM rules.delayed WHERE run_at <= now
            ORDER BY run_at LIMIT {ADVANCED_AT_ONCE}
        ), {TIME});

        WITH forgotten AS (
            DELETE FROM rules.starts_by_expiry WHERE frees_at <= least(now, (
                SELECT frees_at FROM rules.starts_by_expiry WHERE frees_at <= now
                ORDER BY frees_at LIMIT 1 OFFSET {ADVANCED_AT_ONCE}
            )) RETURNING kind
        )
        SELECT array_agg(DISTINCT substr(kind, 2)) INTO freed FROM forgotten
        WHERE starts_with(kind, ' ');
        PERFORM rules.hold_groups(freed);

        reached := rules.spread_cancels(most, now);

        -- A child is younger than its parent, so the newest go first.
        reviewed := array(
            SELECT seq FROM (
                SELECT seq, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before FROM (
                    SELECT seq, size + coalesce(CASE WHEN has_journal THEN (
                        SELECT {UNDO_BYTES} + octet_length(input) FROM sluicegate.undos
                        WHERE owner = live.seq ORDER BY owner DESC, number DESC LIMIT 1
                    ) END, 0) AS bytes
                    FROM rules.to_review AS live ORDER BY seq DESC LIMIT most
                ) AS newest
            ) AS summed WHERE bytes_before < {BYTE_BUDGET}
        );
        PERFORM rules.review(reviewed, now);
    END IF;
    RETURN json_build_object('unwound', reached + cardinality(reviewed), 'expired', kinds);
END $$;
