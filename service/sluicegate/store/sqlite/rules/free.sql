CREATE TEMP VIEW free_one (now, seq, claim, name, given) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER free_one INSTEAD OF INSERT ON free_one BEGIN
    UPDATE quotas SET held_at = new.now, held_until = new.now + value
    FROM json_each(new.given, '$.holds')
    WHERE name = key AND new.now + value > coalesce(held_until, new.now);

    -- An excess counts from now. A refund comes off the estimate, while that still counts.
    INSERT INTO spend SELECT quota, iif(excess > 0, new.now, since), max(excess, -coalesce((
        SELECT units FROM quota_spends WHERE quota = corrected.quota AND spent_at = since
    ), 0)) FROM (
        SELECT used.key AS quota, since, used.value - estimate.value AS excess
        FROM quota_slots CROSS JOIN json_each(new.given, '$.used') AS used
            CROSS JOIN json_each(uses) AS estimate ON estimate.key = used.key
        WHERE (seq, name, claim) = (new.seq, new.name, new.claim)
    ) AS corrected;

    INSERT INTO drop_slots SELECT seq, name FROM quota_slots
    WHERE (seq, name) = (new.seq, new.name) AND coalesce(claim, new.claim) = new.claim;
END;

CREATE TEMP TRIGGER free INSTEAD OF INSERT ON free_command BEGIN
    INSERT INTO free_one SELECT new.now, json_extract(value, '$.seq'),
        json_extract(value, '$.claim'), json_extract(value, '$.name'), value
    FROM json_each(new.body, '$.steps');

    INSERT INTO results VALUES ('null');
END;
