-- Takes one blocker off a task, which is ready if that was its last.
CREATE TEMP VIEW unblock (seq, blocker) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER unblock INSTEAD OF INSERT ON unblock BEGIN
    UPDATE live SET blockers = blockers & ~new.blocker WHERE seq = new.seq;

    INSERT INTO move SELECT kind, NULL, NULL, 0, rank, seq, group_name FROM live
    WHERE seq = new.seq AND blockers = 0;
END;

-- A task with a key is stored as blocked. Whenever no unfinished task holds the key, the oldest one
-- gets it.
CREATE TEMP VIEW pass_key (key) AS SELECT NULL;

CREATE TEMP TRIGGER pass_key INSTEAD OF INSERT ON pass_key BEGIN
    INSERT INTO unblock SELECT seq, {KEY} FROM (
        SELECT seq, blockers FROM live WHERE key = new.key ORDER BY blockers & {KEY}, seq LIMIT 1
    ) WHERE blockers & {KEY};
END;
