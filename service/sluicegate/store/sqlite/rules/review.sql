-- Takes the next step for a task that has a verdict and no node. It waits while it has a child.
-- Then it is queued again, or starts its newest undo or, when it has none left, ends.
CREATE TEMP VIEW review (seq, now) AS SELECT NULL, NULL;
CREATE TEMP VIEW childless AS
SELECT * FROM live WHERE NOT EXISTS (SELECT 1 FROM journals WHERE seq = live.seq AND children > 0);

CREATE TEMP TRIGGER review INSTEAD OF INSERT ON review BEGIN
    UPDATE live SET blockers = blockers & ~{REVIEW} WHERE seq = new.seq AND blockers & {REVIEW};

    INSERT INTO queue_again SELECT seq, new.now FROM childless
    WHERE seq = new.seq AND verdict = 'Queued';

    INSERT INTO start_undo SELECT seq, new.now, number
    FROM childless CROSS JOIN undos ON owner = seq WHERE seq = new.seq AND verdict IS NOT NULL
        AND number = (SELECT max(number) FROM undos WHERE owner = new.seq);

    INSERT INTO finish SELECT seq, new.now FROM childless WHERE seq = new.seq AND verdict IS NOT NULL;
END;

CREATE TEMP VIEW queue_again (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER queue_again INSTEAD OF INSERT ON queue_again BEGIN
    INSERT INTO move SELECT kind, state, iif(parent IS NULL, 'Queued', 'QueuedChild'), 1, NULL, NULL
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

    DELETE FROM undos WHERE number = new.number;
    UPDATE journals SET children = children + 1, has_undone = 1, tree_has_undone = 1
    WHERE seq = new.seq;
    UPDATE live SET wait_reason = 'undo' WHERE seq = new.seq;
END;

CREATE TEMP VIEW finish (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER finish INSTEAD OF INSERT ON finish BEGIN
    INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at,
        is_child, cleanup, error)
    SELECT seq, kind, verdict, claim, attempt, live.size, run_at, started_at, new.now,
        parent IS NOT NULL,
        CASE max(coalesce(worst_cleanup, 0), {CLEANUP_RANK})
            WHEN 1 THEN 'finished' WHEN 2 THEN 'killed' WHEN 3 THEN 'unknown'
        END,
        error
    FROM live LEFT JOIN journals USING (seq) WHERE seq = new.seq;

    INSERT INTO move SELECT kind, state, verdict, 1, NULL, NULL FROM live WHERE seq = new.seq;
    DELETE FROM live WHERE seq = new.seq;

    INSERT INTO pass_key SELECT key FROM tasks WHERE seq = new.seq AND key IS NOT NULL;
    INSERT INTO tell_parent SELECT seq, new.now FROM tasks WHERE seq = new.seq AND parent IS NOT NULL;
END;
