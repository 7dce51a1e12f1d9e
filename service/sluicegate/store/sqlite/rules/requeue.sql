CREATE TEMP TABLE requeued (seq INTEGER PRIMARY KEY, id, key);

CREATE TEMP TRIGGER requeue INSTEAD OF INSERT ON command WHEN new.rule = 'requeue' BEGIN
    INSERT INTO requeued SELECT seq, id, key FROM tasks CROSS JOIN endings USING (seq)
    WHERE id IN (SELECT value FROM json_each(new.body, '$.ids'))
        AND +state IN ('Failed', 'Cancelled');

    INSERT INTO live (seq, kind, blockers, rank, key, claim, attempt, size, run_at, started_at,
        cleanup)
    SELECT seq, tasks.kind, iif(tasks.key IS NULL, 0, {KEY}), -priority, tasks.key, claim, attempt,
        size, new.now, started_at, cleanup
    FROM requeued CROSS JOIN tasks USING (seq) CROSS JOIN endings USING (seq);

    INSERT INTO move
    SELECT live.kind, endings.state, 'Queued', count(*),
        min(rank) FILTER (WHERE blockers = 0), min(seq) FILTER (WHERE blockers = 0)
    FROM requeued CROSS JOIN live USING (seq) CROSS JOIN endings USING (seq) GROUP BY 1, 2;

    DELETE FROM endings WHERE seq IN (SELECT seq FROM requeued);

    INSERT INTO pass_key SELECT DISTINCT key FROM requeued WHERE key IS NOT NULL;

    INSERT INTO results SELECT json_group_array(id) FROM requeued;
    DELETE FROM requeued;
END;
