CREATE TEMP TABLE claiming (
    slots, process_slots, was_cut_short, has_groups, free_slots, old_bookmarks, bookmarks
);

CREATE TEMP TRIGGER claim INSTEAD OF INSERT ON claim_command BEGIN
    -- A node takes nothing if its lease has run out, or while it runs a suspect that must be alone.
    INSERT INTO claiming
    SELECT json_extract(new.body, '$.slots') + json_extract(new.body, '$.ahead'),
        json_extract(new.body, '$.process_slots'), 0, 0, json_extract(new.body, '$.slots'),
        json_extract(new.body, '$.bookmarks'), NULL
    FROM nodes WHERE id = new.node AND expires_at > new.now AND NOT EXISTS (
        SELECT 1 FROM live INDEXED BY live_suspects
        WHERE blockers & {SUSPECT} AND node = new.node AND crashes >= {CRASHES_TO_RUN_ALONE}
    );

    -- An `Advance` ends a bounded number of expired tasks. While any are left, nothing is claimed,
    -- so that none of them starts.
    UPDATE claiming SET slots = 0, was_cut_short = 1
    WHERE EXISTS (SELECT 1 FROM live WHERE {MAY_EXPIRE} AND expires_at <= new.now);

    -- Suspects go first, and each has a claim to itself.
    INSERT INTO chosen SELECT 1, seq, kind, state, size, process, group_name, 0
    FROM claiming CROSS JOIN claimable_suspects
    WHERE node = new.node AND min(slots, iif(process, process_slots, 1)) > 0 ORDER BY seq LIMIT 1;

    UPDATE claiming SET slots = 0, was_cut_short = 1 WHERE EXISTS (SELECT 1 FROM chosen);

    INSERT INTO open_lanes SELECT * FROM (
        SELECT kind, process,
            min(slots, coalesce(limit_room, slots), coalesce(rate_room, slots),
                iif(process, process_slots, slots)) AS room,
            head_rank, head_seq, allowances.has_groups,
            rerun AND NOT process AND limit_room IS NULL AND rate_room IS NULL
        FROM claiming CROSS JOIN allowances
        WHERE node = new.node AND (head_seq IS NOT NULL OR allowances.has_groups)
    ) WHERE room > 0;

    UPDATE claiming SET has_groups = 1 WHERE EXISTS (SELECT 1 FROM open_lanes WHERE has_groups);
    INSERT INTO choose
    SELECT slots, process_slots, has_groups, new.node, new.now FROM claiming
    WHERE EXISTS (SELECT 1 FROM open_lanes);

    UPDATE claiming SET was_cut_short = 1 WHERE (SELECT total(size) FROM chosen) > {BYTE_BUDGET};

    DELETE FROM chosen WHERE (SELECT was_cut_short FROM claiming) AND seq IN (
        SELECT seq FROM (
            SELECT seq, sum(size) OVER (ORDER BY rank, seq) - size AS bytes_before FROM chosen
        ) WHERE bytes_before >= {BYTE_BUDGET}
    );

    INSERT INTO leave_out_cancelled VALUES (NULL);

    -- Past the free slots, the claim stops at the first task that must not be claimed ahead.
    DELETE FROM chosen WHERE (SELECT count(*) FROM chosen) > (SELECT free_slots FROM claiming)
        AND (rank, seq) >= (
            SELECT rank, seq FROM (
                SELECT * FROM chosen ORDER BY rank, seq
                LIMIT -1 OFFSET coalesce((SELECT free_slots FROM claiming), 0)
            ) WHERE NOT may_go_ahead OR group_name IS NOT NULL AND (
                (SELECT group_limit FROM store) IS NOT NULL OR EXISTS (
                    SELECT 1 FROM limits WHERE is_group = 1 AND name = group_name
                        AND coalesce(max_running, max_starts) IS NOT NULL
                )
            ) LIMIT 1
        );

    -- A visit counts every task as having been Queued, so the others are moved there first.
    INSERT INTO move SELECT kind, state, 'Queued', count(*), NULL, NULL, group_name FROM chosen
    WHERE state <> 'Queued' GROUP BY kind, state, group_name;

    -- A task that wakes goes on with its attempt.
    UPDATE live SET state = 'Running', node = new.node, claim = claim + 1, error = NULL,
        claimed_from = nullif(state, 'Queued'), attempt = attempt + (wait_reason IS NULL),
        started_at = iif(wait_reason IS NULL, new.now, started_at),
        ran_on = (SELECT name FROM nodes WHERE id = new.node),
        is_ahead = seq NOT IN (
            SELECT seq FROM chosen ORDER BY rank, seq
            LIMIT coalesce((SELECT free_slots FROM claiming), 0)
        )
    WHERE seq IN (SELECT seq FROM chosen);

    -- A lane that was read and gave nothing is visited too, as its head may be out of date.
    INSERT INTO visit_lane SELECT kind, new.node, new.now, count(seq) FROM (
        SELECT kind, seq FROM chosen UNION ALL SELECT kind, NULL FROM open_lanes
    ) GROUP BY kind;

    INSERT INTO end_turns VALUES (new.now, (SELECT slots FROM claiming WHERE has_groups
        OR (slots = 0 AND EXISTS (SELECT 1 FROM chosen WHERE group_name IS NOT NULL))
    ), (SELECT process_slots FROM claiming));

    INSERT INTO results
    SELECT '{"was_cut_short":' || iif((SELECT was_cut_short FROM claiming), 'true', 'false')
        || coalesce(',"bookmarks":' || (SELECT bookmarks FROM claiming), '')
        || ',"tasks":' || json_group_array(json_array(
            seq, claim, id, live.kind, input, is_named, meta, attempt, failures,
            live.parent IS NOT NULL, has_journal, tasks.group_name, live.rank
        )) || '}'
    FROM chosen CROSS JOIN live USING (seq) CROSS JOIN tasks USING (seq);

    DELETE FROM claiming;
    DELETE FROM open_lanes;
    DELETE FROM chosen;
END;

-- A task that a cancel has yet to reach must not start.
CREATE TEMP VIEW leave_out_cancelled (unused) AS SELECT NULL;

CREATE TEMP TRIGGER leave_out_cancelled INSTEAD OF INSERT ON leave_out_cancelled
WHEN EXISTS (SELECT 1 FROM cancels) BEGIN
    DELETE FROM chosen WHERE EXISTS (SELECT 1 FROM awaiting_cancel WHERE seq = chosen.seq);
    UPDATE claiming SET was_cut_short = 1 WHERE changes() > 0;
END;

CREATE TEMP VIEW visit_lane (kind, node, now, tasks) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER visit_lane INSTEAD OF INSERT ON visit_lane BEGIN
    UPDATE lanes SET queued = queued - new.tasks, running = running + new.tasks,
        (head_rank, head_seq) = (
            SELECT rank, seq FROM live INDEXED BY live_ready
            WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = new.kind
            ORDER BY rank, seq LIMIT 1
        )
    WHERE kind = new.kind;

    INSERT INTO count_starts VALUES (new.kind, new.tasks, new.now, coalesce(
        (SELECT period FROM limits WHERE is_group = 0 AND name = new.kind),
        (SELECT period FROM node_kinds WHERE kind = new.kind AND node = new.node)
    ));
END;

CREATE TEMP VIEW count_starts (kind, tasks, now, period) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER count_starts INSTEAD OF INSERT ON count_starts
WHEN new.period IS NOT NULL AND new.tasks > 0 BEGIN
    INSERT INTO starts (kind, first, last, counted_at, frees_at)
    SELECT new.kind, before + 1, before + new.tasks, new.now, new.now + new.period
    FROM (SELECT coalesce(
        (SELECT last FROM starts WHERE kind = new.kind ORDER BY first DESC LIMIT 1), 0
    ) AS before);
END;
