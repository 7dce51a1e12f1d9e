-- Updates the parents of the children and undos in `ended_children`. All are counted before any
-- sibling is cancelled, so their order means nothing.
CREATE TEMP TABLE ended_children (seq INTEGER PRIMARY KEY, has_succeeded, cleanup);
CREATE TEMP VIEW update_parents (now) AS SELECT NULL;

CREATE TEMP TRIGGER update_parents INSTEAD OF INSERT ON update_parents
WHEN EXISTS (SELECT 1 FROM ended_children) BEGIN
    INSERT INTO pass_undo SELECT seq FROM ended_children CROSS JOIN tasks USING (seq)
    WHERE has_succeeded AND record IS NOT NULL AND EXISTS (SELECT 1 FROM undos WHERE owner = seq);

    INSERT INTO undo_ended SELECT seq, has_succeeded
    FROM ended_children CROSS JOIN tasks USING (seq) WHERE record IS NULL;

    INSERT INTO update_parent
    SELECT parent, record, count(*), min(seq) FILTER (WHERE NOT (has_succeeded OR is_dropped)),
        max(max(coalesce(worst_cleanup, 0), {CLEANUP_RANK})),
        max(tree_has_undone IS 1),
        (SELECT verdict FROM live WHERE seq = tasks.parent) IS NOT NULL, new.now
    FROM ended_children CROSS JOIN tasks USING (seq) LEFT JOIN journals USING (seq)
    GROUP BY parent, record;

    DELETE FROM ended_children;
END;

CREATE TEMP VIEW update_parent (seq, name, ended, failure, cleanup, has_undone, is_cut_short, now) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER update_parent INSTEAD OF INSERT ON update_parent BEGIN
    UPDATE journals SET children = children - new.ended,
        worst_cleanup = max(worst_cleanup, new.cleanup),
        tree_has_undone = tree_has_undone OR new.has_undone
    WHERE seq = new.seq;

    -- Counts ended children in the record that made them. If their parent has a verdict, it has
    -- cancelled them, so the record becomes void and a retry runs them again. Otherwise the first
    -- failure of a map that fails fast cancels the rest.
    INSERT OR IGNORE INTO cancels (parent, record, reached, last_child, asked_at)
    SELECT seq, name, first_child - 1, last_child, new.now FROM records
    WHERE (seq, name, number) = (new.seq, new.name, 0) AND new.failure IS NOT NULL AND fails_fast
        AND NOT has_failed AND unfinished > new.ended AND NOT new.is_cut_short;

    UPDATE records SET unfinished = unfinished - new.ended,
        has_failed = has_failed OR new.failure IS NOT NULL,
        first_failure = coalesce(first_failure, new.failure), is_void = is_void OR new.is_cut_short,
        requeued_to = iif(new.is_cut_short, NULL, requeued_to)
    WHERE (seq, name, number) = (new.seq, new.name, 0);

    INSERT INTO complete SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, new.name, 0) AND {CHILDREN_ARE_DONE};

    INSERT INTO last_child_ended SELECT seq, new.now FROM journals
    WHERE seq = new.seq AND children = 0;
END;

CREATE TEMP VIEW undo_ended (seq, has_succeeded) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER undo_ended INSTEAD OF INSERT ON undo_ended BEGIN
    INSERT INTO stop_keeping SELECT ancestor FROM failed_undos WHERE undo = new.seq;
    DELETE FROM failed_undos WHERE undo = new.seq;

    INSERT INTO failed_undos (ancestor, undo) SELECT seq, new.seq FROM (
        WITH RECURSIVE above (seq) AS (
            SELECT parent FROM tasks WHERE seq = new.seq AND NOT new.has_succeeded
            UNION SELECT parent FROM above CROSS JOIN tasks USING (seq) WHERE parent IS NOT NULL
        )
        SELECT seq FROM above
    );
END;

CREATE TEMP VIEW last_child_ended (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER last_child_ended INSTEAD OF INSERT ON last_child_ended BEGIN
    DELETE FROM cancels WHERE parent = new.seq;

    INSERT INTO complete SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, '', 0) AND ended_at IS NULL;

    UPDATE live SET blockers = blockers | {REVIEW}
    WHERE seq = new.seq AND node IS NULL AND verdict IS NOT NULL;
END;
