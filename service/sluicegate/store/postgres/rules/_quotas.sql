-- A step that waits for quotas is an open backoff with a `digest`, so whatever ends, voids or
-- deletes that record also takes the step out of its *line*. Steps that use the same quotas share a
-- line, and only its first step, the *head*, is ever looked at.
--
-- When a head fits, it gets an *offer*: its slots and units are set aside, and its task is woken.
-- The units count against the rate only from the step's real start, however late that is.

-- What is in force for each quota, and what is left of it.
CREATE VIEW rules.quota_rooms AS
SELECT quotas.name AS quota, turn, held_until, first_spent,
    is_paused IS TRUE OR held_until IS NOT NULL AS is_closed,
    least(coalesce(limits.max_running, quotas.max_running) - running, {MOST_OFFERS})
        - offered AS slots,
    coalesce(max_starts, max_units) AS max_units,
    coalesce(max_starts, max_units, {LAST_SEQ}) - spent - offered_units AS room,
    coalesce(limits.period, quotas.period) AS period
FROM sluicegate.quotas LEFT JOIN sluicegate.limits
    ON NOT is_group AND limits.name = ANY (ARRAY['{QUOTA_PREFIX}' || quotas.name]);

CREATE VIEW rules.quota_heads AS
SELECT line, head.* FROM sluicegate.quota_lines, LATERAL (
    SELECT seq, name COLLATE "C" AS name, quota_rank, quota_turn, quota_uses, digest, was_woken
    FROM sluicegate.records WHERE quota_line = line AND {IS_IN_LINE}
        AND (quota_rank, quota_turn, seq) >= (first_rank, first_turn, first_seq)
    ORDER BY quota_rank, quota_turn, seq, name COLLATE "C" LIMIT 1
) AS head;

-- What each head needs of each quota. Later steps must leave it what `is_kept`, so it cannot be
-- starved. That is its share of the quota that it first lacked and, once that has room, of all.
CREATE VIEW rules.quota_needs AS
SELECT *, NOT bool_or(is_closed) OVER head AND (
    quota = digest OR bool_or(quota = digest AND slots > 0 AND units <= room) OVER head
) AS is_kept
FROM (
    SELECT heads.*, own.*, value::bigint AS units
    FROM rules.quota_heads AS heads, jsonb_each(quota_uses),
        LATERAL (SELECT * FROM rules.quota_rooms WHERE quota = key OFFSET 0) AS own
) AS needs WINDOW head AS (PARTITION BY line);

CREATE FUNCTION rules.add_to_quotas(uses jsonb, more_running integer, more_offered integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.quotas SET running = running + more_running, offered = offered + more_offered,
        offered_units = offered_units + more_offered * (uses -> name)::bigint
    WHERE uses ? name;
END $$;

-- Gives back a step's slots, or its offer.
CREATE FUNCTION rules.drop_slots(task bigint, its_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    its record;
BEGIN
    DELETE FROM sluicegate.quota_slots WHERE (seq, name) = (task, its_name)
    RETURNING uses, (claim IS NULL)::integer AS offers INTO its;
    IF FOUND THEN
        PERFORM rules.add_to_quotas(its.uses, its.offers - 1, -its.offers);
    END IF;
END $$;

-- Counts units against a rate. Fewer than none are a refund.
CREATE FUNCTION rules.spend(its_quota text, moment bigint, more bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF more <> 0 AND (SELECT period FROM rules.quota_rooms WHERE quota = its_quota) > 0 THEN
        INSERT INTO sluicegate.quota_spends (quota, spent_at, units) VALUES (its_quota, moment, more)
        ON CONFLICT (quota, spent_at) DO UPDATE SET units = quota_spends.units + more;
        UPDATE sluicegate.quotas SET spent = spent + more, first_spent = least(first_spent, moment)
        WHERE name = its_quota;
    END IF;
END $$;

-- Returns how many units it has forgotten.
CREATE FUNCTION rules.forget_spends(its_quota text, first bigint, last bigint) RETURNS bigint
LANGUAGE plpgsql STRICT AS $$
DECLARE
    forgotten bigint;
BEGIN
    WITH deleted AS (
        DELETE FROM sluicegate.quota_spends
        WHERE quota = its_quota AND spent_at BETWEEN first AND last RETURNING units
    )
    SELECT sum(units) INTO forgotten FROM deleted;
    UPDATE sluicegate.quotas SET spent = spent - forgotten,
        first_spent = CASE first WHEN first_spent THEN last + 1 ELSE first_spent END
    WHERE name = its_quota;
    RETURN forgotten;
END $$;

-- Ends the holds that are over, and forgets the units that were spent a period ago.
CREATE FUNCTION rules.age_quotas(now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.quotas SET held_at = NULL, held_until = NULL WHERE held_until <= now;

    PERFORM rules.forget_spends(quota, first_spent, (
        SELECT max(spent_at) FROM (
            SELECT spent_at FROM sluicegate.quota_spends WHERE quota = own.quota
                AND spent_at BETWEEN own.first_spent AND now - coalesce(own.period, 0)
            ORDER BY spent_at LIMIT {ADVANCED_AT_ONCE}
        ) AS oldest
    )) FROM rules.quota_rooms AS own;
END $$;
