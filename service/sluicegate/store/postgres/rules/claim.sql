-- These tasks, up to the first that must not be claimed ahead of a free worker.
CREATE FUNCTION rules.may_go_ahead(me text, chosen tid[]) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    bounded text[] := array(
        SELECT kind FROM rules.allowances
        WHERE node = me AND (process OR NOT rerun OR coalesce(limit_room, rate_room) IS NOT NULL)
    );
    has_group_limit boolean := (SELECT group_limit IS NOT NULL FROM sluicegate.store);
    stop integer;
BEGIN
    SELECT min(array_position(chosen, ctid)) INTO stop FROM sluicegate.live
    WHERE ctid = ANY (chosen) AND (NOT {MAY_GO_AHEAD} OR kind = ANY (bounded) OR (
        group_name IS NOT NULL AND (has_group_limit OR (
            SELECT coalesce(max_running, max_starts) FROM sluicegate.limits
            WHERE is_group AND name = group_name
        ) IS NOT NULL)
    ));
    RETURN CASE WHEN stop IS NULL THEN chosen ELSE chosen[:stop - 1] END;
END $$;

CREATE FUNCTION rules.claim(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    free_slots integer := body -> 'slots';
    slots integer := free_slots + (body -> 'ahead')::integer;
    process_slots integer := body -> 'process_slots';
    may_claim boolean;
    has_suspects boolean;
    has_expired boolean;
    has_rates boolean;
    has_groups boolean;
    places jsonb;
    bookmarks jsonb;
    served rules.served[];
    suspect bigint;
    lanes rules.open_lane[];
    near tid[];
    choice record;
    with_workers tid[];
    claimed_tasks text;
    kinds text[];
    counts bigint[];
    movements rules.movement[];
    noted text;
BEGIN
    SELECT expires_at > now, EXISTS (SELECT FROM sluicegate.live WHERE blockers & {SUSPECT} <> 0),
        (SELECT min(expires_at) FROM rules.expiring) <= now, found.*
    INTO may_claim, has_suspects, has_expired, lanes, has_groups, has_rates FROM sluicegate.nodes, (
        SELECT coalesce(array_agg(ROW(
            kind, process, room, head_rank, head_seq, turn, turns, own.has_groups, first_level,
            first_turn, spans
        )::rules.open_lane ORDER BY head_rank, head_seq), '{}'), bool_or(own.has_groups),
            bool_or(rate_room IS NOT NULL)
        FROM (SELECT * FROM rules.allowances WHERE node = me OFFSET 0) AS own,
            least(slots, limit_room, rate_room, CASE WHEN process THEN process_slots END) AS room
        WHERE (head_seq IS NOT NULL OR own.has_groups) AND room > 0
    ) AS found WHERE id = me;

    -- A node takes nothing if its lease has run out, or while it runs a suspect that must be alone.
    IF has_suspects THEN
        SELECT may_claim AND NOT EXISTS (
            SELECT FROM sluicegate.live
            WHERE blockers & {SUSPECT} <> 0 AND node = me AND crashes >= {CRASHES_TO_RUN_ALONE}
        ), min(seq) INTO may_claim, suspect FROM rules.claimable_suspects
        WHERE node = me AND slots > 0 AND (process_slots > 0 OR NOT process);
    END IF;

    -- An `Advance` ends a bounded number of expired tasks. While any are left, nothing is claimed,
    -- so that none of them starts.
    IF may_claim IS NOT TRUE OR has_expired OR (suspect IS NULL AND lanes = '{}') THEN
        RETURN json_build_object(
            'tasks', '[]'::json, 'was_cut_short', (may_claim AND has_expired) IS TRUE
        );
    ELSIF suspect IS NOT NULL THEN  -- Suspects go first, and each has a claim to itself.
        near := array(SELECT ctid FROM sluicegate.live WHERE seq = suspect);
        lanes := '{}';
        has_groups := false;
    ELSIF cardinality(lanes) > {FEW_LANES} AND NOT has_groups THEN
        near := rules.choose_near(
            array(SELECT lane FROM unnest(lanes) AS lane WHERE room = slots AND NOT process), slots
        );
        IF near IS NOT NULL THEN
            lanes := array(SELECT lane FROM unnest(lanes) AS lane WHERE room < slots OR process);
        END IF;
    END IF;

    IF has_groups THEN
        choice := rules.take_turns(
            me, lanes, slots, process_slots, now, nullif(body -> 'bookmarks', 'null')
        );
        places := choice.places;
        bookmarks := choice.bookmarks;
    ELSE
        choice := rules.choose(near, lanes, slots, process_slots);
    END IF;

    -- A task that a cancel has yet to reach must not start.
    IF (SELECT max(asked_at) FROM rules.cancels_in_order) IS NOT NULL THEN
        SELECT coalesce(array_agg(place) FILTER (WHERE may_start), '{}'),
            choice.was_cut_short OR bool_and(may_start) IS FALSE
        INTO choice.chosen, choice.was_cut_short FROM (
            SELECT ctid AS place,
                (SELECT true FROM rules.awaiting_cancel WHERE seq = live.seq) IS NULL AS may_start
            FROM sluicegate.live WHERE ctid = ANY (choice.chosen)
            ORDER BY array_position(choice.chosen, ctid)
        ) AS checked;
    END IF;

    with_workers := choice.chosen[:free_slots];
    IF cardinality(choice.chosen) > free_slots THEN
        choice.chosen := with_workers || rules.may_go_ahead(me, choice.chosen[free_slots + 1:]);
    END IF;

    WITH claimed AS (
        UPDATE sluicegate.live SET state = 'Running', node = me, claim = claim + 1, error = NULL,
            claimed_at = now, claimed_from = nullif(state, 'Queued'),
            -- A task that wakes goes on with its attempt.
            attempt = attempt + (wait_reason IS NULL)::integer,
            started_at = CASE WHEN wait_reason IS NULL THEN now ELSE started_at END,
            ran_on = (SELECT name FROM sluicegate.nodes WHERE id = me),
            is_ahead = ctid <> ALL (with_workers)
        WHERE ctid = ANY (choice.chosen)
        RETURNING rank, seq, claim, kind, attempt, failures, has_journal, claimed_from, group_name,
            CASE WHEN has_groups THEN (places -> seq::text)::integer ELSE 1 END AS place
    )
    SELECT array_agg(kind), array_agg(tasks), (
        -- `json_build_array` would look up the type of every value of every task.
        SELECT string_agg((
            SELECT concat(
                '[', seq, ',', claim, ',', to_json(id), ',', to_json(kind), ',', to_json(input),
                CASE WHEN is_named THEN ',1,' ELSE ',0,' END, coalesce(to_json(meta)::text, 'null'),
                ',', attempt, ',', failures, CASE WHEN parent IS NULL THEN ',0' ELSE ',1' END,
                CASE WHEN has_journal THEN ',1,' ELSE ',0,' END,
                coalesce(to_json(group_name)::text, 'null'), ',', rank, ']'
            ) FROM sluicegate.tasks WHERE seq = claimed.seq
        ), ',') FROM (SELECT * FROM claimed ORDER BY place, rank, seq) AS claimed
    ), (
        SELECT array_agg(rules.moved(kind, claimed_from, 'Queued', in_group => group_name))
        FROM claimed WHERE claimed_from IS NOT NULL
    ), (
        SELECT array_agg(ROW(group_name, kind, (rank + 1) >> 1, place)::rules.served) FROM claimed
        WHERE has_groups OR group_name IS NOT NULL
    ) INTO kinds, counts, claimed_tasks, movements, served FROM (
        -- A lane that was read and gave nothing is updated too, as its head may be out of date.
        SELECT kind, count(seq) AS tasks FROM (
            SELECT kind, seq FROM claimed UNION ALL SELECT kind, NULL FROM unnest(lanes)
        ) AS visits GROUP BY kind
    ) AS visited;

    -- What follows counts every task as having been Queued, so the others are moved there first.
    IF movements IS NOT NULL THEN
        PERFORM rules.move(movements);
    END IF;

    UPDATE sluicegate.lanes AS lane SET queued = queued - tasks, running = running + tasks,
        (head_rank, head_seq, spans) = (
            SELECT * FROM rules.head_of(NULL, lane.kind, lane.head_rank, lane.head_seq, lane.spans)
        )
    FROM unnest(kinds, counts) AS visited (kind, tasks) WHERE lane.kind = ANY (ARRAY[visited.kind]);

    IF has_rates OR suspect IS NOT NULL THEN
        INSERT INTO sluicegate.starts (kind, first, last, counted_at, frees_at)
        SELECT its_kind, before + 1, before + tasks, now, now + its_period
        FROM unnest(kinds, counts) AS visited (its_kind, tasks), coalesce(
            (SELECT period FROM sluicegate.limits WHERE NOT is_group AND name = its_kind),
            (SELECT period FROM sluicegate.node_kinds WHERE kind = its_kind AND node = me)
        ) AS its_period, LATERAL (
            -- With no start left, numbering begins at the time, which is past all the old numbers.
            SELECT coalesce((
                SELECT last FROM sluicegate.starts WHERE kind = its_kind AND first >= first_start
                ORDER BY first DESC LIMIT 1
            ), greatest(now, first_start)) AS before FROM sluicegate.lanes WHERE kind = its_kind
        ) AS numbered
        WHERE its_period IS NOT NULL AND tasks > 0;
    END IF;
    IF served IS NOT NULL THEN
        PERFORM rules.end_turns(served, lanes, slots, process_slots, now);
    END IF;
    IF choice.chosen <> '{}' THEN
        noted := rules.note_news();
    END IF;
    RETURN concat(
        '{"tasks":[', claimed_tasks, '],"was_cut_short":',
        to_json(choice.was_cut_short OR suspect IS NOT NULL), ',"bookmarks":' || bookmarks::text, '}'
    );
END $$;
