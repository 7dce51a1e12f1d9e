-- Takes the next step for each task in `reviewed`, which has a verdict and no node. It waits while
-- it has a child. Then it is queued again, or starts its newest undo or, with none left, ends.
CREATE TEMP TABLE reviewed (seq INTEGER PRIMARY KEY, step);
CREATE TEMP VIEW review (now) AS SELECT NULL;

CREATE TEMP TRIGGER review INSTEAD OF INSERT ON review WHEN EXISTS (SELECT 1 FROM reviewed) BEGIN
    UPDATE reviewed SET step = CASE
        WHEN (SELECT children FROM journals WHERE seq = reviewed.seq) > 0 THEN 'wait'
        WHEN (SELECT verdict FROM live WHERE seq = reviewed.seq) = 'Queued' THEN 'again'
        WHEN NOT (SELECT is_dropped FROM undos WHERE owner = reviewed.seq ORDER BY number DESC)
            THEN 'undo'
        ELSE 'end'
    END;

    UPDATE live SET blockers = blockers & ~{REVIEW}
    WHERE seq IN (SELECT seq FROM reviewed WHERE step <> 'end');

    INSERT INTO queue_again SELECT seq, new.now FROM reviewed WHERE step = 'again';

    INSERT INTO start_undo SELECT seq, new.now, (SELECT max(number) FROM undos WHERE owner = seq)
    FROM reviewed WHERE step = 'undo' ORDER BY seq;

    DELETE FROM reviewed WHERE step <> 'end';
    INSERT INTO finish SELECT new.now WHERE EXISTS (SELECT 1 FROM reviewed);
    DELETE FROM reviewed;
END;

CREATE TEMP VIEW queue_again (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER queue_again INSTEAD OF INSERT ON queue_again BEGIN
    INSERT INTO move
    SELECT kind, state, iif(parent IS NULL, 'Queued', 'QueuedChild'), 1, NULL, NULL, group_name
    FROM live WHERE seq = new.seq;

    UPDATE live SET state = iif(parent IS NULL, 'Queued', 'QueuedChild'), verdict = NULL,
        wait_reason = NULL, blockers = blockers | iif(run_at > new.now, {TIME}, 0)
    WHERE seq = new.seq;

    UPDATE journals SET worst_cleanup = 0 WHERE seq = new.seq;
    INSERT INTO unblock VALUES (new.seq, {TREE});
END;

CREATE TEMP VIEW start_undo (seq, now, number) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER start_undo INSTEAD OF INSERT ON start_undo BEGIN
    INSERT INTO add_child
    SELECT new.seq, new.now, NULL, printf('%012x', new.now / 1000) || lower(hex(randomblob(10))),
        undos.kind, undos.input, undos.is_named, meta, NULL, priority, new.now
    FROM undos, tasks WHERE number = new.number AND seq = new.seq;

    UPDATE records SET first_child = (SELECT max(seq) FROM tasks)
    WHERE (seq, name, number) = (SELECT added_by, added_as, 0 FROM undos WHERE number = new.number);

    -- The next undo comes up the way that this one did.
    INSERT INTO pass_undo SELECT seq FROM (
        WITH RECURSIVE line (seq) AS (
            SELECT added_by FROM undos WHERE number = new.number
            UNION ALL SELECT parent FROM line CROSS JOIN tasks USING (seq) WHERE seq <> new.seq
        )
        SELECT seq FROM line WHERE seq <> new.seq
    );

    DELETE FROM undos WHERE number = new.number;
    UPDATE journals SET children = children + 1, has_undone = 1, tree_has_undone = 1
    WHERE seq = new.seq;
    UPDATE live SET wait_reason = 'undo' WHERE seq = new.seq;
END;

-- Hands a child's newest undo to its parent.
CREATE TEMP VIEW pass_undo (seq) AS SELECT NULL;

CREATE TEMP TRIGGER pass_undo INSTEAD OF INSERT ON pass_undo BEGIN
    UPDATE undos SET owner = (SELECT parent FROM tasks WHERE seq = new.seq)
    WHERE number = (SELECT max(number) FROM undos WHERE owner = new.seq) AND NOT is_dropped;
END;

CREATE TEMP VIEW finish (now) AS SELECT NULL;

CREATE TEMP TRIGGER finish INSTEAD OF INSERT ON finish BEGIN
    INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at,
        is_child, cleanup, error)
    SELECT seq, kind, verdict, claim, attempt, live.size, run_at, started_at, new.now,
        parent IS NOT NULL,
        CASE max(coalesce(worst_cleanup, 0), {CLEANUP_RANK})
            WHEN 1 THEN 'finished' WHEN 2 THEN 'killed' WHEN 3 THEN 'unknown'
        END,
        error
    FROM reviewed CROSS JOIN live USING (seq) LEFT JOIN journals USING (seq);

    INSERT INTO move SELECT kind, state, verdict, count(*), NULL, NULL, group_name
    FROM reviewed CROSS JOIN live USING (seq) GROUP BY 1, 2, 3, group_name;

    DELETE FROM live WHERE seq IN (SELECT seq FROM reviewed);

    INSERT INTO add_announcement SELECT seq
    FROM reviewed CROSS JOIN endings USING (seq) CROSS JOIN kinds USING (kind) WHERE has_done_hook;

    INSERT INTO pass_key SELECT key FROM reviewed CROSS JOIN tasks USING (seq)
    WHERE key IS NOT NULL;

    INSERT INTO ended_children SELECT seq, 0, cleanup FROM reviewed CROSS JOIN endings USING (seq)
    WHERE is_child;
    INSERT INTO update_parents VALUES (new.now);
END;

-- Ends the tasks in `reviewed`, which have never started, and so have no children or undos.
CREATE TEMP VIEW end_unstarted (now, verdict, error) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER end_unstarted INSTEAD OF INSERT ON end_unstarted
WHEN EXISTS (SELECT 1 FROM reviewed) BEGIN
    UPDATE live SET verdict = new.verdict, error = new.error, blockers = blockers | {TREE}
    WHERE seq IN (SELECT seq FROM reviewed);

    INSERT INTO find_head SELECT DISTINCT group_name, kind FROM reviewed CROSS JOIN live USING (seq)
    WHERE group_name IS NOT NULL;

    INSERT INTO finish VALUES (new.now);
    DELETE FROM reviewed;
END;
