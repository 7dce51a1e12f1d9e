-- The first head that fits beside what earlier heads keep, or that can never fit.
CREATE VIEW rules.next_in_line AS
SELECT seq, name, quota_turn, quota_uses, was_woken,
    bool_or(units > max_units) IS TRUE AS is_too_large
FROM (
    SELECT *, NOT is_closed AND count(*) FILTER (WHERE is_kept) OVER earlier < slots
        AND units + coalesce(sum(units) FILTER (WHERE is_kept) OVER earlier, 0) <= room AS fits
    FROM rules.quota_needs WINDOW earlier AS (
        PARTITION BY quota ORDER BY quota_rank, quota_turn, seq, name
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
) AS needs GROUP BY quota_rank, quota_turn, seq, name, quota_uses, was_woken
HAVING bool_and(fits) OR bool_or(units > max_units)
ORDER BY quota_rank, quota_turn, seq, name LIMIT 1;

-- Returns when time alone may next let a head go.
CREATE FUNCTION rules.serve_lines(now bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    head record;
    gets_offer boolean;
BEGIN
    SELECT * INTO head FROM rules.next_in_line;
    FOR count IN 1 .. {OFFERED_AT_ONCE} LOOP
        EXIT WHEN head.seq IS NULL;
        PERFORM rules.complete(head.seq, head.name COLLATE "default", 0, now);

        -- Nothing is set aside for a task that is held back, unless it has run since it was last
        -- woken so.
        gets_offer := NOT head.is_too_large AND (
            SELECT node IS NOT NULL OR head.was_woken OR blockers = 0
                AND (SELECT reason FROM rules.waits WHERE seq = live.seq) IN {STARTS_SOON}
            FROM sluicegate.live WHERE seq = head.seq
        ) IS TRUE;
        UPDATE sluicegate.records SET was_woken = NOT gets_offer
        WHERE (seq, name, number) = (head.seq, head.name COLLATE "default", 0)
            AND was_woken = gets_offer;

        IF gets_offer THEN
            INSERT INTO sluicegate.quota_slots (seq, name, since, uses)
            VALUES (head.seq, head.name, now, head.quota_uses);
            PERFORM rules.add_to_quotas(head.quota_uses, 0, 1);
        END IF;
        UPDATE sluicegate.quotas SET turn = head.quota_turn
        WHERE head.quota_uses ? name AND turn < head.quota_turn;
        SELECT * INTO head FROM rules.next_in_line;
    END LOOP;

    DELETE FROM sluicegate.quota_lines WHERE line <> ALL (array(SELECT line FROM rules.quota_heads));
    UPDATE sluicegate.quota_lines AS own
    SET first_rank = quota_rank, first_turn = quota_turn, first_seq = seq
    FROM (SELECT * FROM rules.quota_heads OFFSET 0) AS heads
    WHERE own.line = heads.line
        AND (first_rank, first_turn, first_seq) <> (quota_rank, quota_turn, seq);

    RETURN least(CASE WHEN head.seq IS NOT NULL THEN now END, (
        SELECT min(coalesce(held_until, coalesce(period, 0) + (
            SELECT min(spent_at) FROM sluicegate.quota_spends
            WHERE quota = needs.quota AND spent_at >= first_spent
        ))) FROM rules.quota_needs AS needs
    ));
END $$;

CREATE FUNCTION rules.sweep_quotas(now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.drop_slots(seq, name) FROM sluicegate.quota_slots AS own WHERE CASE
        WHEN claim IS NULL THEN since <= now - {OFFER_LASTS} OR since > now OR (
            SELECT is_void OR is_given_up FROM sluicegate.records
            WHERE (seq, name, number) = (own.seq, own.name, 0)
        ) IS NOT FALSE
        ELSE (
            SELECT claim = own.claim AND {IS_CLAIMED} FROM sluicegate.live WHERE seq = own.seq
        ) IS NOT TRUE
    END;

    -- What was stored while the clock was ahead starts again from now.
    UPDATE sluicegate.quotas SET held_at = now, held_until = held_until - (held_at - now)
    WHERE held_at > now;
    PERFORM rules.spend(name, now, rules.forget_spends(name, now + 1, (
        SELECT max(spent_at) FROM sluicegate.quota_spends WHERE quota = name AND spent_at > now
    ))) FROM sluicegate.quotas;
END $$;

CREATE FUNCTION rules.offer(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    sweeps boolean := body -> 'sweeps';
    due_at bigint;
BEGIN
    IF body -> 'declared' <> '[]' THEN
        INSERT INTO sluicegate.quotas (name, max_running, max_units, period)
        SELECT * FROM jsonb_to_recordset(body -> 'declared')
            AS (name text, max_running integer, max_units integer, period bigint)
        ON CONFLICT (epoch, name) DO UPDATE SET max_running = excluded.max_running,
            max_units = excluded.max_units, period = excluded.period;
    END IF;
    IF sweeps THEN
        PERFORM rules.sweep_quotas(now);
    END IF;
    PERFORM rules.age_quotas(now);

    IF EXISTS (SELECT FROM sluicegate.quota_lines) THEN
        due_at := rules.serve_lines(now);
        due_at := least(due_at, (
            SELECT min(since) + {OFFER_LASTS} FROM sluicegate.quota_slots
            WHERE sweeps AND claim IS NULL AND EXISTS (SELECT FROM sluicegate.quota_lines)
        ));
    END IF;
    RETURN coalesce(to_json(due_at), 'null');
END $$;
