-- A tree expires with its root. A task that is pruned leaves its journal behind until its children
-- have gone too, so a large tree goes a little at a time. They read their parent's id from it.
CREATE TEMP TABLE removed (seq INTEGER PRIMARY KEY, kind, state, parent);

-- The roots that may go once they are old enough. A failed undo is work that someone still has to do.
CREATE TEMP VIEW prunable AS
SELECT seq, ended_at, retention
FROM kinds CROSS JOIN endings INDEXED BY endings_by_kind_and_time USING (kind)
WHERE NOT is_child AND NOT EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = endings.seq);

CREATE TEMP TRIGGER prune INSTEAD OF INSERT ON prune_command BEGIN
    INSERT INTO removed (seq) SELECT seq FROM (
        SELECT seq, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before FROM (
            SELECT seq, ended_at, {ENDING_BYTES} + coalesce(journals.size, 0) AS bytes
            FROM (
                SELECT * FROM (
                    SELECT seq FROM prunable WHERE ended_at <= new.now - retention
                    LIMIT json_extract(new.body, '$.limit')
                )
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

    INSERT INTO prune_journal SELECT seq FROM removed CROSS JOIN journals USING (seq);
    DELETE FROM attempts WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM retries WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM reports WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM endings WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM tasks WHERE seq IN (SELECT seq FROM removed);
    DELETE FROM journals
    WHERE seq IN (SELECT seq FROM removed UNION ALL SELECT parent FROM removed)
        AND +pruned_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM tasks WHERE parent = journals.seq);

    INSERT INTO move SELECT kind, state, NULL, count(*), NULL, NULL, NULL
    FROM removed GROUP BY 1, 2;
    DELETE FROM removed;
END;

CREATE TEMP VIEW prune_journal (seq) AS SELECT NULL;

CREATE TEMP TRIGGER prune_journal INSTEAD OF INSERT ON prune_journal BEGIN
    DELETE FROM records WHERE seq = new.seq;
    DELETE FROM undos WHERE owner = new.seq;
    DELETE FROM failed_undos WHERE ancestor = new.seq;
    DELETE FROM signals WHERE seq = new.seq;
    DELETE FROM chunks WHERE seq = new.seq;
    UPDATE journals SET pruned_id = (SELECT id FROM tasks WHERE seq = new.seq) WHERE seq = new.seq;
END;
