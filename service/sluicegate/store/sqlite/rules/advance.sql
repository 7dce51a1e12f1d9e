CREATE TEMP TABLE expired_tasks (id, kind);
CREATE TEMP TABLE freed_groups (name);
CREATE TEMP VIEW pass_time (now, trusted) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER pass_time INSTEAD OF INSERT ON pass_time
WHEN EXISTS (SELECT 1 FROM live WHERE {MAY_EXPIRE} AND expires_at <= new.now)
    OR EXISTS (
        SELECT 1 FROM live INDEXED BY live_delayed WHERE blockers & {TIME} AND run_at <= new.now
    )
    OR EXISTS (SELECT 1 FROM starts WHERE frees_at <= new.now)
BEGIN
    INSERT INTO reviewed (seq) SELECT seq FROM (
        SELECT seq, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
            SELECT seq, size FROM live WHERE {MAY_EXPIRE} AND expires_at <= new.trusted
            ORDER BY expires_at LIMIT {EXPIRED_AT_ONCE}
        )
    ) WHERE bytes_before < {BYTE_BUDGET};
    INSERT INTO expired_tasks SELECT id, kind FROM reviewed CROSS JOIN tasks USING (seq);
    INSERT INTO end_unstarted VALUES (new.now, 'Failed', '{EXPIRED_ERROR}');

    INSERT INTO unblock SELECT seq, {TIME} FROM live INDEXED BY live_delayed
    WHERE blockers & {TIME} AND run_at <= new.now ORDER BY run_at LIMIT {ADVANCED_AT_ONCE};

    INSERT INTO forget_starts VALUES (coalesce((
        SELECT frees_at FROM starts WHERE frees_at <= new.now
        ORDER BY frees_at LIMIT 1 OFFSET {ADVANCED_AT_ONCE}
    ), new.now));
END;

CREATE TEMP VIEW forget_starts (up_to) AS SELECT NULL;

CREATE TEMP TRIGGER forget_starts INSTEAD OF INSERT ON forget_starts BEGIN
    INSERT INTO freed_groups SELECT DISTINCT substr(kind, 2) FROM starts INDEXED BY starts_by_expiry
    WHERE frees_at <= new.up_to AND kind GLOB ' *';
    DELETE FROM starts WHERE frees_at <= new.up_to;
    INSERT INTO hold_group SELECT name FROM freed_groups;
    DELETE FROM freed_groups;
END;

-- A child is younger than its parent, so the newest go first.
CREATE TEMP VIEW choose_reviews (most) AS SELECT NULL;

CREATE TEMP TRIGGER choose_reviews INSTEAD OF INSERT ON choose_reviews
WHEN EXISTS (SELECT 1 FROM live INDEXED BY live_to_review WHERE blockers & {REVIEW}) BEGIN
    INSERT INTO reviewed (seq) SELECT seq FROM (
        SELECT seq, sum(bytes) OVER (ORDER BY seq DESC) - bytes AS bytes_before FROM (
            SELECT seq, size + coalesce((
                SELECT {UNDO_BYTES} + length(CAST(input AS BLOB)) FROM undos
                WHERE owner = seq ORDER BY number DESC
            ), 0) AS bytes
            FROM live INDEXED BY live_to_review
            WHERE blockers & {REVIEW} ORDER BY seq DESC LIMIT new.most
        )
    ) WHERE bytes_before < {BYTE_BUDGET};
END;

CREATE TEMP TRIGGER advance INSTEAD OF INSERT ON advance_command BEGIN
    -- The clock has jumped ahead. Tasks that were timed before that keep the time they had left.
    UPDATE live SET timed_at = new.now,
        expires_at = expires_at + new.now - json_extract(new.body, '$.expected.now')
    WHERE json_extract(new.body, '$.expected.has_jumped')
        AND new.now > json_extract(new.body, '$.expected.latest') AND {MAY_EXPIRE}
        AND expires_at > json_extract(new.body, '$.expected.now') AND expires_at <= new.now
        AND coalesce(timed_at, 0) <= json_extract(new.body, '$.expected.latest');

    INSERT INTO pass_time VALUES (new.now, iif(
        new.now > json_extract(new.body, '$.expected.latest')
            AND NOT json_extract(new.body, '$.expected.has_jumped'),
        json_extract(new.body, '$.expected.now'), new.now
    ));
    INSERT INTO spread_cancels VALUES (json_extract(new.body, '$.limit'), new.now);
    INSERT INTO choose_reviews VALUES (json_extract(new.body, '$.limit'));

    INSERT INTO results VALUES (json_object(
        'unwound',
        (SELECT count(*) FROM reviewed) + coalesce((SELECT most - room FROM spreading), 0),
        'expired', json((SELECT json_group_object(id, kind) FROM expired_tasks))
    ));
    DELETE FROM expired_tasks;
    DELETE FROM spreading;
    INSERT INTO review VALUES (new.now);
END;
