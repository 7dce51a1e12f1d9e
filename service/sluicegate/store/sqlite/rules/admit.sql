CREATE TEMP TABLE submitted (id, kind, input, is_named, meta, note, priority, key, run_at, known);
CREATE TEMP VIEW admitted AS
SELECT seq, submitted.* FROM submitted CROSS JOIN tasks USING (id) WHERE NOT known;

CREATE TEMP TRIGGER admit INSTEAD OF INSERT ON command WHEN new.rule = 'admit' BEGIN
    INSERT INTO submitted
    SELECT json_extract(value, '$.id'), json_extract(value, '$.draft.kind'),
        json_extract(value, '$.draft.input'), json_extract(value, '$.draft.is_named') IS 1,
        json_extract(value, '$.meta'), json_extract(value, '$.note'),
        coalesce(json_extract(value, '$.priority'), 0), json_extract(value, '$.key'),
        max(
            new.now + coalesce(json_extract(value, '$.delay'), 0),
            coalesce(json_extract(value, '$.run_at'), 0)
        ),
        EXISTS (SELECT 1 FROM tasks WHERE id = json_extract(value, '$.id'))
    FROM (SELECT value FROM json_each(new.body, '$.tasks') LIMIT -1 OFFSET 0);

    INSERT INTO tasks (id, kind, priority, key, accepted_at, is_named, meta, note, input)
    SELECT id, kind, priority, key, new.now, is_named, meta, note, input FROM submitted
    WHERE NOT known ORDER BY rowid
    LIMIT (
        SELECT max(json_extract(new.body, '$.capacity') - total(queued + waiting), 0)
            * (total(sleeping) < json_extract(new.body, '$.waiting_capacity'))
        FROM lanes
    );

    INSERT INTO live (seq, kind, blockers, rank, key, size, run_at)
    SELECT seq, kind, iif(run_at > new.now, {TIME}, 0) | iif(key IS NULL, 0, {KEY}), -2 * priority,
        key,
        length(CAST(input AS BLOB)) + coalesce(length(CAST(note AS BLOB)), 0), run_at
    FROM admitted;

    INSERT INTO move
    SELECT live.kind, NULL, 'Queued', count(*),
        min(rank) FILTER (WHERE blockers = 0), min(seq) FILTER (WHERE blockers = 0)
    FROM admitted CROSS JOIN live USING (seq) GROUP BY live.kind;

    INSERT INTO pass_key SELECT DISTINCT key FROM admitted WHERE key IS NOT NULL;

    INSERT INTO results SELECT json_object(
        'stored', json((
            SELECT json_group_object(id, blockers) FROM admitted CROSS JOIN live USING (seq)
        )),
        'too_many_wait', json(iif(
            (SELECT total(sleeping) FROM lanes) < json_extract(new.body, '$.waiting_capacity'),
            'false', 'true'
        )),
        'known', json((SELECT json_group_array(id) FROM submitted WHERE known)),
        'waits', json((SELECT json_group_object(kind, reason) FROM (
            SELECT kind, max(reason) AS reason FROM kind_waits
            WHERE kind IN (SELECT kind FROM submitted) GROUP BY kind
        )))
    );
    DELETE FROM submitted;
END;
