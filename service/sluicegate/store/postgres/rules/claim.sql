CREATE FUNCTION rules.claim(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    slots integer := body -> 'slots';
    process_slots integer := body -> 'process_slots';
    may_claim boolean;
    suspect bigint;
    open_lanes rules.open_lane[];
    chosen bigint[] := '{}';
    was_cut_short boolean := false;
    claimed_tasks json;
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
                least(slots, limit_room, rate_room, CASE WHEN process THEN process_slots END) AS room
            WHERE node = me AND head_seq IS NOT NULL AND room > 0 ORDER BY head_rank, head_seq
        )
    INTO may_claim, suspect, open_lanes FROM sluicegate.nodes WHERE id = me;

    IF may_claim IS NOT TRUE OR (suspect IS NULL AND open_lanes = '{}') THEN
        RETURN '{"tasks": [], "was_cut_short": false}';
    ELSIF suspect IS NOT NULL THEN  -- Suspects go first, and each has a claim to itself.
        chosen := ARRAY[suspect];
        was_cut_short := true;
    ELSIF cardinality(open_lanes) > {FEW_LANES} THEN
        -- In a backlog of many kinds, the next tasks are usually close together.
        SELECT * INTO chosen, was_cut_short FROM rules.choose(open_lanes, slots, process_slots, slots);
    END IF;
    IF cardinality(chosen) < slots AND NOT was_cut_short THEN
        SELECT * INTO chosen, was_cut_short FROM rules.choose(open_lanes, slots, process_slots, NULL);
    END IF;

    WITH claimed AS (
        UPDATE sluicegate.live SET state = 'Running', node = me, claim = claim + 1,
            attempt = attempt + 1, started_at = now, error = NULL
        WHERE seq = ANY (chosen) RETURNING rank, seq, claim, kind, attempt, failures
    ), started AS (
        SELECT kind, count(*) AS tasks FROM claimed GROUP BY kind
    ), rated AS (
        INSERT INTO sluicegate.starts (kind, first, last, frees_at)
        SELECT started.kind, before + 1, before + tasks, now + period FROM started, LATERAL (
            SELECT period, coalesce((
                SELECT last FROM sluicegate.starts WHERE kind = own.kind ORDER BY first DESC LIMIT 1
            ), 0) AS before
            FROM sluicegate.node_kinds AS own
            WHERE kind = started.kind AND node = me AND period IS NOT NULL LIMIT 1
        ) AS rate
    ), last AS (
        SELECT rank, seq FROM claimed ORDER BY rank DESC, seq DESC LIMIT 1
    ), visited AS (
        -- A lane's head moves on if the claim has passed it, or has found too few tasks anywhere.
        SELECT kind, sum(tasks)::bigint AS tasks FROM (
            SELECT kind, tasks FROM started
            UNION ALL SELECT kind, 0 FROM unnest(open_lanes)
            WHERE suspect IS NULL AND (
                cardinality(chosen) < slots OR (head_rank, head_seq) <= (SELECT rank, seq FROM last)
            )
        ) AS parts GROUP BY kind
    ), counted AS (
        UPDATE sluicegate.lanes SET queued = queued - tasks, running = running + tasks,
            (head_rank, head_seq) = (
                SELECT rank, seq FROM sluicegate.live
                WHERE node IS NULL AND blockers = 0 AND kind = lanes.kind
                    AND (rank, seq) >= (head_rank, head_seq) AND seq <> ALL (chosen)
                ORDER BY rank, seq LIMIT 1
            )
        FROM visited WHERE lanes.kind = ANY (ARRAY[visited.kind])
    )
    SELECT coalesce(json_agg(json_build_array(
        claimed.seq, claim, id, claimed.kind, input, is_named::integer, meta, attempt, failures
    )), '[]') INTO claimed_tasks
    FROM (SELECT * FROM claimed ORDER BY rank, seq) AS claimed
        JOIN sluicegate.tasks ON tasks.seq = ANY (ARRAY[claimed.seq]);

    IF chosen <> '{}' THEN
        noted := rules.note_news();
    END IF;
    RETURN json_build_object('tasks', claimed_tasks, 'was_cut_short', was_cut_short);
END $$;
