-- Adds a node's counts to the totals, unless a commit whose answer was lost has added them already.
CREATE TEMP TRIGGER tally INSTEAD OF INSERT ON tally_command BEGIN
    INSERT INTO totals (metric, kind, label, bucket, events, micros)
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]'), json_extract(value, '$[4]'), json_extract(value, '$[5]')
    FROM json_each(new.body, '$.additions')
    WHERE NOT EXISTS (
        SELECT 1 FROM tallies WHERE node = new.node AND number >= json_extract(new.body, '$.number')
    )
    ON CONFLICT (metric, kind, label, bucket)
    DO UPDATE SET events = events + excluded.events, micros = micros + excluded.micros;

    INSERT INTO tallies (node, number, sent_at)
    VALUES (new.node, json_extract(new.body, '$.number'), new.now)
    ON CONFLICT (node) DO UPDATE SET number = excluded.number, sent_at = new.now
    WHERE number < excluded.number;

    DELETE FROM tallies WHERE sent_at < new.now - {TALLIES_KEPT};

    INSERT INTO results VALUES ('null');
END;
