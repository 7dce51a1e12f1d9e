-- Hands the oldest unread signal of a name to the first receive that it was in time for. If the
-- clock has stepped back since it was sent, it counts as sent now.
CREATE TEMP VIEW deliver (seq, name, now) AS SELECT NULL, NULL, NULL;
CREATE TEMP TABLE delivery (signal, receive);

CREATE TEMP TRIGGER deliver INSTEAD OF INSERT ON deliver BEGIN
    INSERT INTO delivery SELECT oldest.number, records.number FROM (
        SELECT number, sent_at FROM signals WHERE seq = new.seq AND name = new.name AND NOT is_read
        ORDER BY number LIMIT 1
    ) AS oldest CROSS JOIN records INDEXED BY records_unreceived
    WHERE seq = new.seq AND name = new.name AND type = 'receive' AND ended_at IS NULL
        AND min(sent_at, new.now) <= coalesce(deadline, new.now)
    ORDER BY records.number LIMIT 1;

    UPDATE records SET signal = (SELECT signal FROM delivery),
        value = (SELECT value FROM signals WHERE number = (SELECT signal FROM delivery))
    WHERE (seq, name, number) = (new.seq, new.name, (SELECT receive FROM delivery));

    UPDATE signals SET is_read = 1, value = NULL WHERE number = (SELECT signal FROM delivery);
    UPDATE journals SET unread = unread - 1 WHERE seq = new.seq AND EXISTS (SELECT 1 FROM delivery);

    INSERT INTO complete SELECT new.seq, new.name, receive, new.now FROM delivery;
    DELETE FROM delivery;
END;

CREATE TEMP TABLE signal_verdicts (seq, verdict);
CREATE TEMP VIEW last_signal AS SELECT * FROM signal_verdicts ORDER BY rowid DESC LIMIT 1;
CREATE TEMP VIEW add_signal (now, id, name, signal_id, value, request) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_signal INSTEAD OF INSERT ON add_signal BEGIN
    INSERT INTO signal_verdicts SELECT seq, CASE
        WHEN seq IS NULL THEN 'unknown'
        WHEN new.request IS NOT NULL AND (
            SELECT request IS NOT new.request FROM signals
            WHERE seq = task.seq AND signal_id = new.signal_id
        ) THEN 'conflict'
        WHEN EXISTS (SELECT 1 FROM signals WHERE seq = task.seq AND signal_id = new.signal_id)
            THEN 'duplicate'
        WHEN NOT EXISTS (SELECT 1 FROM live WHERE seq = task.seq) THEN 'ended'
        -- A signal that a receive is waiting for takes no room in the mailbox.
        WHEN (SELECT unread FROM journals WHERE seq = task.seq) >= {UNREAD_SIGNALS}
            AND NOT EXISTS (
                SELECT 1 FROM records INDEXED BY records_unreceived
                WHERE seq = task.seq AND name = new.name AND type = 'receive' AND ended_at IS NULL
                    AND new.now <= coalesce(deadline, new.now)
            ) THEN 'full'
        ELSE 'stored'
    END FROM (SELECT (SELECT seq FROM tasks WHERE id = new.id) AS seq) AS task;

    INSERT INTO signals (seq, name, signal_id, sent_at, value, request)
    SELECT seq, new.name, new.signal_id, new.now, new.value, new.request FROM last_signal
    WHERE verdict = 'stored';

    INSERT INTO note_change SELECT seq, length(CAST(new.value AS BLOB))
    FROM last_signal WHERE verdict = 'stored';
    UPDATE journals SET unread = unread + 1
    WHERE seq = (SELECT seq FROM last_signal WHERE verdict = 'stored');
    INSERT INTO deliver SELECT seq, new.name, new.now FROM last_signal WHERE verdict = 'stored';
END;

CREATE TEMP TRIGGER signal INSTEAD OF INSERT ON signal_command BEGIN
    INSERT INTO add_signal
    SELECT new.now, json_extract(value, '$.id'), json_extract(value, '$.name'),
        json_extract(value, '$.signal_id'), json_extract(value, '$.value'),
        json_extract(value, '$.request')
    FROM json_each(new.body, '$.signals');

    INSERT INTO results SELECT json_group_array(verdict) FROM signal_verdicts;
    DELETE FROM signal_verdicts;
END;
