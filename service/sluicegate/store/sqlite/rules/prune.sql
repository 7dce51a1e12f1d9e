-- A tree expires with its root. A task that is pruned leaves its journal behind until that is empty
-- and its children have gone too, so a large tree goes a little at a time. Until then, the children
-- read their parent's id from that journal.
CREATE TEMP TABLE removed (seq INTEGER PRIMARY KEY, kind, state, parent);

-- The roots that may go once they are old enough. A failed undo is work that someone still has to do.
CREATE TEMP VIEW prunable AS
SELECT seq, ended_at, retention
FROM kinds CROSS JOIN endings INDEXED BY endings_by_kind_and_time USING (kind)
WHERE NOT is_child AND NOT EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = endings.seq);

CREATE TEMP TRIGGER prune INSTEAD OF INSERT ON prune_command BEGIN
    INSERT INTO cleared SELECT seq FROM journals WHERE pruned_id IS NOT NULL
    LIMIT json_extract(new.body, '$.limit');
    INSERT INTO clear_journals VALUES (NULL);

    INSERT INTO results SELECT deleted FROM clearing WHERE deleted > 0;
    INSERT INTO prune_tasks SELECT iif(
        new.now > json_extract(new.body, '$.expected.latest'),
        json_extract(new.body, '$.expected.now'), new.now
    ), new.body FROM clearing WHERE deleted = 0;
END;

CREATE TEMP VIEW prune_tasks (now, body) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER prune_tasks INSTEAD OF INSERT ON prune_tasks BEGIN
    INSERT INTO removed (seq) SELECT seq FROM (
        SELECT seq, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before FROM (
            SELECT seq, ended_at, {ENDING_BYTES} + coalesce(journals.size, 0) AS bytes
            FROM (
                SELECT * FROM (
                    SELECT seq FROM prunable WHERE ended_at <= new.now - retention
                    LIMIT json_extract(new.body, '$.limit')
                )
                UNION ALL SELECT tasks.seq FROM journals CROSS JOIN tasks ON parent = journals.seq
                WHERE pruned_id IS NOT NULL
                UNION ALL SELECT seq FROM detached LIMIT json_extract(new.body, '$.limit')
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
    UPDATE journals SET detached_to = NULL
    WHERE seq IN (SELECT parent FROM removed) AND +detached_to IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE parent = journals.seq AND seq <= detached_to);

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
CREATE TEMP TABLE clearing (most, deleted);
CREATE TEMP VIEW clear_journals (unused) AS SELECT NULL;

CREATE TEMP TRIGGER clear_journals INSTEAD OF INSERT ON clear_journals BEGIN
    DELETE FROM clearing;
    INSERT INTO clearing
    SELECT min({CLEARED_AT_ONCE}, 1 + coalesce({BYTE_BUDGET} * sum(changes) / sum(size), 0)), 0
    FROM cleared CROSS JOIN journals USING (seq);

    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE seq IN cleared LIMIT (SELECT most FROM clearing)
    );
    UPDATE clearing SET deleted = deleted + changes();

    DELETE FROM undos WHERE rowid IN (
        SELECT rowid FROM undos WHERE owner IN cleared LIMIT (SELECT most FROM clearing)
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

    DELETE FROM journals WHERE seq IN cleared AND (SELECT deleted < most FROM clearing)
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE parent = journals.seq);
    UPDATE clearing SET deleted = deleted + changes();
    DELETE FROM cleared;
END;
