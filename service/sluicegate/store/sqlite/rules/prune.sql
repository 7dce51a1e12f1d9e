-- A tree expires with its root. A task that is pruned leaves its journal behind until that is empty
-- and its children have gone too, so a large tree goes a little at a time. Until then, the children
-- read their parent's id from that journal.
CREATE TEMP TABLE removed (seq INTEGER PRIMARY KEY, kind, state, parent);

CREATE TEMP TRIGGER prune INSTEAD OF INSERT ON prune_command BEGIN
    INSERT INTO cleared SELECT seq FROM journals WHERE pruned_id IS NOT NULL
    LIMIT json_extract(new.body, '$.limit');
    INSERT INTO clear_journals VALUES (NULL);
    INSERT INTO clear_undos SELECT json_array(owner), number FROM undos INDEXED BY undos_dropped
    WHERE is_dropped AND (SELECT deleted FROM clearing) = 0 ORDER BY number LIMIT 1;

    INSERT INTO results SELECT deleted FROM clearing WHERE deleted > 0;
    INSERT INTO prune_tasks SELECT iif(
        new.now > json_extract(new.body, '$.expected.latest'),
        json_extract(new.body, '$.expected.now'), new.now
    ), new.body FROM clearing WHERE deleted = 0;
END;

CREATE TEMP VIEW prune_tasks (now, body) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER prune_tasks INSTEAD OF INSERT ON prune_tasks BEGIN
    INSERT INTO find_prunable VALUES (new.now, json_extract(new.body, '$.limit'));
    INSERT INTO removed (seq) SELECT seq FROM (
        SELECT seq, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before FROM (
            SELECT seq, ended_at, {ENDING_BYTES} + coalesce(journals.size, 0) AS bytes
            FROM (
                SELECT seq FROM prunable
                UNION ALL SELECT tasks.seq FROM journals CROSS JOIN tasks ON parent = journals.seq
                WHERE pruned_id IS NOT NULL LIMIT json_extract(new.body, '$.limit')
            ) CROSS JOIN endings USING (seq) LEFT JOIN journals USING (seq)
        )
    ) WHERE bytes_before < {BYTE_BUDGET};

    DELETE FROM aliases WHERE id IN (
        SELECT id FROM aliases WHERE sent_at <= new.now - (SELECT max(retention) FROM kinds)
        ORDER BY sent_at LIMIT json_extract(new.body, '$.limit')
    );

    INSERT INTO results SELECT changes() + count(*) FROM removed;
    INSERT INTO remove VALUES (NULL);
END;

-- Deletes the ended tasks in `removed`.
CREATE TEMP VIEW remove (unused) AS SELECT NULL;

CREATE TEMP TRIGGER remove INSTEAD OF INSERT ON remove BEGIN
    UPDATE removed SET (kind, state) = (SELECT kind, state FROM endings WHERE seq = removed.seq),
        parent = (SELECT parent FROM tasks WHERE seq = removed.seq);

    UPDATE journals SET pruned_id = (SELECT id FROM tasks WHERE seq = journals.seq)
    WHERE seq IN (SELECT seq FROM removed);

    DELETE FROM attempts WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM retries WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM reports WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM endings WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM tasks WHERE seq IN (SELECT seq FROM removed);
    UPDATE journals
    SET detached_to = (SELECT max(seq) FROM tasks WHERE parent = journals.seq AND seq <= detached_to)
    WHERE seq IN (SELECT parent FROM removed) AND +detached_to IN (SELECT seq FROM removed);

    INSERT INTO cleared SELECT seq FROM journals
    WHERE seq IN (SELECT seq FROM removed UNION ALL SELECT parent FROM removed)
        AND +pruned_id IS NOT NULL;
    INSERT INTO clear_journals VALUES (NULL);

    INSERT INTO move SELECT kind, state, NULL, count(*), NULL, NULL, NULL
    FROM removed GROUP BY 1, 2;
    DELETE FROM removed;
END;

-- Deletes some rows of the journals in `cleared`, whose tasks have been deleted, and fewer if the
-- rows are large. An empty journal goes too, once it has no child. Counts them all in `clearing`.
CREATE TEMP TABLE cleared (seq INTEGER PRIMARY KEY);
CREATE TEMP TABLE clearing (most, deleted, has_more);
CREATE TEMP VIEW clear_journals (unused) AS SELECT NULL;

CREATE TEMP TRIGGER clear_journals INSTEAD OF INSERT ON clear_journals BEGIN
    DELETE FROM clearing;
    INSERT INTO clearing (most, deleted)
    SELECT min({CLEARED_AT_ONCE}, 1 + coalesce({BYTE_BUDGET} * sum(changes) / sum(size), 0)), 0
    FROM cleared CROSS JOIN journals USING (seq);

    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE seq IN cleared LIMIT (SELECT most FROM clearing)
    );
    UPDATE clearing SET deleted = deleted + changes();

    DELETE FROM failed_undos WHERE rowid IN (
        SELECT rowid FROM failed_undos WHERE ancestor IN cleared LIMIT (SELECT most FROM clearing)
    );
    UPDATE clearing SET deleted = deleted + changes();

    DELETE FROM signals WHERE rowid IN (
        SELECT rowid FROM signals WHERE seq IN cleared LIMIT (SELECT most FROM clearing)
    );
    UPDATE clearing SET deleted = deleted + changes();

    DELETE FROM chunks WHERE rowid IN (
        SELECT rowid FROM chunks WHERE seq IN cleared LIMIT (SELECT most FROM clearing)
    );
    UPDATE clearing SET deleted = deleted + changes();

    UPDATE clearing SET has_more = deleted >= most;
    INSERT INTO clear_undos SELECT json_group_array(seq), {LAST_SEQ} FROM cleared;

    DELETE FROM journals WHERE seq IN cleared AND NOT (SELECT has_more FROM clearing)
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE parent = journals.seq)
        AND NOT EXISTS (SELECT 1 FROM undos WHERE owner = journals.seq);
    UPDATE clearing SET deleted = deleted + changes();
    DELETE FROM cleared;
END;

-- Deletes some of these tasks' undos, from the oldest up to the number `last`. Most may have come
-- from children, so a journal's size says nothing of theirs.
CREATE TEMP VIEW clear_undos (owners, last) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER clear_undos INSTEAD OF INSERT ON clear_undos BEGIN
    DELETE FROM undos WHERE number IN (
        SELECT number FROM json_each(new.owners) CROSS JOIN undos INDEXED BY undos_by_owner
        WHERE owner = value AND number <= new.last LIMIT coalesce((
            SELECT place FROM (
                SELECT count(*) OVER so_far AS place, sum(bytes) OVER so_far AS bytes FROM (
                    SELECT length(CAST(input AS BLOB)) AS bytes
                    FROM json_each(new.owners) CROSS JOIN undos INDEXED BY undos_by_owner
                    WHERE owner = value AND number <= new.last LIMIT {CLEARED_AT_ONCE}
                ) WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
            ) WHERE bytes >= {BYTE_BUDGET} LIMIT 1
        ), {CLEARED_AT_ONCE})
    );
    UPDATE clearing SET deleted = deleted + changes();
END;
