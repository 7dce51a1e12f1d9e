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
        is_child, cleanup, result)
    SELECT seq, kind, 'Succeeded', claim, attempt, size + length(CAST(result AS BLOB)), run_at,
        started_at, new.now, live.parent IS NOT NULL, 'finished', result
    FROM successes CROSS JOIN live USING (seq);

    INSERT INTO move SELECT kind, state, 'Succeeded', count(*), NULL, NULL, group_name
    FROM successes CROSS JOIN live USING (seq) GROUP BY kind, state, group_name;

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
