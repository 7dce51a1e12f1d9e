CREATE TEMP TABLE ticks (
    name TEXT UNIQUE, version, task, seen, settled_at, next_at, due_at, following, skipped,
    skipped_at, ran, outcome
);

CREATE TEMP TRIGGER tick INSTEAD OF INSERT ON tick_command BEGIN
    INSERT INTO ticks
    SELECT json_extract(value, '$.name'), json_extract(value, '$.version'),
        json_extract(value, '$.task'), json_extract(value, '$.seen'),
        json_extract(value, '$.settled_at'), json_extract(value, '$.next_at'),
        json_extract(value, '$.due_at'), json_extract(value, '$.following'),
        json_extract(value, '$.skipped'), json_extract(value, '$.skipped_at'),
        json_extract(value, '$.ran'), NULL
    FROM (SELECT value FROM json_each(new.body, '$.ticks') LIMIT -1 OFFSET 0);

    -- A tick counts only if the schedule is still as the node read it.
    DELETE FROM ticks WHERE NOT EXISTS (
        SELECT 1 FROM schedules WHERE name = ticks.name AND version = ticks.version AND (
            seen IS NULL OR settled_at = seen AND NOT is_paused
            AND (origin = 'set'
                OR EXISTS (SELECT 1 FROM declarers WHERE name = ticks.name AND node = new.node))
            AND (task IS NULL OR new.now < ticks.next_at + catch_up)
        )
    );

    UPDATE ticks SET outcome = CASE
        WHEN task IS NULL THEN 'planned'
        WHEN EXISTS (SELECT 1 FROM tasks WHERE id = task) THEN 'known'
        WHEN EXISTS (SELECT 1 FROM live WHERE key = '{SCHEDULE_KEY}' || name) THEN 'last_run'
    END;

    INSERT INTO admit_command VALUES (new.node, new.now, json_set(
        json_extract(new.body, '$.admit'), '$.tasks', json((
            SELECT json_group_array(json(value)) FROM json_each(new.body, '$.admit.tasks')
            WHERE json_extract(value, '$.id') IN (SELECT task FROM ticks WHERE outcome IS NULL)
        ))
    ));

    UPDATE ticks
    SET outcome = iif(EXISTS (SELECT 1 FROM tasks WHERE id = task), 'submitted', 'capacity')
    WHERE outcome IS NULL;

    UPDATE schedules SET (last_at, last_task) = (
        SELECT coalesce(ticks.next_at, new.now), task FROM ticks WHERE name = schedules.name
    )
    WHERE name IN (
        SELECT name FROM ticks WHERE outcome = 'submitted' OR outcome = 'known' AND seen IS NOT NULL
    );

    UPDATE ticks SET settled_at = next_at, next_at = following, due_at = following
    WHERE outcome IN ('submitted', 'known');

    UPDATE schedules
    SET (settled_at, next_at, due_at, held_by, tried_at, skipped, skipped_at, skipped_for,
        ran
    ) = (
        SELECT settled_at, next_at, due_at,
            CASE WHEN outcome IN ('last_run', 'capacity') THEN outcome END, new.now,
            max(schedules.skipped + skipped, 0),
            coalesce(skipped_at, iif(schedules.skipped_at <= new.now, schedules.skipped_at, NULL)),
            CASE
                WHEN skipped_at IS NULL THEN schedules.skipped_for
                WHEN skipped_at = schedules.next_at THEN coalesce(schedules.held_by, 'late')
                ELSE 'late'
            END,
            iif(outcome IN ('submitted', 'known'), ran, schedules.ran)
        FROM ticks WHERE name = schedules.name
    )
    WHERE name IN (SELECT name FROM ticks WHERE seen IS NOT NULL);

    -- The admission has added its answer, which becomes a part of this one.
    UPDATE results SET result = json_object(
        'outcomes', json((SELECT json_group_object(name, outcome) FROM ticks)),
        'admitted', json(result)
    ) WHERE rowid = (SELECT max(rowid) FROM results);
    DELETE FROM ticks;
END;
