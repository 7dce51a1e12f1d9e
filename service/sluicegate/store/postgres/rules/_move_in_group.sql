-- Updates the counts and heads of the groups' lanes. A lane exists only while it has a task, so
-- idle groups are forgotten. A new lane goes to the back of the line, as its group's others may
-- have kept old turns.
CREATE FUNCTION rules.move_in_groups(movements rules.movement[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    last_turn bigint := (SELECT turns FROM sluicegate.store);
    has_new_lanes boolean;
    to_hold text[];
    opened rules.opened[];
    has_lost_heads boolean;
BEGIN
    WITH changes AS MATERIALIZED (
        SELECT moved.*, lane.* FROM (
            SELECT group_name AS its_group, kind AS its_kind, min(rank) AS rank, min(seq) AS seq,
                min(place) AS place, CASE WHEN min(rank) < max(rank) THEN rules.merged(
                    array_agg(ARRAY[rank, seq, rank]) FILTER (WHERE rank IS NOT NULL)
                ) END AS new_spans,
                sum((coalesce(source, 'Failed') IN {ENDED})::integer
                    - (coalesce(target, 'Failed') IN {ENDED})::integer) AS more_tasks,
                count(*) FILTER (WHERE target IN {QUEUED})
                    - count(*) FILTER (WHERE source IN {QUEUED}) AS more_queued,
                count(*) FILTER (WHERE target IN {CLAIMED})
                    - count(*) FILTER (WHERE source IN {CLAIMED}) AS more_running,
                count(*) FILTER (WHERE target IN {IN_CAPACITY})
                    - count(*) FILTER (WHERE source IN {IN_CAPACITY}) AS more_used,
                bool_or(target IN ('Unwinding', 'Failed', 'Cancelled')) AS may_lose_head
            FROM unnest(movements) WITH ORDINALITY AS each (
                kind, source, target, rank, seq, group_name, place
            ) WHERE group_name IS NOT NULL GROUP BY group_name, kind
        ) AS moved LEFT JOIN LATERAL (
            SELECT ctid AS lane_row, tasks AS had_tasks, is_held AS was_held
            FROM sluicegate.group_lanes WHERE (group_name, kind) = (its_group, its_kind) OFFSET 0
        ) AS lane ON true
    ), dropped AS (
        DELETE FROM sluicegate.group_lanes
        WHERE ctid = ANY (array(SELECT lane_row FROM changes WHERE had_tasks + more_tasks = 0))
    ), updated AS (
        UPDATE sluicegate.group_lanes SET tasks = tasks + more_tasks, queued = queued + more_queued,
            running = running + more_running, capacity_used = capacity_used + more_used,
            head_rank = least(head_rank, rank), head_seq = least(head_seq, seq),
            spans = rules.joined(head_rank, head_seq, spans, rank, seq, new_spans)
        FROM changes WHERE group_lanes.ctid = lane_row AND had_tasks + more_tasks > 0
        RETURNING kind, CASE WHEN rank IS NOT NULL THEN head_rank END AS rank, head_turn AS turn
    ), added AS (
        INSERT INTO sluicegate.group_lanes (group_name, kind, turn, head_rank, head_seq, spans,
            tasks, queued, running, capacity_used)
        SELECT its_group, its_kind, last_turn + place, rank, seq, new_spans, more_tasks, more_queued,
            more_running, more_used
        FROM changes WHERE lane_row IS NULL
        RETURNING kind, head_rank, turn
    )
    SELECT bool_or(lane_row IS NULL), bool_or(may_lose_head AND had_tasks + more_tasks > 0),
        -- A task that leaves its node can only give its group more room, so the group is checked
        -- again only if it was held.
        array_agg(its_group) FILTER (WHERE lane_row IS NULL OR (was_held AND more_running < 0)),
        (
            SELECT array_agg(ROW(kind, rank, turn)::rules.opened)
            FROM (TABLE updated UNION ALL TABLE added) AS lanes WHERE rank IS NOT NULL
        )
    INTO has_new_lanes, has_lost_heads, to_hold, opened FROM changes;

    IF has_new_lanes THEN
        UPDATE sluicegate.store SET turns = turns + cardinality(movements);
    END IF;
    IF has_lost_heads THEN
        UPDATE sluicegate.group_lanes AS lane SET (head_rank, head_seq, spans) = (
            SELECT * FROM rules.head_of(lane.group_name, lane.kind, head_rank, head_seq, lane.spans)
        ) FROM (SELECT DISTINCT group_name, kind FROM unnest(movements)) AS moved
        WHERE lane.group_name = ANY (ARRAY[moved.group_name]) AND lane.kind = moved.kind;
    END IF;
    PERFORM rules.open(opened), rules.hold_groups(to_hold);
END $$;

-- A claim looks for a kind's group lanes from `first_level` and `first_turn` on. This lowers those,
-- so that it finds the lanes given.
CREATE FUNCTION rules.open(opened rules.opened[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.lanes
    SET first_level = least(first_level, its_level), first_turn = least(first_turn, its_turn)
    FROM (
        SELECT kind AS its_kind, min((rank + 1) >> 1) AS its_level, min(turn) AS its_turn
        FROM unnest(opened) GROUP BY kind
    ) AS firsts
    WHERE kind = ANY (ARRAY[its_kind])
        AND (first_level <= its_level AND first_turn <= its_turn) IS NOT TRUE;
END $$;

-- Takes the groups' lanes out of the claims' way while they have no room, and puts them back after.
CREATE FUNCTION rules.hold_groups(names text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    most integer := (SELECT group_limit FROM sluicegate.store);
    opened rules.opened[];
BEGIN
    WITH changed AS (
        UPDATE sluicegate.group_lanes SET is_held = NOT is_held
        FROM (
            SELECT its_name, room <= 0 AS is_full
            FROM (SELECT DISTINCT unnest(names) AS its_name) AS named,
                rules.group_room(its_name, most)
            OFFSET 0
        ) AS rooms
        WHERE group_name = ANY (ARRAY[its_name]) AND is_held <> is_full
        RETURNING ROW(kind, head_rank, head_turn)::rules.opened AS lane, head_rank, is_held
    )
    SELECT array_agg(lane) INTO opened FROM changed WHERE NOT is_held AND head_rank IS NOT NULL;

    IF opened IS NOT NULL THEN
        PERFORM rules.open(opened), rules.note_news();
    END IF;
END $$;

-- While nodes differ about `group_limit`, the lowest holds for them all.
CREATE FUNCTION rules.agree_on_group_limit() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lowest integer := (SELECT min(group_limit) FROM sluicegate.nodes);
BEGIN
    UPDATE sluicegate.store SET group_limit = lowest WHERE group_limit IS DISTINCT FROM lowest;
    IF FOUND THEN
        PERFORM rules.hold_groups(array_agg(group_name)) FROM rules.claimed
        WHERE group_name IS NOT NULL;
    END IF;
END $$;

-- A task that was claimed ahead and is given back has not used its group's turn. So its lane goes to
-- the front of the line, where turns are negative. The first of `runs` goes first.
CREATE FUNCTION rules.return_turns(runs jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unused rules.served[] := (
        SELECT array_agg(ROW(group_name, kind, (rank + 1) >> 1, place)::rules.served)
        FROM jsonb_array_elements(runs) WITH ORDINALITY AS given (run, place) JOIN sluicegate.live
            ON seq = ANY (ARRAY[(run -> 'seq')::bigint]) AND claim = (run -> 'claim')::integer
        WHERE run ->> 'outcome' IS NULL AND run ->> 'delay' = '0'
            AND (is_ahead AND state = 'Running' AND group_name IS NOT NULL) IS TRUE
    );
    last_turn bigint;
    opened rules.opened[];
BEGIN
    IF unused IS NULL THEN
        RETURN;
    END IF;
    UPDATE sluicegate.store SET turns = turns + jsonb_array_length(runs) + 1
    RETURNING turns INTO last_turn;

    WITH changed AS (
        UPDATE sluicegate.group_lanes SET turns = turns || new_turns FROM (
            SELECT group_name AS its_group, kind AS its_kind,
                jsonb_object_agg(level, place - last_turn ORDER BY place DESC) AS new_turns
            FROM unnest(unused) GROUP BY group_name, kind
        ) AS returned
        WHERE group_name = ANY (ARRAY[its_group]) AND kind = its_kind
        RETURNING kind, head_rank, head_turn
    )
    SELECT array_agg(ROW(kind, head_rank, head_turn)::rules.opened) INTO opened
    FROM changed WHERE head_rank IS NOT NULL;
    PERFORM rules.open(opened);
END $$;
