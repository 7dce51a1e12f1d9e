-- Stores one submitted task, after looking at the unfinished ones of its kind and key.
CREATE TEMP VIEW insert_alone (now, place, id, kind, key, group_name, debounce, is_unique) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER insert_alone INSTEAD OF INSERT ON insert_alone BEGIN
    INSERT OR REPLACE INTO aliases (id, seq, sent_at)
    SELECT new.id, seq, new.now FROM live INDEXED BY live_by_key_and_kind
    WHERE new.is_unique AND key = new.key AND kind = new.kind
        AND state NOT IN {CANCELLED}
    ORDER BY seq LIMIT 1;

    UPDATE submitted SET known = 1
    WHERE rowid = new.place AND EXISTS (SELECT 1 FROM aliased WHERE alias = new.id);

    INSERT INTO reviewed (seq) SELECT seq FROM unstarted
    WHERE new.debounce IS NOT NULL AND key = new.key AND kind = new.kind
    ORDER BY seq LIMIT {SUPERSEDED_BY_A_SUBMIT};

    UPDATE submitted SET last_seen = (SELECT max(seq) FROM reviewed)
    WHERE rowid = new.place AND (SELECT count(*) FROM reviewed) = {SUPERSEDED_BY_A_SUBMIT};

    -- The oldest task is not superseded once it has been put off for the longest time allowed. A
    -- new task joins the back of the queue, so behind a backlog each would be replaced before it
    -- started.
    DELETE FROM reviewed WHERE seq = (
        SELECT seq FROM live WHERE seq = (SELECT min(seq) FROM reviewed) AND run_at <= new.now
            AND first_sent + {LONGEST_DEBOUNCE} * new.debounce <= new.now
    );

    UPDATE submitted SET (first_sent, run_at) = (
        SELECT since, max(new.now, min(new.now + debounce, since + {LONGEST_DEBOUNCE} * debounce))
        FROM (
            -- The clock may have stepped back since the first was sent.
            SELECT min(coalesce(min(live.first_sent), new.now), new.now) AS since
            FROM reviewed CROSS JOIN live USING (seq)
        )
    ) WHERE rowid = new.place AND debounce IS NOT NULL;

    INSERT INTO insert_tasks
    SELECT new.now, new.place, new.place, count(*), total(group_name IS new.group_name)
    FROM reviewed CROSS JOIN live USING (seq);

    -- A task that was refused supersedes nothing.
    DELETE FROM reviewed WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE id = new.id);
    INSERT INTO end_superseded VALUES (new.id, new.now);
END;
