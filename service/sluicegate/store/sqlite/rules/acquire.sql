-- Puts a step in its line, one turn after the head and after the last step of its own group. A step
-- whose offer came to nothing goes back to the front.
CREATE TEMP VIEW join_line (now, seq, name, line, uses, lacked, rank, group_name, version) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER join_line INSTEAD OF INSERT ON join_line BEGIN
    DELETE FROM records WHERE (seq, name, number) = (new.seq, new.name, 0) AND is_void;
    INSERT INTO note_change VALUES (new.seq, 0);
    INSERT OR IGNORE INTO quota_lines (line) VALUES (new.line);

    INSERT OR IGNORE INTO records (seq, name, number, type, place, change, started_at, tries,
        version)
    SELECT seq, new.name, 0, 'backoff', changes, changes, new.now, 0, new.version FROM journals
    WHERE seq = new.seq;

    UPDATE records SET change = (SELECT changes FROM journals WHERE seq = new.seq),
        deadline = NULL, ended_at = NULL, is_given_up = 0, digest = new.lacked,
        quota_line = new.line, quota_uses = new.uses, quota_rank = new.rank,
        quota_group = new.group_name, quota_turn = (
            SELECT iif(records.digest IS NOT NULL AND NOT records.was_woken, front, 1 + max(front, (
                SELECT coalesce(max(quota_turn), 0) FROM records INDEXED BY records_in_line_by_group
                WHERE (quota_line, quota_rank, quota_group) = (new.line, new.rank, new.group_name)
                    AND {IS_IN_LINE}
            ))) FROM (SELECT coalesce((
                SELECT min(quota_turn) FROM records INDEXED BY records_in_line
                WHERE (quota_line, quota_rank) = (new.line, new.rank) AND {IS_IN_LINE}
            ), (
                SELECT max(turn) FROM json_each(new.uses) CROSS JOIN quotas ON quotas.name = key
            )) AS front)
        )
    WHERE (seq, name, number) = (new.seq, new.name, 0) AND type = 'backoff';
END;

CREATE TEMP TABLE acquisition (had_offer, verdict);
CREATE TEMP TABLE acquired (verdict);
CREATE TEMP TABLE wanted_quotas (quota, units, max_units, fits);
CREATE TEMP VIEW acquire_new (now, seq, claim, name, line, uses, version) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER acquire_new INSTEAD OF INSERT ON acquire_new
WHEN (SELECT verdict FROM acquisition) IS NULL BEGIN
    INSERT INTO drop_slots SELECT seq, name FROM quota_slots
    WHERE (seq, name) = (new.seq, new.name);

    -- A step with no offer comes after every head.
    INSERT INTO wanted_quotas SELECT quota, value, max_units,
        NOT is_closed AND slots > 0 AND value <= room AND (had_offer OR (
            SELECT count(*) < own.slots AND value + total(units) <= own.room FROM quota_needs
            WHERE quota = own.quota AND is_kept
        ))
    FROM acquisition CROSS JOIN json_each(new.uses) CROSS JOIN quota_rooms AS own ON quota = key;

    UPDATE acquisition SET verdict = coalesce((
        SELECT json_array(quota, max_units) FROM wanted_quotas WHERE units > max_units
        ORDER BY quota LIMIT 1
    ), iif(
        (SELECT min(fits) FROM wanted_quotas)
            AND (had_offer OR NOT EXISTS (SELECT 1 FROM quota_heads WHERE line = new.line)),
        '"started"', '"waiting"'
    ));

    INSERT INTO start_step SELECT new.now, new.seq, new.claim, new.name, new.uses FROM acquisition
    WHERE verdict = '"started"';

    INSERT INTO join_line SELECT new.now, seq, new.name, new.line, new.uses,
        (SELECT quota FROM wanted_quotas ORDER BY fits, quota LIMIT 1),
        (rank + 1) >> 1, coalesce(group_name, ''), new.version
    FROM acquisition CROSS JOIN live WHERE acquisition.verdict = '"waiting"' AND seq = new.seq;
    DELETE FROM wanted_quotas;
END;

CREATE TEMP VIEW start_step (now, seq, claim, name, uses) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER start_step INSTEAD OF INSERT ON start_step BEGIN
    INSERT INTO quota_slots (seq, name, claim, since, uses)
    VALUES (new.seq, new.name, new.claim, new.now, new.uses);
    INSERT INTO add_to_quotas VALUES (new.uses, 1, 0);
    INSERT INTO spend SELECT key, new.now, value FROM json_each(new.uses);
END;

CREATE TEMP VIEW acquire_one (now, seq, claim, name, line, uses, version) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER acquire_one INSTEAD OF INSERT ON acquire_one BEGIN
    INSERT INTO acquisition SELECT EXISTS (
        SELECT 1 FROM quota_slots WHERE (seq, name) = (new.seq, new.name) AND claim IS NULL
    ), CASE
        WHEN NOT EXISTS (
            SELECT 1 FROM live WHERE seq = new.seq AND claim = new.claim AND node IS NOT NULL
        ) THEN '"refused"'
        WHEN EXISTS (
            SELECT 1 FROM quota_slots WHERE (seq, name, claim) = (new.seq, new.name, new.claim)
        ) THEN '"started"'
        WHEN EXISTS (
            SELECT 1 FROM records WHERE (seq, name, number) = (new.seq, new.name, 0) AND {IS_IN_LINE}
        ) THEN '"waiting"'
    END;
    INSERT INTO acquire_new
    VALUES (new.now, new.seq, new.claim, new.name, new.line, new.uses, new.version);

    INSERT INTO acquired SELECT verdict FROM acquisition;
    DELETE FROM acquisition;
END;

CREATE TEMP TRIGGER acquire INSTEAD OF INSERT ON acquire_command BEGIN
    INSERT INTO age_quotas VALUES (new.now);

    INSERT INTO acquire_one SELECT new.now, json_extract(value, '$.seq'),
        json_extract(value, '$.claim'), json_extract(value, '$.name'),
        json_extract(value, '$.line'), json_extract(value, '$.uses'),
        json_extract(value, '$.version')
    FROM json_each(new.body, '$.steps');

    INSERT INTO results SELECT json_group_array(json(verdict)) FROM acquired;
    DELETE FROM acquired;
END;
