CREATE FUNCTION rules.prune(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    expired bigint[];
    movements rules.movement[];
BEGIN
    SELECT array_agg(seq), array_agg(rules.moved(kind, state, NULL)) INTO expired, movements FROM (
        SELECT seq, kind, state, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before
        FROM (
            SELECT seq, kind, state, ended_at,
                size + {ATTEMPT_BYTES} * least(attempt - (state = 'Succeeded')::int, {KEPT_ATTEMPTS})
                    AS bytes
            FROM sluicegate.endings WHERE ended_at <= now - (body -> 'retention')::bigint
            ORDER BY ended_at LIMIT (body -> 'limit')::integer
        ) AS oldest
    ) AS summed WHERE bytes_before < {BYTE_BUDGET};

    DELETE FROM sluicegate.attempts WHERE seq = ANY (expired);
    DELETE FROM sluicegate.reports WHERE seq = ANY (expired);
    DELETE FROM sluicegate.endings WHERE seq = ANY (expired);
    DELETE FROM sluicegate.tasks WHERE seq = ANY (expired);

    PERFORM rules.move(movements);
    RETURN to_json(coalesce(cardinality(expired), 0));
END $$;
