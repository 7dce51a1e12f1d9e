-- A step that waits for quotas is an open backoff with a `digest`, so whatever ends, voids or
-- deletes that record also takes the step out of its *line*. Steps that use the same quotas share a
-- line, and only its first step, the *head*, is ever looked at.
--
-- When a head fits, it gets an *offer*: its slots and units are set aside, and its task is woken.
-- The units count against the rate only from the step's real start, however late that is.

-- What is in force for each quota, and what is left of it.
CREATE TEMP VIEW quota_rooms AS
SELECT quotas.name AS quota, turn, held_until,
    is_paused IS 1 OR held_until IS NOT NULL AS is_closed,
    min(coalesce(limits.max_running, quotas.max_running, {NO_BOUND}) - running, {MOST_OFFERS})
        - offered AS slots,
    coalesce(max_starts, max_units) AS max_units,
    coalesce(max_starts, max_units, {LAST_SEQ}) - spent - offered_units AS room,
    coalesce(limits.period, quotas.period) AS period
FROM quotas LEFT JOIN limits ON is_group = 0 AND limits.name = '{QUOTA_PREFIX}' || quotas.name;

CREATE TEMP VIEW quota_heads AS
SELECT line, seq, name, quota_rank, quota_turn, quota_uses, digest, was_woken
FROM quota_lines CROSS JOIN records ON records.rowid = (
    SELECT rowid FROM records INDEXED BY records_in_line WHERE quota_line = line AND {IS_IN_LINE}
    ORDER BY quota_rank, quota_turn, seq, name LIMIT 1
);

-- What each head needs of each quota. Later steps must leave it what `is_kept`, so it cannot be
-- starved. That is its share of the quota that it first lacked and, once that has room, of all.
CREATE TEMP VIEW quota_needs AS
SELECT *, NOT max(is_closed) OVER head AND (
    quota = digest OR max(quota = digest AND slots > 0 AND units <= room) OVER head
) AS is_kept
FROM (
    SELECT quota_heads.*, quota_rooms.*, value AS units
    FROM quota_heads CROSS JOIN json_each(quota_uses) CROSS JOIN quota_rooms ON quota = key
) WINDOW head AS (PARTITION BY line);

CREATE TEMP VIEW add_to_quotas (uses, running, offered) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER add_to_quotas INSTEAD OF INSERT ON add_to_quotas BEGIN
    UPDATE quotas SET running = running + new.running, offered = offered + new.offered,
        offered_units = offered_units + new.offered * value
    FROM json_each(new.uses) WHERE name = key;
END;

-- Gives back a step's slots, or its offer.
CREATE TEMP VIEW drop_slots (seq, name) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER drop_slots INSTEAD OF INSERT ON drop_slots BEGIN
    INSERT INTO add_to_quotas SELECT uses, -(claim IS NOT NULL), -(claim IS NULL) FROM quota_slots
    WHERE (seq, name) = (new.seq, new.name);
    DELETE FROM quota_slots WHERE (seq, name) = (new.seq, new.name);
END;

-- Counts units against a rate. Fewer than none are a refund.
CREATE TEMP VIEW spend (quota, spent_at, units) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER spend INSTEAD OF INSERT ON spend
WHEN new.units <> 0 AND (SELECT period FROM quota_rooms WHERE quota = new.quota) BEGIN
    INSERT INTO quota_spends (quota, spent_at, units) VALUES (new.quota, new.spent_at, new.units)
    ON CONFLICT (quota, spent_at) DO UPDATE SET units = units + excluded.units;
    UPDATE quotas SET spent = spent + new.units WHERE name = new.quota;
END;

CREATE TEMP VIEW forget_spends (quota, after, up_to) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER forget_spends INSTEAD OF INSERT ON forget_spends
WHEN new.up_to IS NOT NULL BEGIN
    UPDATE quotas SET spent = spent - (
        SELECT sum(units) FROM quota_spends
        WHERE quota = new.quota AND spent_at > new.after AND spent_at <= new.up_to
    ) WHERE name = new.quota;
    DELETE FROM quota_spends
    WHERE quota = new.quota AND spent_at > new.after AND spent_at <= new.up_to;
END;

-- Ends the holds that are over, and forgets the units that were spent a period ago.
CREATE TEMP VIEW age_quotas (now) AS SELECT NULL;

CREATE TEMP TRIGGER age_quotas INSTEAD OF INSERT ON age_quotas BEGIN
    UPDATE quotas SET held_at = NULL, held_until = NULL WHERE held_until <= new.now;

    INSERT INTO forget_spends SELECT quota, 0, (
        SELECT max(spent_at) FROM (
            SELECT spent_at FROM quota_spends
            WHERE quota = own.quota AND spent_at <= new.now - coalesce(own.period, 0)
            ORDER BY spent_at LIMIT {ADVANCED_AT_ONCE}
        )
    ) FROM quota_rooms AS own;
END;
