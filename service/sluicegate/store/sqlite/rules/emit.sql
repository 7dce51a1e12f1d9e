CREATE TEMP TABLE emitted (seq, attempt, given);

CREATE TEMP TRIGGER emit INSTEAD OF INSERT ON emit_command BEGIN
    INSERT INTO emitted SELECT seq, attempt, value
    FROM json_each(new.body, '$.chunks') LEFT JOIN live ON seq = json_extract(value, '$.seq')
        AND claim = json_extract(value, '$.claim') AND node IS NOT NULL;

    INSERT INTO note_change SELECT seq, length(CAST(json_extract(given, '$.value') AS BLOB))
    FROM emitted WHERE seq IS NOT NULL;

    INSERT OR IGNORE INTO chunks (seq, number, attempt, anchor, bytes, value)
    SELECT seq, json_extract(given, '$.number'), attempt, json_extract(given, '$.anchor'),
        json_extract(given, '$.bytes'), json_extract(given, '$.value')
    FROM emitted WHERE seq IS NOT NULL;

    INSERT INTO drop_chunks SELECT seq, json_extract(given, '$.drops_below'),
        min(length(CAST(json_extract(given, '$.value') AS BLOB)) + 1, {CHUNKS_DROPPED_AT_ONCE})
    FROM emitted WHERE seq IS NOT NULL AND json_extract(given, '$.drops_below') > 0;

    INSERT INTO results SELECT json_group_array(json(iif(seq IS NULL, 'false', 'true')))
    FROM emitted;
    DELETE FROM emitted;
END;

CREATE TEMP VIEW drop_chunks (seq, below, most) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER drop_chunks INSTEAD OF INSERT ON drop_chunks BEGIN
    DELETE FROM chunks WHERE seq = new.seq AND bytes < new.below
        AND number < (SELECT min(number) FROM chunks WHERE seq = new.seq) + new.most;
END;
