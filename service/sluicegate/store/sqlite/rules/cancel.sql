CREATE TEMP TABLE cancelled (seq INTEGER PRIMARY KEY, kind, state);

CREATE TEMP TRIGGER cancel INSTEAD OF INSERT ON command WHEN new.rule = 'cancel' BEGIN
    INSERT INTO cancelled SELECT seq, live.kind, state FROM tasks CROSS JOIN live USING (seq)
    WHERE id IN (SELECT value FROM json_each(new.body, '$.ids'));

    INSERT INTO set_back SELECT seq, new.now, 'Cancelled', NULL, NULL, NULL, NULL, 0, 0
    FROM cancelled WHERE state = 'Queued';

    UPDATE live SET state = 'Cancelling'
    WHERE seq IN (SELECT seq FROM cancelled WHERE state = 'Running');

    INSERT INTO move SELECT kind, 'Running', 'Cancelling', count(*), NULL, NULL
    FROM cancelled WHERE state = 'Running' GROUP BY kind;

    DELETE FROM cancelled;
    INSERT INTO results VALUES ('null');
END;
