CREATE TEMP TRIGGER release INSTEAD OF INSERT ON command WHEN new.rule = 'release' BEGIN
    INSERT INTO unblock SELECT seq, {TIME} FROM live INDEXED BY live_delayed
    WHERE blockers & {TIME} AND run_at <= new.now ORDER BY run_at LIMIT {RELEASED_AT_ONCE};

    DELETE FROM starts WHERE frees_at <= new.now;

    -- A child is younger than its parent, so the newest go first.
    INSERT INTO reviewed (seq) SELECT seq FROM live INDEXED BY live_to_review
    WHERE blockers & {REVIEW} ORDER BY seq DESC LIMIT {REVIEWED_AT_ONCE};

    INSERT INTO results SELECT count(*) FROM reviewed;
    INSERT INTO review SELECT new.now WHERE EXISTS (SELECT 1 FROM reviewed);
END;
