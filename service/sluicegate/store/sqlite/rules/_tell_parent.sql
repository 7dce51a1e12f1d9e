-- Follows the ending of a child or an undo.
CREATE TEMP VIEW tell_parent (seq, now) AS SELECT NULL, NULL;
CREATE TEMP TABLE child (seq, parent, record, state, cleanup, has_undone);

CREATE TEMP TRIGGER tell_parent INSTEAD OF INSERT ON tell_parent BEGIN
    INSERT INTO child
    SELECT seq, parent, record, state, max(coalesce(worst_cleanup, 0), {CLEANUP_RANK}),
        tree_has_undone IS 1
    FROM tasks CROSS JOIN endings USING (seq) LEFT JOIN journals USING (seq) WHERE seq = new.seq;

    UPDATE journals SET children = children - 1,
        worst_cleanup = max(worst_cleanup, (SELECT cleanup FROM child)),
        tree_has_undone = tree_has_undone OR (SELECT has_undone FROM child)
    WHERE seq = (SELECT parent FROM child);

    INSERT INTO child_ended SELECT seq, parent, record, state = 'Succeeded', new.now FROM child
    WHERE record IS NOT NULL;
    INSERT INTO undo_ended SELECT seq, state = 'Succeeded' FROM child WHERE record IS NULL;

    INSERT INTO last_child_ended SELECT parent, new.now
    FROM child CROSS JOIN journals ON journals.seq = parent WHERE children = 0;

    DELETE FROM child;
END;

CREATE TEMP VIEW child_ended (seq, parent, name, has_succeeded, now) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER child_ended INSTEAD OF INSERT ON child_ended BEGIN
    UPDATE undos SET owner = new.parent WHERE new.has_succeeded AND owner = new.seq;

    INSERT INTO stop_siblings SELECT seq, name, new.now FROM records
    WHERE (seq, name, number) = (new.parent, new.name, 0)
        AND NOT new.has_succeeded AND fails_fast AND NOT has_failed;

    UPDATE records SET unfinished = unfinished - 1, has_failed = has_failed OR NOT new.has_succeeded,
        first_failure = coalesce(first_failure, iif(new.has_succeeded, NULL, new.seq))
    WHERE (seq, name, number) = (new.parent, new.name, 0);

    INSERT INTO complete SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.parent, new.name, 0) AND {CHILDREN_ARE_DONE};
END;

CREATE TEMP VIEW stop_siblings (parent, name, now) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER stop_siblings INSTEAD OF INSERT ON stop_siblings BEGIN
    INSERT INTO targets SELECT seq FROM live CROSS JOIN tasks USING (seq)
    WHERE live.parent = new.parent AND record = new.name;
    INSERT INTO cancel_targets VALUES (new.now);
END;

CREATE TEMP VIEW undo_ended (seq, has_succeeded) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER undo_ended INSTEAD OF INSERT ON undo_ended BEGIN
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
    INSERT INTO complete SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, '', 0) AND ended_at IS NULL;

    UPDATE live SET blockers = blockers | {REVIEW}
    WHERE seq = new.seq AND node IS NULL AND verdict IS NOT NULL;
END;
