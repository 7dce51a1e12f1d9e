CREATE TEMP VIEW add_record (now, seq, name, number, type, given) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_record INSTEAD OF INSERT ON add_record BEGIN
    DELETE FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number) AND is_void;

    INSERT INTO undos (owner, added_by, added_as, kind, is_named, input)
    SELECT new.seq, new.seq, new.name, json_extract(new.given, '$.undo.kind'),
        json_extract(new.given, '$.undo.is_named') IS 1, json_extract(new.given, '$.undo.input')
    WHERE new.type = 'undo' AND NOT EXISTS (
        SELECT 1 FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number)
    );

    INSERT INTO note_change VALUES (new.seq, length(CAST(coalesce(
        json_extract(new.given, '$.value'), json_extract(new.given, '$.undo.input'), ''
    ) AS BLOB)));

    INSERT OR IGNORE INTO records (seq, name, number, type, place, change, started_at, deadline,
        ended_at, has_failed, value)
    SELECT seq, new.name, new.number, new.type, changes, changes,
        new.now - CAST(1e6 * json_extract(new.given, '$.seconds_ago') AS INTEGER),
        new.now + json_extract(new.given, '$.timeout'),
        iif(new.type IN ('step', 'undo') OR (new.type = 'result' AND children = 0), new.now, NULL),
        json_extract(new.given, '$.has_failed'), json_extract(new.given, '$.value')
    FROM journals WHERE seq = new.seq;

    -- A signal that is already here beats the deadline.
    INSERT INTO deliver SELECT new.seq, new.name, new.now WHERE new.type = 'receive';

    INSERT INTO time_out SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, new.name, new.number)
        AND ended_at IS NULL AND deadline <= new.now;
END;

CREATE TEMP VIEW time_out (seq, name, number, now) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER time_out INSTEAD OF INSERT ON time_out BEGIN
    UPDATE records SET has_failed = type = 'receive'
    WHERE (seq, name, number) = (new.seq, new.name, new.number);
    INSERT INTO complete VALUES (new.seq, new.name, new.number, new.now);
END;

CREATE TEMP TABLE offered (is_allowed, given);

CREATE TEMP TRIGGER record INSTEAD OF INSERT ON record_command BEGIN
    INSERT INTO offered SELECT EXISTS (
        SELECT 1 FROM live WHERE seq = json_extract(value, '$.seq')
            AND claim = json_extract(value, '$.claim') AND node IS NOT NULL
            AND (state = 'Running' OR json_extract(value, '$.type') = 'step')
    ), value
    FROM json_each(new.body, '$.records');

    INSERT INTO add_record SELECT new.now, json_extract(given, '$.seq'),
        json_extract(given, '$.name'), json_extract(given, '$.number'),
        json_extract(given, '$.type'), given
    FROM offered WHERE is_allowed;

    INSERT INTO results SELECT json_group_array(json(iif(is_allowed, 'true', 'false')))
    FROM offered;
    DELETE FROM offered;
END;
