CREATE TEMP TABLE successes (seq INTEGER PRIMARY KEY, result);

CREATE TEMP TRIGGER succeed INSTEAD OF INSERT ON command WHEN new.rule = 'succeed' BEGIN
    -- A claim that is no longer the task's own matches no row, so the new owner wins.
    INSERT OR IGNORE INTO successes
    SELECT seq, json_extract(value, '$[2]') FROM json_each(new.body, '$.results') CROSS JOIN live
    WHERE seq = json_extract(value, '$[0]') AND claim = json_extract(value, '$[1]')
        AND node IS NOT NULL;

    INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at,
        cleanup, result)
    SELECT seq, kind, 'Succeeded', claim, attempt, size + length(CAST(result AS BLOB)), run_at,
        started_at, new.now, 'finished', result
    FROM successes CROSS JOIN live USING (seq);

    INSERT INTO move SELECT kind, state, 'Succeeded', count(*), NULL, NULL
    FROM successes CROSS JOIN live USING (seq) GROUP BY kind, state;

    DELETE FROM live WHERE seq IN (SELECT seq FROM successes);

    INSERT INTO pass_key SELECT key FROM successes CROSS JOIN tasks USING (seq)
    WHERE key IS NOT NULL;

    DELETE FROM successes;
    INSERT INTO results VALUES ('null');
END;
