-- Notes that a task's children are to be cancelled. A result that waits for the children becomes
-- void, or a retry would succeed with it and never run them again. Each backoff becomes void too,
-- so that a retry has all of that step's tries.
-- A step keeps its place in a quota's line while a node has the task, since it may be shielded.
CREATE TEMP VIEW cancel_children (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER cancel_children INSTEAD OF INSERT ON cancel_children BEGIN
    UPDATE records SET is_void = 1 WHERE (seq, name, number) = (new.seq, '', 0);
    UPDATE records SET is_void = 1 WHERE seq = new.seq AND type = 'backoff' AND NOT is_void
        AND NOT ({IS_IN_LINE} AND (SELECT node IS NOT NULL FROM live WHERE seq = new.seq));

    INSERT OR IGNORE INTO cancels (parent, record, reached, last_child, asked_at)
    SELECT seq, '', 0, {LAST_SEQ}, new.now FROM journals WHERE seq = new.seq AND children > 0;
END;

-- Makes the tasks in `targets` Cancelling, and leaves those under them to `spread_cancels`. It ends
-- none of them: a node ends those that it runs, and a review the others.
CREATE TEMP TABLE targets (seq INTEGER PRIMARY KEY);
CREATE TEMP TABLE named (id TEXT);
CREATE TEMP VIEW cancel_targets (now) AS SELECT NULL;

CREATE TEMP TRIGGER cancel_targets INSTEAD OF INSERT ON cancel_targets BEGIN
    DELETE FROM targets WHERE (SELECT state FROM live WHERE seq = targets.seq) IN {CANCELLED};

    INSERT INTO cancel_children SELECT seq, new.now FROM targets CROSS JOIN live USING (seq)
    WHERE has_journal;

    INSERT INTO end_attempt SELECT seq, new.now, 'cancelled', cleanup, NULL, NULL
    FROM targets CROSS JOIN live USING (seq)
    WHERE node IS NULL AND wait_reason IS NOT NULL AND verdict IS NULL;

    INSERT INTO move
    SELECT kind, state, iif(node IS NULL, 'Unwinding', 'Cancelling'), count(*), NULL, NULL,
        group_name
    FROM targets CROSS JOIN live USING (seq) GROUP BY 1, 2, 3, group_name;

    UPDATE live SET state = 'Cancelling', cancelled_at = new.now,
        verdict = coalesce(
            (SELECT 'Cancelled' FROM journals WHERE seq = live.seq AND children > 0), verdict
        )
    WHERE seq IN targets AND +node IS NOT NULL;

    UPDATE live SET state = 'Unwinding', verdict = 'Cancelled', cancelled_at = new.now,
        blockers = blockers & ~{TIME} | {TREE} | {REVIEW},
        wait_reason = iif(wait_reason IS 'undo', 'undo', 'children'), wait_detail = NULL,
        error = iif(verdict IS NULL, NULL, error)
    WHERE seq IN targets AND +node IS NULL;

    INSERT INTO find_head SELECT DISTINCT group_name, kind FROM targets CROSS JOIN live USING (seq)
    WHERE group_name IS NOT NULL;

    DELETE FROM targets;
END;

-- Takes the cancels down their trees until it has looked at `most` children, and counts those in
-- `spreading`. The latest cancel goes first, so that a small one never waits for a large one.
CREATE TEMP TABLE spreading (most, room);
CREATE TEMP TABLE seen_children (place INTEGER PRIMARY KEY, parent, record, seq);
CREATE TEMP VIEW spread_cancels (most, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER spread_cancels INSTEAD OF INSERT ON spread_cancels
WHEN EXISTS (SELECT 1 FROM cancels) BEGIN
    INSERT INTO spreading VALUES (new.most, new.most);

    -- A trigger has no loop, so this calls it once for each level that a tree can have.
    INSERT INTO spread_one_level SELECT new.now FROM (
        WITH RECURSIVE levels (level) AS (
            SELECT 1 UNION ALL SELECT level + 1 FROM levels WHERE level < {LEVELS_IN_A_TREE}
        )
        SELECT level FROM levels
    );

    -- Running tasks are cancelled at once, however deep they are. Their ancestors come too, so that
    -- each knows why its child has ended.
    INSERT INTO targets SELECT seq FROM (
        WITH RECURSIVE line (seq) AS (
            SELECT seq FROM live INDEXED BY live_by_node
            WHERE node IS NOT NULL AND parent IS NOT NULL AND (SELECT room FROM spreading) = 0
            UNION SELECT parent FROM line CROSS JOIN tasks USING (seq)
        )
        SELECT seq FROM line CROSS JOIN awaiting_cancel USING (seq) ORDER BY seq LIMIT new.most
    );
    INSERT INTO cancel_targets VALUES (new.now);
END;

CREATE TEMP VIEW spread_one_level (now) AS SELECT NULL;

CREATE TEMP TRIGGER spread_one_level INSTEAD OF INSERT ON spread_one_level
WHEN (SELECT room FROM spreading) > 0 AND EXISTS (SELECT 1 FROM cancels) BEGIN
    INSERT INTO seen_children (parent, record, seq) SELECT cancels.parent, record, seq
    FROM cancels INDEXED BY cancels_in_order LEFT JOIN live INDEXED BY live_by_parent
        ON live.parent = cancels.parent AND seq > reached AND seq <= last_child
    ORDER BY asked_at DESC, cancels.parent, last_child LIMIT (SELECT room FROM spreading);

    -- Only the cancel that used the room up may have more children.
    UPDATE cancels SET reached = (SELECT seq FROM seen_children ORDER BY place DESC)
    WHERE (parent, record) = (
        SELECT parent, record FROM seen_children
        WHERE place = (SELECT room FROM spreading) AND seq IS NOT NULL
    );
    DELETE FROM cancels WHERE (parent, record) IN (
        SELECT parent, record FROM seen_children EXCEPT SELECT parent, record FROM seen_children
        WHERE place = (SELECT room FROM spreading) AND seq IS NOT NULL
    );

    INSERT OR IGNORE INTO targets SELECT seq FROM seen_children AS seen CROSS JOIN tasks USING (seq)
    WHERE tasks.record IS NOT NULL AND seen.record IN ('', tasks.record);

    UPDATE spreading SET room = room - (SELECT count(*) FROM seen_children);
    DELETE FROM seen_children;
    INSERT INTO cancel_targets VALUES (new.now);
END;

CREATE TEMP TRIGGER cancel INSTEAD OF INSERT ON cancel_command BEGIN
    INSERT INTO named SELECT iif(type = 'array', json_extract(value, '$[0]'), value)
    FROM json_each(new.body, '$.ids') AS given
    WHERE CASE type WHEN 'array' THEN EXISTS (
        SELECT 1 FROM live WHERE seq = json_extract(given.value, '$[1]')
            AND claim = json_extract(given.value, '$[2]') AND node IS NOT NULL
    ) ELSE 1 END;

    INSERT INTO targets SELECT seq FROM tasks CROSS JOIN live USING (seq)
    WHERE id IN named
        AND (tasks.parent IS NULL OR record IS NOT NULL);
    INSERT INTO cancel_targets VALUES (new.now);

    INSERT INTO reviewed (seq) SELECT seq FROM tasks CROSS JOIN live USING (seq)
    WHERE id IN named AND blockers & {REVIEW}
        AND (tasks.parent IS NULL OR record IS NOT NULL);
    INSERT INTO review VALUES (new.now);
    DELETE FROM named;

    INSERT INTO results VALUES ('null');
END;
