-- Each statement parses a record's JSON again. So the driver puts a long value here before it takes
-- the lock, and the JSON has only the number of its row.
CREATE TEMP TABLE long_values (value TEXT);

CREATE TEMP VIEW add_record (now, seq, name, number, type, value, given) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_record INSTEAD OF INSERT ON add_record BEGIN
    DELETE FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number) AND (
        is_void OR (type = 'backoff'
            AND (new.type <> 'backoff' OR json_extract(new.given, '$.tries') > tries))
    );

    INSERT INTO forget_crashes VALUES (iif(EXISTS (
        SELECT 1 FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number)
    ), NULL, new.seq));

    INSERT INTO undos (owner, added_by, added_as, kind, is_named, input)
    SELECT new.seq, new.seq, new.name, json_extract(new.given, '$.undo.kind'),
        json_extract(new.given, '$.undo.is_named') IS 1, json_extract(new.given, '$.undo.input')
    WHERE new.type = 'undo' AND NOT EXISTS (
        SELECT 1 FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number)
    );

    INSERT INTO note_change VALUES (new.seq, length(CAST(
        coalesce(new.value, json_extract(new.given, '$.undo.input'), '') AS BLOB
    )));

    INSERT OR IGNORE INTO records (seq, name, number, type, place, change, started_at, deadline,
        ended_at, has_failed, value, digest, version, tries)
    SELECT seq, new.name, new.number, new.type, changes, changes,
        new.now - CAST(1e6 * json_extract(new.given, '$.seconds_ago') AS INTEGER),
        new.now + json_extract(new.given, '$.timeout'),
        CASE WHEN new.type IN {FACTS} OR new.type = 'undo' OR (new.type = 'result' AND children = 0)
            THEN new.now END,
        json_extract(new.given, '$.has_failed'), new.value,
        json_extract(new.given, '$.digest'), json_extract(new.given, '$.version'),
        json_extract(new.given, '$.tries')
    FROM journals WHERE seq = new.seq;

    INSERT INTO start_wait VALUES (new.now, new.seq, new.name, new.number, new.type);
END;

CREATE TEMP VIEW start_wait (now, seq, name, number, type) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER start_wait INSTEAD OF INSERT ON start_wait WHEN new.type IN {WAITS} BEGIN
    -- A signal that is already here beats the deadline.
    INSERT INTO deliver SELECT new.seq, new.name, new.now WHERE new.type = 'receive';

    INSERT INTO time_out SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, new.name, new.number)
        AND ended_at IS NULL AND deadline <= new.now;
END;

CREATE TEMP VIEW time_out (seq, name, number, now) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER time_out INSTEAD OF INSERT ON time_out BEGIN
    UPDATE records SET has_failed = type <> 'delay'
    WHERE (seq, name, number) = (new.seq, new.name, new.number);
    INSERT INTO complete VALUES (new.seq, new.name, new.number, new.now);
END;

-- Ends a wait that its caller has left. A signal that the caller never saw goes back to the mailbox,
-- where its number puts it before those that were sent later.
CREATE TEMP VIEW give_up (now, seq, name, number, signal) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER give_up INSTEAD OF INSERT ON give_up BEGIN
    UPDATE signals SET is_read = 0, value = (
        SELECT value FROM records WHERE (seq, name, number) = (new.seq, new.name, new.number)
    ) WHERE number = new.signal;
    UPDATE journals SET unread = unread + 1 WHERE seq = new.seq AND new.signal IS NOT NULL;

    UPDATE records SET is_given_up = 1, signal = NULL, value = iif(has_failed, value, NULL)
    WHERE (seq, name, number) = (new.seq, new.name, new.number);
    INSERT INTO complete VALUES (new.seq, new.name, new.number, new.now);
    INSERT INTO deliver SELECT new.seq, new.name, new.now WHERE new.signal IS NOT NULL;
END;

-- A receive keeps a signal of the wrong type for good, so that no other receive gets it.
CREATE TEMP VIEW set_aside (now, seq, name, number) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER set_aside INSTEAD OF INSERT ON set_aside BEGIN
    UPDATE records SET has_failed = 1, signal = NULL
    WHERE (seq, name, number) = (new.seq, new.name, new.number);
    INSERT INTO complete VALUES (new.seq, new.name, new.number, new.now);
END;

CREATE TEMP VIEW apply_record (now, seq, name, number, action, given) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER write_record INSTEAD OF INSERT ON apply_record WHEN new.action = 'write' BEGIN
    INSERT INTO add_record VALUES (
        new.now, new.seq, new.name, new.number, json_extract(new.given, '$.type'),
        CASE json_type(new.given, '$.value') WHEN 'integer'
            THEN (SELECT value FROM long_values WHERE rowid = json_extract(new.given, '$.value'))
            ELSE json_extract(new.given, '$.value') END,
        new.given
    );
END;

CREATE TEMP TRIGGER change_record INSTEAD OF INSERT ON apply_record WHEN new.action <> 'write' BEGIN
    INSERT INTO give_up SELECT new.now, seq, name, number, signal FROM records
    WHERE new.action = 'give_up' AND (seq, name, number) = (new.seq, new.name, new.number)
        AND type IN {WAITS} AND NOT is_given_up;

    INSERT INTO add_reply SELECT seq, signal, json_extract(new.given, '$.value'), 1 FROM records
    WHERE new.action = 'set_aside' AND (seq, name, number) = (new.seq, new.name, new.number);

    INSERT INTO set_aside SELECT new.now, seq, name, number FROM records
    WHERE new.action = 'set_aside' AND (seq, name, number) = (new.seq, new.name, new.number)
        AND signal IS NOT NULL;
END;

-- Stands in for `command`, in a commit that has nothing but records.
CREATE TEMP VIEW only_records (node, now, body) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER only_records INSTEAD OF INSERT ON only_records BEGIN
    DELETE FROM results;
    UPDATE this_commit SET now = new.now;
    INSERT INTO record_command VALUES (new.node, new.now, new.body);
END;

CREATE TEMP TABLE offered (is_allowed, given);

CREATE TEMP TRIGGER record INSTEAD OF INSERT ON record_command BEGIN
    INSERT INTO offered SELECT EXISTS (
        SELECT 1 FROM live WHERE seq = json_extract(value, '$.seq')
            AND claim = json_extract(value, '$.claim') AND node IS NOT NULL
            AND (state = 'Running' OR json_extract(value, '$.type') IN {FACTS}
                OR json_extract(value, '$.type') = 'backoff'
                OR json_extract(value, '$.action') <> 'write')
    ), value
    FROM json_each(new.body, '$.records');

    INSERT INTO apply_record SELECT new.now, json_extract(given, '$.seq'),
        json_extract(given, '$.name'), json_extract(given, '$.number'),
        json_extract(given, '$.action'), given
    FROM offered WHERE is_allowed;

    INSERT INTO results SELECT json_group_array(json(iif(is_allowed, 'true', 'false')))
    FROM offered;
    DELETE FROM offered;
END;
