CREATE TEMP TABLE expired_tasks (id, kind);
CREATE TEMP TABLE freed_groups (name);
CREATE TEMP VIEW pass_time (now) AS SELECT NULL;

CREATE TEMP TRIGGER pass_time INSTEAD OF INSERT ON pass_time
WHEN EXISTS (SELECT 1 FROM live WHERE {MAY_EXPIRE} AND expires_at <= new.now)
    OR EXISTS (
        SELECT 1 FROM live INDEXED BY live_delayed WHERE blockers & {TIME} AND run_at <= new.now
    )
    OR EXISTS (SELECT 1 FROM starts WHERE frees_at <= new.now)
BEGIN
    INSERT INTO reviewed (seq) SELECT seq FROM live WHERE {MAY_EXPIRE} AND expires_at <= new.now
    ORDER BY expires_at LIMIT {ADVANCED_AT_ONCE};
    INSERT INTO expired_tasks SELECT id, kind FROM reviewed CROSS JOIN tasks USING (seq);
    INSERT INTO end_unstarted VALUES (new.now, 'Failed', '{EXPIRED_ERROR}');

    INSERT INTO unblock SELECT seq, {TIME} FROM live INDEXED BY live_delayed
    WHERE blockers & {TIME} AND run_at <= new.now ORDER BY run_at LIMIT {ADVANCED_AT_ONCE};

    INSERT INTO freed_groups SELECT DISTINCT substr(kind, 2) FROM starts INDEXED BY starts_by_expiry
    WHERE frees_at <= new.now AND kind GLOB ' *';
    DELETE FROM starts WHERE frees_at <= new.now;
    INSERT INTO hold_group SELECT name FROM freed_groups;
    DELETE FROM freed_groups;
END;

CREATE TEMP TRIGGER advance INSTEAD OF INSERT ON advance_command BEGIN
    INSERT INTO pass_time VALUES (new.now);

    -- A child is younger than its parent, so the newest go first.
    INSERT INTO reviewed (seq) SELECT seq FROM live INDEXED BY live_to_review
    WHERE blockers & {REVIEW} ORDER BY seq DESC LIMIT {REVIEWED_AT_ONCE};

    INSERT INTO results VALUES (json_object(
        'reviewed', (SELECT count(*) FROM reviewed),
        'expired', json((SELECT json_group_object(id, kind) FROM expired_tasks))
    ));
    DELETE FROM expired_tasks;
    INSERT INTO review VALUES (new.now);
END;
