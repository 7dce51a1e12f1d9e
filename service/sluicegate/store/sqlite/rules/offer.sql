-- The first head that fits beside what earlier heads keep, or that can never fit.
CREATE TEMP VIEW next_in_line AS
SELECT seq, name, quota_turn, quota_uses, was_woken, max(units > max_units) IS 1 AS is_too_large
FROM (
    SELECT *, NOT is_closed AND total(is_kept) OVER earlier < slots
        AND units + total(units * is_kept) OVER earlier <= room AS fits
    FROM quota_needs WINDOW earlier AS (
        PARTITION BY quota ORDER BY quota_rank, quota_turn, seq, name
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
) GROUP BY line HAVING min(fits) OR is_too_large ORDER BY quota_rank, quota_turn, seq, name LIMIT 1;

CREATE TEMP TABLE next_step (seq, name, turn, uses, was_woken, is_too_large);
CREATE TEMP VIEW offer_next (now) AS SELECT NULL;

-- Nothing is set aside for a task that is held back, unless it has run since it was last woken so.
CREATE TEMP TRIGGER offer_next INSTEAD OF INSERT ON offer_next
WHEN EXISTS (SELECT 1 FROM next_step) BEGIN
    INSERT INTO complete SELECT seq, name, 0, new.now FROM next_step;

    UPDATE next_step SET was_woken = is_too_large OR NOT EXISTS (
        SELECT 1 FROM live WHERE seq = next_step.seq AND (
            node IS NOT NULL OR next_step.was_woken OR blockers = 0
                AND (SELECT reason FROM waits WHERE seq = live.seq) IN {STARTS_SOON}
        )
    );
    UPDATE records SET was_woken = (SELECT was_woken FROM next_step)
    WHERE (seq, name, number) = (SELECT seq, name, 0 FROM next_step);

    INSERT INTO quota_slots (seq, name, since, uses)
    SELECT seq, name, new.now, uses FROM next_step WHERE NOT was_woken;
    INSERT INTO add_to_quotas SELECT uses, 0, 1 FROM next_step WHERE NOT was_woken;
    UPDATE quotas SET turn = max(turn, (SELECT turn FROM next_step))
    WHERE name IN (SELECT key FROM next_step, json_each(uses));

    DELETE FROM next_step;
    INSERT INTO next_step SELECT * FROM next_in_line;
END;

CREATE TEMP TABLE quotas_due (due_at);
CREATE TEMP VIEW serve_lines (now) AS SELECT NULL;

CREATE TEMP TRIGGER serve_lines INSTEAD OF INSERT ON serve_lines
WHEN EXISTS (SELECT 1 FROM quota_lines) BEGIN
    INSERT INTO next_step SELECT * FROM next_in_line;

    -- A trigger has no loop, so this calls it once for each offer that a commit may make.
    INSERT INTO offer_next SELECT new.now FROM (
        WITH RECURSIVE offers (number) AS (
            SELECT 1 FROM next_step
            UNION ALL SELECT number + 1 FROM offers WHERE number < {OFFERED_AT_ONCE}
        )
        SELECT number FROM offers
    );
    DELETE FROM quota_lines WHERE line NOT IN (SELECT line FROM quota_heads);

    INSERT INTO quotas_due SELECT new.now FROM next_step
    UNION ALL SELECT coalesce(held_until, coalesce(period, 0) + (
        SELECT min(spent_at) FROM quota_spends WHERE quota = quota_needs.quota
    )) FROM quota_needs;
    DELETE FROM next_step;
END;

CREATE TEMP VIEW sweep_quotas (now, is_due) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER sweep_quotas INSTEAD OF INSERT ON sweep_quotas WHEN new.is_due BEGIN
    INSERT INTO drop_slots SELECT seq, name FROM quota_slots AS own WHERE CASE
        WHEN claim IS NULL THEN since <= new.now - {OFFER_LASTS} OR since > new.now OR NOT EXISTS (
            SELECT 1 FROM records WHERE (seq, name, number) = (own.seq, own.name, 0)
                AND NOT (is_void OR is_given_up)
        )
        ELSE NOT EXISTS (
            SELECT 1 FROM live WHERE seq = own.seq AND claim = own.claim AND node IS NOT NULL
        )
    END;

    -- What was stored while the clock was ahead starts again from now.
    UPDATE quotas SET held_at = new.now, held_until = held_until - (held_at - new.now)
    WHERE held_at > new.now;
    INSERT INTO spend SELECT quota, new.now, sum(units)
    FROM quotas CROSS JOIN quota_spends ON quota = name AND spent_at > new.now GROUP BY name;
    INSERT INTO forget_spends SELECT name, new.now, (
        SELECT max(spent_at) FROM quota_spends WHERE quota = name AND spent_at > new.now
    ) FROM quotas;
END;

CREATE TEMP TRIGGER offer INSTEAD OF INSERT ON offer_command BEGIN
    INSERT INTO quotas (name, max_running, max_units, period)
    SELECT json_extract(value, '$.name'), json_extract(value, '$.max_running'),
        json_extract(value, '$.max_units'), json_extract(value, '$.period')
    FROM json_each(new.body, '$.declared') WHERE true
    ON CONFLICT (name) DO UPDATE SET max_running = excluded.max_running,
        max_units = excluded.max_units, period = excluded.period;

    INSERT INTO sweep_quotas VALUES (new.now, json_extract(new.body, '$.sweeps'));
    INSERT INTO age_quotas VALUES (new.now);
    INSERT INTO serve_lines VALUES (new.now);

    INSERT INTO quotas_due SELECT min(since) + {OFFER_LASTS} FROM quota_slots
    WHERE json_extract(new.body, '$.sweeps') AND claim IS NULL
        AND EXISTS (SELECT 1 FROM quota_lines);
    INSERT INTO results SELECT json_quote(min(due_at)) FROM quotas_due;
    DELETE FROM quotas_due;
END;
