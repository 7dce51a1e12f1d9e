CREATE TEMP TABLE admitting (now, capacity, waiting_capacity, group_capacity, halves_groups);
CREATE TEMP TABLE submitted (
    id, kind, input, is_named, meta, note, priority, key, run_at, group_name, expires, debounce,
    is_unique, known, first_sent, is_refused, last_seen, is_relative
);
CREATE TEMP VIEW admitted AS
SELECT seq, submitted.rowid AS place, submitted.* FROM submitted CROSS JOIN tasks USING (id)
WHERE NOT known;

-- The capacity of each submitted task's group, and how much of it is free.
CREATE TEMP VIEW group_capacities AS
SELECT place, group_name, known, capacity, capacity - (
    SELECT total(capacity_used) FROM group_lanes WHERE group_name = bounded.group_name
) AS room FROM (
    SELECT submitted.rowid AS place, group_name, known,
        (coalesce(limits.capacity, group_capacity) + halves_groups) >> halves_groups AS capacity
    FROM submitted CROSS JOIN admitting LEFT JOIN limits ON is_group = 1 AND name = group_name
    WHERE group_name IS NOT NULL
) AS bounded WHERE capacity IS NOT NULL;

CREATE TEMP VIEW refuse_in_groups (first, last) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER refuse_in_groups INSTEAD OF INSERT ON refuse_in_groups
WHEN EXISTS (SELECT 1 FROM group_capacities WHERE place BETWEEN new.first AND new.last) BEGIN
    UPDATE submitted SET is_refused = 1 WHERE rowid IN (
        SELECT place FROM (
            SELECT place, room, row_number() OVER (PARTITION BY group_name ORDER BY place) AS number
            FROM group_capacities WHERE place BETWEEN new.first AND new.last AND NOT known
        ) WHERE number > room
    );
END;

-- Stores those of some submitted tasks that are new and fit. A task that takes another's place
-- needs no room in the queue, nor in its group if that is the same.
CREATE TEMP VIEW insert_tasks (now, first, last, replaces, replaces_in_group) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER insert_tasks INSTEAD OF INSERT ON insert_tasks BEGIN
    INSERT INTO refuse_in_groups VALUES (iif(new.replaces_in_group, NULL, new.first), new.last);

    INSERT INTO tasks (id, kind, priority, key, group_name, accepted_at, is_named, meta, note, input)
    SELECT id, kind, priority, key, group_name, new.now, is_named, meta, note, input FROM submitted
    WHERE rowid BETWEEN new.first AND new.last AND NOT known AND is_refused IS NULL ORDER BY rowid
    LIMIT new.replaces + (
        SELECT max(capacity - (SELECT total(queued + waiting) FROM lanes), 0)
            * ((SELECT total(sleeping) FROM lanes) < waiting_capacity)
        FROM admitting
    );

    INSERT INTO live (seq, kind, blockers, rank, key, group_name, size, run_at, expires_at,
        first_sent, timed_at)
    SELECT seq, kind, iif(run_at > new.now, {TIME}, 0) | iif(key IS NULL, 0, {KEY}), -2 * priority,
        key, group_name, length(CAST(input AS BLOB)) + coalesce(length(CAST(note AS BLOB)), 0),
        run_at, run_at + expires, first_sent,
        iif(is_relative AND (run_at > new.now OR expires IS NOT NULL), new.now, NULL)
    FROM admitted WHERE place BETWEEN new.first AND new.last;

    INSERT INTO move
    SELECT live.kind, NULL, 'Queued', count(*), min(rank) FILTER (WHERE blockers = 0),
        min(seq) FILTER (WHERE blockers = 0), live.group_name
    FROM admitted CROSS JOIN live USING (seq) WHERE place BETWEEN new.first AND new.last
    GROUP BY live.kind, live.group_name ORDER BY min(seq);

    INSERT INTO pass_key SELECT DISTINCT key FROM admitted
    WHERE place BETWEEN new.first AND new.last AND key IS NOT NULL;
END;

-- `debounce` and `unique` depend on the task before, so a task with either is a part of its own.
CREATE TEMP VIEW insert_submitted (now, has_parts) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER insert_together INSTEAD OF INSERT ON insert_submitted
WHEN NOT new.has_parts BEGIN
    INSERT INTO insert_tasks VALUES (new.now, 1, {NO_BOUND}, 0, 0);
END;

CREATE TEMP TRIGGER insert_in_parts INSTEAD OF INSERT ON insert_submitted WHEN new.has_parts BEGIN
    INSERT INTO insert_part SELECT new.now, min(place), max(place), is_alone FROM (
        SELECT *, total(is_alone) OVER (ORDER BY place) AS part FROM (
            SELECT rowid AS place, debounce IS NOT NULL OR is_unique IS 1 AS is_alone
            FROM submitted WHERE NOT known
        )
    ) GROUP BY part, is_alone ORDER BY min(place);
END;

CREATE TEMP VIEW insert_part (now, first, last, is_alone) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER insert_part INSTEAD OF INSERT ON insert_part BEGIN
    INSERT INTO insert_tasks SELECT new.now, new.first, new.last, 0, 0 WHERE NOT new.is_alone;

    INSERT INTO insert_alone SELECT new.now, rowid, id, kind, key, group_name, debounce, is_unique
    FROM submitted WHERE rowid = new.first AND new.is_alone;
END;

CREATE TEMP TRIGGER admit INSTEAD OF INSERT ON admit_command BEGIN
    INSERT INTO admitting SELECT new.now, json_extract(new.body, '$.capacity'),
        json_extract(new.body, '$.waiting_capacity'), json_extract(new.body, '$.group_capacity'),
        json_extract(new.body, '$.halves_groups');

    INSERT INTO submitted
    SELECT id, json_extract(value, '$.draft.kind'),
        json_extract(value, '$.draft.input'), json_extract(value, '$.draft.is_named') IS 1,
        json_extract(value, '$.meta'), json_extract(value, '$.note'),
        coalesce(json_extract(value, '$.priority'), 0), json_extract(value, '$.key'),
        max(
            new.now + coalesce(json_extract(value, '$.delay'), 0),
            coalesce(json_extract(value, '$.run_at'), 0)
        ),
        json_extract(value, '$.group'), json_extract(value, '$.expires'),
        json_extract(value, '$.debounce'), json_extract(value, '$.unique'),
        EXISTS (SELECT 1 FROM tasks WHERE id = given.id)
            OR EXISTS (SELECT 1 FROM aliased WHERE alias = given.id),
        NULL, NULL, NULL,
        coalesce(json_extract(value, '$.debounce'), json_extract(value, '$.run_at') IS NULL)
    FROM (
        SELECT value, json_extract(value, '$.id') AS id FROM json_each(new.body, '$.tasks')
        LIMIT -1 OFFSET 0
    ) AS given;

    INSERT INTO insert_submitted
    VALUES (new.now, EXISTS (SELECT 1 FROM submitted WHERE debounce IS NOT NULL OR is_unique));

    INSERT INTO results SELECT json_object(
        'stored', json((
            SELECT json_group_object(id, coalesce(blockers, {TIME}))
            FROM admitted LEFT JOIN live USING (seq)
        )),
        'too_many_wait', json(iif(
            (SELECT total(sleeping) FROM lanes) < waiting_capacity, 'false', 'true'
        )),
        'known', json((SELECT json_group_array(id) FROM submitted WHERE known)),
        'aliases', json((
            SELECT json_group_object(alias, aliased.id)
            FROM submitted CROSS JOIN aliased ON alias = submitted.id WHERE known
        )),
        'full_groups', json((
            SELECT json_group_object(group_name, capacity) FROM group_capacities AS own
            WHERE room <= 0 AND NOT known
                AND NOT EXISTS (SELECT 1 FROM admitted WHERE place = own.place)
        )),
        'waits', json((SELECT json_group_object(kind, reason) FROM (
            SELECT kind, coalesce(
                (SELECT 'paused' FROM limits WHERE is_group = 0 AND name = kind AND is_paused),
                (SELECT max(reason) FROM kind_waits WHERE kind = kinds.kind)
            ) AS reason FROM (SELECT DISTINCT kind FROM submitted) AS kinds
        ) WHERE reason IS NOT NULL)),
        'backlogs', json((
            SELECT json_group_object(id, last_seen) FROM admitted WHERE last_seen IS NOT NULL
        )),
        'own_waits', json((
            SELECT json_group_object(id, json_array(reason, ahead, waits.run_at))
            FROM admitted CROSS JOIN waits USING (seq)
            WHERE key IS NOT NULL OR group_name IS NOT NULL
        ))
    ) FROM admitting;
    DELETE FROM submitted;
    DELETE FROM admitting;
END;
