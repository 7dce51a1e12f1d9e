CREATE TEMP VIEW park (now, seq, state, until, given) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER park_one INSTEAD OF INSERT ON park BEGIN
    INSERT INTO restart_task VALUES (new.seq, json_extract(new.given, '$.restart'));

    INSERT INTO move SELECT kind, state, new.state, 1, NULL, NULL, group_name
    FROM live WHERE seq = new.seq;

    UPDATE live SET state = new.state, node = NULL, timed_at = NULL,
        run_at = iif(timed_at IS 0, new.now, coalesce(new.until, run_at)),  -- See _rewind.sql.
        parked_by = (SELECT version FROM node_kinds WHERE kind = live.kind AND node = live.node),
        blockers = blockers | iif(new.until IS NULL, {TREE}, {TIME}),
        wait_reason = json_extract(new.given, '$.reason'),
        wait_detail = json_extract(new.given, '$.detail'),
        cleanup = json_extract(new.given, '$.cleanup')
    WHERE seq = new.seq;

    UPDATE records SET awaited_by = json_extract(new.given, '$.claim') WHERE rowid IN (
        SELECT records.rowid FROM json_each(new.given, '$.awaited') AS awaited CROSS JOIN records
        WHERE seq = new.seq AND name = json_extract(awaited.value, '$[0]')
            AND number = json_extract(awaited.value, '$[1]')
    );

    -- A record that was done before this commit could wake nobody, so the park itself does.
    INSERT INTO wake SELECT new.seq, new.now
    WHERE (json_array_length(new.given, '$.awaited') = 0 AND new.until IS NULL) OR EXISTS (
        SELECT 1 FROM json_each(new.given, '$.awaited') AS awaited CROSS JOIN records
        WHERE seq = new.seq AND name = json_extract(awaited.value, '$[0]')
            AND number = json_extract(awaited.value, '$[1]') AND ended_at IS NOT NULL
    );
END;

CREATE TEMP VIEW try_to_park (now, seq, claim, given) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER try_to_park INSTEAD OF INSERT ON try_to_park BEGIN
    -- A stored cancel beats a park.
    INSERT INTO end_runs SELECT seq, new.now, 'Cancelled', 'cancelled',
        json_extract(new.given, '$.cleanup'), NULL, NULL, 0, 0, 1
    FROM live WHERE seq = new.seq AND claim = new.claim AND state = 'Cancelling';

    INSERT INTO park SELECT new.now, seq,
        CASE
            WHEN parent IS NOT NULL THEN 'WaitingChild'
            WHEN json_extract(new.given, '$.awaits_children') THEN 'Waiting'
            ELSE 'Sleeping'
        END,
        json_extract(new.given, '$.until'), new.given
    FROM live WHERE seq = new.seq AND claim = new.claim AND state = 'Running';
END;

CREATE TEMP TRIGGER park_all INSTEAD OF INSERT ON park_command BEGIN
    INSERT INTO try_to_park
    SELECT new.now, json_extract(value, '$.seq'), json_extract(value, '$.claim'), value
    FROM json_each(new.body, '$.parkings');
    INSERT INTO unwind VALUES (new.now);

    INSERT INTO results VALUES ('null');
END;

-- Makes some tasks due that other code parked to wait for a signal. While nodes differ in their
-- version, they would only wake each other's tasks. Two ranges skip this version's in the index.
CREATE TEMP VIEW wake_outdated (node, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER wake_outdated INSTEAD OF INSERT ON wake_outdated BEGIN
    UPDATE live SET run_at = new.now, blockers = blockers & ~{TREE} | {TIME}, parked_by = NULL
    WHERE seq IN (
        WITH agreed AS (
            SELECT kind, max(version) AS version FROM node_kinds GROUP BY kind
            HAVING min(version) = max(version) AND max(node = new.node)
        )
        SELECT seq FROM agreed CROSS JOIN live INDEXED BY live_parked USING (kind)
        WHERE {AWAITS_SIGNAL} AND parked_by < version
        UNION ALL SELECT seq FROM agreed CROSS JOIN live INDEXED BY live_parked USING (kind)
        WHERE {AWAITS_SIGNAL} AND parked_by > version LIMIT {WOKEN_BY_A_HEARTBEAT}
    );
END;
