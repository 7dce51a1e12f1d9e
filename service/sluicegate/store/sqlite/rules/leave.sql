-- Removes a node, and records a crash for each of the `tasks` that it still has. One that was
-- claimed ahead may never have started, so it has no outcome. With `first_left`, the node loses
-- only the tasks before that one, and stays for a later commit.
CREATE TEMP VIEW remove_node (id, now, tasks, first_left) AS SELECT NULL, NULL, NULL, NULL;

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
    FROM live CROSS JOIN node_kinds USING (kind, node)
    WHERE node = new.id AND (seq >= new.first_left) IS NOT 1;
    INSERT INTO unwind VALUES (new.now);

    INSERT INTO forget_node SELECT new.id WHERE new.first_left IS NULL;
END;

CREATE TEMP VIEW forget_node (id) AS SELECT NULL;

CREATE TEMP TRIGGER forget_node INSTEAD OF INSERT ON forget_node BEGIN
    INSERT INTO undeclare VALUES (new.id);
    DELETE FROM node_kinds WHERE node = new.id;
    DELETE FROM nodes WHERE id = new.id;
    UPDATE announcements SET node = NULL WHERE node = new.id;
END;

CREATE TEMP TRIGGER leave INSTEAD OF INSERT ON leave_command BEGIN
    INSERT INTO remove_node SELECT new.node, new.now, count(*), NULL
    FROM live WHERE node = new.node;
    INSERT INTO agree_on_group_limit VALUES (NULL);
    INSERT INTO agree_on_kinds VALUES (NULL);

    INSERT INTO results VALUES ('null');
END;
