-- Starts a task again, if it has no child left. `park` calls this, and then makes the task ready.
CREATE TEMP VIEW restart_task (seq, given) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER restart_task INSTEAD OF INSERT ON restart_task
WHEN new.given IS NOT NULL AND (SELECT children FROM journals WHERE seq = new.seq) IS NOT TRUE BEGIN
    INSERT INTO note_change VALUES (new.seq, 0);
    INSERT INTO forget_crashes VALUES (new.seq);
    INSERT INTO set_input
    VALUES (new.seq, json_extract(new.given, '$.input'), json_extract(new.given, '$.is_named'));
    UPDATE tasks SET restarts = restarts + 1 WHERE seq = new.seq;
    UPDATE live SET failures = 0 WHERE seq = new.seq;

    -- A signal that the handler never saw goes back to the mailbox.
    UPDATE signals SET is_read = 0, value = taken.value FROM (
        SELECT signal, records.value FROM json_each(new.given, '$.unseen') AS unseen
            CROSS JOIN records
        WHERE seq = new.seq AND name = json_extract(unseen.value, '$[0]')
            AND number = json_extract(unseen.value, '$[1]')
    ) AS taken WHERE number = taken.signal AND reply IS NULL;

    -- Signals that were taken are kept for a time, so that a resend is recognised. They are deleted
    -- one restart's worth at a time, as the store knows only which restart dropped each.
    DELETE FROM signals WHERE seq = new.seq AND dropped_by < (
        SELECT coalesce(dropped_by, (SELECT restarts FROM tasks WHERE seq = new.seq)) AS restart
        FROM signals WHERE seq = new.seq AND is_read
        ORDER BY restart DESC LIMIT 1 OFFSET {KEPT_SIGNALS} - 1
    );
    UPDATE signals SET dropped_by = (SELECT restarts FROM tasks WHERE seq = new.seq)
    WHERE seq = new.seq AND is_read AND dropped_by IS NULL;

    INSERT INTO count_descendants SELECT seq, -descendants FROM journals WHERE seq = new.seq;
    DELETE FROM records WHERE seq = new.seq;
    INSERT INTO clear_undos VALUES (json_array(new.seq), {LAST_SEQ});
    UPDATE undos SET is_dropped = 1  -- Prunes delete those that are left.
    WHERE number = (SELECT max(number) FROM undos WHERE owner = new.seq);

    UPDATE journals SET worst_cleanup = 0, tree_has_undone = 0,
        detached_to = (SELECT max(seq) FROM tasks WHERE parent = new.seq),
        earlier_chunks = (SELECT coalesce(max(number), 0) FROM chunks WHERE seq = new.seq),
        (unread, size) = (
            SELECT count(*) FILTER (WHERE NOT is_read), {ROW_BYTES} * count(*)
                + coalesce(sum(length(CAST(coalesce(value, reply) AS BLOB))), 0) + coalesce(
                    (SELECT bytes FROM chunks WHERE seq = new.seq ORDER BY number DESC LIMIT 1)
                    - (SELECT bytes FROM chunks WHERE seq = new.seq ORDER BY number LIMIT 1), 0
                )
            FROM signals WHERE seq = new.seq
        )
    WHERE seq = new.seq;
END;
