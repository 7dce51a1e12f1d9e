CREATE FUNCTION rules.claim(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    slots integer := body -> 'slots';
    process_slots integer := body -> 'process_slots';
    may_claim boolean;
    suspect bigint;
    lanes rules.open_lane[];
    near tid[];
    choice record;
    claimed_tasks json;
    kinds text[];
    counts bigint[];
    movements rules.movement[];
    noted text;
BEGIN
    -- A node takes nothing if its lease has run out, or while it runs a suspect that must be alone.
    SELECT slots > 0 AND expires_at > now AND NOT EXISTS (
            SELECT FROM sluicegate.live
            WHERE blockers & {SUSPECT} <> 0 AND node = me AND crashes >= {CRASHES_TO_RUN_ALONE}
        ),
        (SELECT min(seq) FROM rules.claimable_suspects
            WHERE node = me AND (process_slots > 0 OR NOT process)),
        array(
            SELECT ROW(kind, process, room, head_rank, head_seq)::rules.open_lane
            FROM rules.allowances,
                least(slots, limit_room, rate_room, CASE WHEN process THEN process_slots END)
                    AS room
            WHERE node = me AND head_seq IS NOT NULL AND room > 0 ORDER BY head_rank, head_seq
        )
    INTO may_claim, suspect, lanes FROM sluicegate.nodes WHERE id = me;

    IF may_claim IS NOT TRUE OR (suspect IS NULL AND lanes = '{}') THEN
        RETURN '{"tasks": [], "was_cut_short": false}';
    ELSIF suspect IS NOT NULL THEN  -- Suspects go first, and each has a claim to itself.
        near := array(SELECT ctid FROM sluicegate.live WHERE seq = suspect);
        lanes := '{}';
    ELSIF cardinality(lanes) > {FEW_LANES} THEN
        near := rules.choose_near(
            array(SELECT lane FROM unnest(lanes) AS lane WHERE room = slots AND NOT process), slots
        );
        IF near IS NOT NULL THEN
            lanes := array(SELECT lane FROM unnest(lanes) AS lane WHERE room < slots OR process);
        END IF;
    END IF;
    choice := rules.choose(near, lanes, slots, process_slots);

    WITH claimed AS (
        UPDATE sluicegate.live SET state = 'Running', node = me, claim = claim + 1, error = NULL,
            claimed_from = nullif(state, 'Queued'),
            -- A task that wakes goes on with its attempt.
            attempt = attempt + (wait_reason IS NULL)::integer,
            started_at = CASE WHEN wait_reason IS NULL THEN now ELSE started_at END
        WHERE ctid = ANY (choice.chosen)
        RETURNING rank, seq, claim, kind, attempt, failures, has_journal, claimed_from
    )
    SELECT array_agg(kind), array_agg(tasks), (
        SELECT coalesce(json_agg((
            SELECT json_build_array(
                seq, claim, id, kind, input, is_named::integer, meta, attempt, failures,
                (parent IS NOT NULL)::integer, has_journal::integer
            ) FROM sluicegate.tasks WHERE seq = claimed.seq
        )), '[]') FROM (SELECT * FROM claimed ORDER BY rank, seq) AS claimed
    ), (
        SELECT array_agg(rules.moved(kind, claimed_from, 'Queued')) FROM claimed
        WHERE claimed_from IS NOT NULL
    ) INTO kinds, counts, claimed_tasks, movements FROM (
        -- A lane that was read and gave nothing is here too, as its head may be out of date.
        SELECT kind, count(seq) AS tasks FROM (
            SELECT kind, seq FROM claimed UNION ALL SELECT kind, NULL FROM unnest(lanes)
        ) AS visits GROUP BY kind
    ) AS visited;

    -- What follows counts every task as having been Queued, so the others are moved there first.
    IF movements IS NOT NULL THEN
        PERFORM rules.move(movements);
    END IF;

    WITH counted AS (
        UPDATE sluicegate.lanes AS lane SET queued = queued - tasks, running = running + tasks,
            (head_rank, head_seq) = (
                SELECT rank, seq FROM sluicegate.live
                WHERE node IS NULL AND blockers = 0 AND kind = lane.kind
                    AND (rank, seq) >= (head_rank, head_seq)
                ORDER BY rank, seq LIMIT 1
            )
        FROM unnest(kinds, counts) AS visited (kind, tasks)
        WHERE lane.kind = ANY (ARRAY[visited.kind])
        RETURNING lane.kind, tasks,
            (SELECT period FROM sluicegate.node_kinds WHERE kind = lane.kind AND node = me)
                AS period
    )
    INSERT INTO sluicegate.starts (kind, first, last, frees_at)
    SELECT kind, before + 1, before + tasks, now + period FROM counted, coalesce((
        SELECT last FROM sluicegate.starts WHERE kind = counted.kind ORDER BY first DESC LIMIT 1
    ), 0) AS before
    WHERE period IS NOT NULL AND tasks > 0;

    IF choice.chosen <> '{}' THEN
        noted := rules.note_news();
    END IF;
    RETURN json_build_object(
        'tasks', claimed_tasks, 'was_cut_short', choice.was_cut_short OR suspect IS NOT NULL
    );
END $$;
