-- Forgets the record at `place` and all that were made later. It touches no child, so its work is
-- bounded by the limits of one journal.
CREATE TEMP VIEW forget_from (seq, place, is_held) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER forget_from INSTEAD OF INSERT ON forget_from BEGIN
    INSERT INTO return_unseen_signals VALUES (new.seq, new.place, new.is_held);

    INSERT INTO count_descendants SELECT new.seq, -iif(min(place) < new.place,
        sum(total) FILTER (WHERE place >= new.place),
        (SELECT descendants FROM journals WHERE seq = new.seq)
    ) FROM records WHERE seq = new.seq AND total IS NOT NULL;

    DELETE FROM cancels WHERE parent = new.seq AND record IN (
        SELECT name FROM records WHERE seq = new.seq AND place >= new.place AND total IS NOT NULL
    );

    -- An undo stays registered, as its work was done. An earlier wait that was given up after the
    -- cut becomes void, as the call that beat it may be forgotten.
    UPDATE records SET is_void = 1 WHERE seq = new.seq
        AND iif(type = 'undo', place >= new.place, is_given_up AND change > new.place);
    DELETE FROM records
    WHERE seq = new.seq AND (place >= new.place OR type = 'result') AND type <> 'undo';

    -- A timeout starts anew, unless a `turn` record that is kept says that it fired.
    DELETE FROM records WHERE seq = new.seq AND type = 'timeout' AND name || ' ' || number NOT IN (
        SELECT json_extract(value, '$[0]') FROM records
        WHERE seq = new.seq AND type = 'turn' AND NOT is_void AND value IS NOT NULL
    );
END;

-- Queues a held task for a new attempt.
CREATE TEMP VIEW release (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER release INSTEAD OF INSERT ON release BEGIN
    INSERT INTO end_attempt SELECT seq, new.now, 'cancelled', cleanup,
        json_object('type', 'Held', 'message', coalesce(wait_detail, '')), NULL
    FROM live WHERE seq = new.seq AND wait_reason IS NOT NULL;

    UPDATE live SET run_at = new.now, retried_at = new.now, held_claim = NULL, wait_detail = NULL,
        failures = 0, crashes = 0, error = NULL, expires_at = NULL, first_sent = NULL,
        blockers = blockers & ~({TIME} | {SUSPECT}) | {TREE}
    WHERE seq = new.seq;
    INSERT INTO move
    SELECT kind, state, iif(parent IS NULL, 'Queued', 'QueuedChild'), 1, NULL, NULL, group_name
    FROM live WHERE seq = new.seq;

    UPDATE live SET state = iif(parent IS NULL, 'Queued', 'QueuedChild'), wait_reason = NULL
    WHERE seq = new.seq;
    INSERT INTO unblock VALUES (new.seq, {TREE});
END;

CREATE TEMP VIEW repair (now, seq, place, is_held, from_step, input, is_named) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER repair INSTEAD OF INSERT ON repair BEGIN
    INSERT INTO forget_from SELECT new.seq, new.place, new.is_held WHERE new.place IS NOT NULL;

    INSERT INTO release SELECT new.seq, new.now WHERE new.is_held;
    INSERT INTO requeued (seq) SELECT new.seq WHERE NOT new.is_held;
    INSERT INTO requeue_ended VALUES (new.now);

    INSERT INTO set_input SELECT new.seq, new.input, new.is_named WHERE new.input IS NOT NULL;
    UPDATE journals SET new_input_at = changes WHERE seq = new.seq AND new.input IS NOT NULL;

    INSERT INTO note_retry SELECT seq, attempt, new.now, new.from_step, new.input IS NOT NULL
    FROM live WHERE seq = new.seq;
END;

CREATE TEMP TABLE repair_verdicts (verdict, seq, place, is_held);
CREATE TEMP VIEW try_to_repair (now, id, from_step, draft) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER try_to_repair INSTEAD OF INSERT ON try_to_repair BEGIN
    INSERT INTO repair_verdicts SELECT CASE
        WHEN (SELECT {IS_BEING_TRIED} FROM live WHERE seq = task.seq) THEN 'being_tried'
        WHEN NOT (is_held OR EXISTS (SELECT 1 FROM retryable WHERE id = new.id))
            OR EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = task.seq)
            OR (new.draft IS NOT NULL
                AND (kind <> json_extract(new.draft, '$.kind') OR record IS NOT NULL))
            THEN 'refused'
        WHEN new.from_step IS NULL THEN 'queued'
        WHEN cut IS NULL THEN 'no_such_step'
        WHEN (SELECT has_undone FROM journals WHERE seq = task.seq) THEN 'undone'
        WHEN EXISTS (SELECT 1 FROM records WHERE seq = task.seq AND place >= cut AND unfinished > 0)
            THEN 'has_children'
        ELSE 'queued'
    END, seq, cut, is_held FROM (
        SELECT seq, kind, record,
            EXISTS (SELECT 1 FROM live WHERE seq = tasks.seq AND {WAS_JUST_HELD}) AS is_held,
            (SELECT max(place) FROM records
                WHERE seq = tasks.seq AND name = new.from_step AND {IS_VISIBLE}) AS cut
        FROM (SELECT NULL) LEFT JOIN tasks ON id = new.id
    ) AS task;

    INSERT INTO repair SELECT new.now, seq, place, is_held, new.from_step,
        json_extract(new.draft, '$.input'), json_extract(new.draft, '$.is_named') IS 1
    FROM (SELECT * FROM repair_verdicts ORDER BY rowid DESC LIMIT 1) WHERE verdict = 'queued';
END;

CREATE TEMP TRIGGER repair_all INSTEAD OF INSERT ON repair_command BEGIN
    INSERT INTO try_to_repair SELECT new.now, json_extract(value, '$.id'),
        json_extract(value, '$.from_step'), json_extract(value, '$.draft')
    FROM json_each(new.body, '$.repairs');

    INSERT INTO results SELECT json_group_array(verdict) FROM repair_verdicts;
    DELETE FROM repair_verdicts;
END;
