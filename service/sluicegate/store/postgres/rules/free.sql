CREATE FUNCTION rules.free(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given record;
    its record;
BEGIN
    FOR given IN SELECT * FROM jsonb_to_recordset(body -> 'steps')
        AS (seq bigint, claim integer, name text, used jsonb, holds jsonb)
    LOOP
        UPDATE sluicegate.quotas SET held_at = now, held_until = now + (given.holds -> name)::bigint
        WHERE given.holds <> '{}' AND now + (given.holds -> name)::bigint > coalesce(held_until, now);

        SELECT claim, since, uses INTO its FROM sluicegate.quota_slots
        WHERE (seq, name) = (given.seq, given.name) AND coalesce(claim, given.claim) = given.claim;
        CONTINUE WHEN NOT FOUND;

        -- An excess counts from now. A refund comes off the estimate, while that still counts.
        PERFORM rules.spend(key, CASE WHEN excess > 0 THEN now ELSE its.since END, greatest(
            excess, -coalesce((
                SELECT units FROM sluicegate.quota_spends WHERE (quota, spent_at) = (key, its.since)
            ), 0)
        )) FROM (
            SELECT key, value::bigint - (its.uses -> key)::bigint AS excess
            FROM jsonb_each(given.used) WHERE its.claim IS NOT NULL AND its.uses ? key
        ) AS corrected;
        PERFORM rules.drop_slots(given.seq, given.name);
    END LOOP;
    RETURN 'null';
END $$;
