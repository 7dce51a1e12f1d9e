CREATE TEMP TABLE successes (seq INTEGER PRIMARY KEY, key, parent, verdict, result);

CREATE TEMP TRIGGER succeed INSTEAD OF INSERT ON succeed_command BEGIN
    -- A claim that is no longer the task's own matches no row, so the new owner wins.
    INSERT OR IGNORE INTO successes
    SELECT seq, live.key, live.parent, verdict, json_extract(value, '$[2]')
    FROM json_each(new.body, '$.results') CROSS JOIN live
    WHERE seq = json_extract(value, '$[0]') AND claim = json_extract(value, '$[1]')
        AND node IS NOT NULL;

    -- A cancel that found a child to stop has left a verdict, which beats the result.
    INSERT INTO end_runs
    SELECT seq, new.now, 'Cancelled', 'cancelled', 'finished', NULL, NULL, 0, 0, 1
    FROM successes WHERE verdict IS NOT NULL;
    DELETE FROM successes WHERE verdict IS NOT NULL;

    INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at,
        is_child, cleanup, result, ran_on)
    SELECT seq, kind, 'Succeeded', claim, attempt, size + length(CAST(result AS BLOB)), run_at,
        started_at, new.now, live.parent IS NOT NULL, 'finished', result, ran_on
    FROM successes CROSS JOIN live USING (seq);

    INSERT INTO move SELECT kind, state, 'Succeeded', count(*), NULL, NULL, NULL
    FROM successes CROSS JOIN live USING (seq) GROUP BY kind, state;
    INSERT INTO leave_groups VALUES (NULL);

    DELETE FROM live WHERE seq IN (SELECT seq FROM successes);

    INSERT INTO add_announcement SELECT seq FROM successes
    WHERE EXISTS (SELECT 1 FROM kinds WHERE has_done_hook) AND (
        SELECT has_done_hook FROM endings CROSS JOIN kinds USING (kind) WHERE seq = successes.seq
    );

    INSERT INTO pass_key SELECT key FROM successes WHERE key IS NOT NULL;

    INSERT INTO ended_children SELECT seq, 1, 'finished' FROM successes WHERE parent IS NOT NULL;
    INSERT INTO update_parents VALUES (new.now);
    INSERT INTO unwind VALUES (new.now);

    DELETE FROM successes;
    INSERT INTO results VALUES ('null');
END;

-- Does for all the successes at once what `move_in_group` does for one lane.
CREATE TEMP VIEW leave_groups (unused) AS SELECT NULL;

CREATE TEMP TRIGGER leave_groups INSTEAD OF INSERT ON leave_groups
WHEN EXISTS (SELECT 1 FROM group_lanes) BEGIN
    INSERT INTO served_lanes SELECT group_name, kind, 1 FROM successes CROSS JOIN live USING (seq)
    WHERE group_name IS NOT NULL ON CONFLICT DO UPDATE SET tasks = tasks + 1;

    -- Every lane exists, and an upsert finds each with one lookup.
    INSERT INTO group_lanes (group_name, kind, turn, tasks)
    SELECT group_name, kind, 0, tasks FROM served_lanes WHERE true
    ON CONFLICT DO UPDATE SET tasks = tasks - excluded.tasks, running = running - excluded.tasks;

    INSERT INTO tidy_lane SELECT group_name, kind, is_held
    FROM served_lanes CROSS JOIN group_lanes USING (group_name, kind)
    WHERE group_lanes.tasks = 0 OR is_held;
    DELETE FROM served_lanes;
END;

CREATE TEMP VIEW tidy_lane (group_name, kind, is_held) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER tidy_lane INSTEAD OF INSERT ON tidy_lane BEGIN
    DELETE FROM group_lanes WHERE (group_name, kind) = (new.group_name, new.kind) AND tasks = 0;
    INSERT INTO hold_group VALUES (iif(new.is_held, new.group_name, NULL));
END;
