CREATE TEMP TRIGGER release INSTEAD OF INSERT ON command WHEN new.rule = 'release' BEGIN
    INSERT INTO unblock SELECT seq, {TIME} FROM live INDEXED BY live_delayed
    WHERE blockers & {TIME} AND run_at <= new.now ORDER BY run_at LIMIT {RELEASED_AT_ONCE};

    DELETE FROM starts WHERE frees_at <= new.now;

    INSERT INTO results VALUES ('null');
END;
