-- Removes a node, and records a crash for each of the `tasks` that it still has. One that was
-- claimed ahead may never have started, so it has no outcome.
CREATE TEMP VIEW remove_node (id, now, tasks) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER remove_node INSTEAD OF INSERT ON remove_node BEGIN
    INSERT INTO end_runs
    SELECT seq, new.now,
        CASE
            WHEN state = 'Cancelling' THEN 'Cancelled'
            WHEN is_ahead OR rerun
                AND crashes + 1 < iif(new.tasks = 1, {CRASHES_TO_FAIL_ALONE}, {CRASHES_TO_FAIL})
                THEN 'Queued'
            ELSE 'Failed'
        END,
        iif(is_ahead, NULL, 'crashed'), 'unknown', iif(is_ahead, NULL, '{CRASH_ERROR}'), NULL, 0, 0, 0
    FROM live CROSS JOIN node_kinds USING (kind, node) WHERE node = new.id;
    INSERT INTO unwind VALUES (new.now);

    INSERT INTO undeclare VALUES (new.id);
    DELETE FROM node_kinds WHERE node = new.id;
    DELETE FROM nodes WHERE id = new.id;
    UPDATE announcements SET node = NULL WHERE node = new.id;
END;

CREATE TEMP TRIGGER leave INSTEAD OF INSERT ON leave_command BEGIN
    INSERT INTO remove_node SELECT new.node, new.now, count(*) FROM live WHERE node = new.node;
    INSERT INTO agree_on_group_limit VALUES (NULL);
    INSERT INTO agree_on_kinds VALUES (NULL);

    INSERT INTO results VALUES ('null');
END;
