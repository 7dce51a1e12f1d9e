-- Chooses a claim's tasks when groups have some to give. Tasks with no group are one more group.
--
-- Each kind names its first few lanes by priority and turn. The tasks of each priority are put in
-- rounds, one from each group in a round, and the claim takes them in that order. To read little, it
-- guesses how many rounds it will need. It stops at the first task that is past the guess or past a
-- limit, and leaves the rest to the next claim. So its cost does not depend on how many groups wait.
--
-- A `level` is a negated priority: a rank without the 1 that puts a child first. The group ''
-- stands for the tasks with no group.
CREATE TYPE rules.named_lane AS (
    kind text, process boolean, room integer, turn bigint, turns jsonb, spans bigint[]
);

CREATE FUNCTION rules.turn_at(rank bigint, turns jsonb, turn bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce((turns -> ((rank + 1) >> 1)::text)::bigint, turn) $$;

-- The kinds that a claim cannot take and another node may, each with whether a worker is free for it.
CREATE FUNCTION rules.kinds_elsewhere(me text, lanes rules.open_lane[], now bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT jsonb_object_agg(kind, has_free_worker) FROM (
        SELECT kind, bool_or(concurrency > (
            SELECT count(*) FROM rules.claimed WHERE node = nodes.id COLLATE "C"
        )) AS has_free_worker
        FROM rules.allowances JOIN sluicegate.nodes ON id = node
        WHERE node <> me AND expires_at > now AND has_groups AND least(limit_room, rate_room, 1) > 0
            AND kind <> ALL (array(SELECT kind FROM unnest(lanes)))
        GROUP BY kind
    ) AS found);
END $$;

-- A group reserves one slot for each of its lanes that comes first and is for another node.
-- Otherwise a node that ends a task and claims in one commit would keep the group's slots to
-- itself. The function is plain SQL, since a claim may have to call it for every group.
CREATE FUNCTION rules.reserved(its_group text, its_rank bigint, its_turn bigint, elsewhere jsonb)
RETURNS TABLE (reserved bigint) LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM sluicegate.group_lanes
    WHERE elsewhere IS NOT NULL AND group_name = its_group AND elsewhere ? kind AND (
        (head_rank + 1) >> 1,
        CASE WHEN (elsewhere -> kind)::boolean THEN head_turn ELSE its_turn END
    ) < ((its_rank + 1) >> 1, its_turn)
$$;

-- The first lanes of a kind's line, as many as one claim looks at.
CREATE FUNCTION rules.within_reach(its_kind text, from_level bigint, from_turn bigint)
RETURNS SETOF sluicegate.group_lanes LANGUAGE sql STABLE AS $$
    SELECT * FROM sluicegate.group_lanes
    WHERE kind = its_kind AND head_rank IS NOT NULL AND NOT is_held
        AND ((head_rank + 1) >> 1, head_turn) >= (from_level, from_turn)
    ORDER BY (head_rank + 1) >> 1, head_turn LIMIT {PASSED_AT_ONCE}
$$;

-- Any number of groups may have all their free slots reserved, and a claim steps over only so many.
-- What lies beyond may come before another kind's lanes, so `slots` is lowered to the fewest lanes
-- that such a kind has within reach. With none, the next claim goes on from a bookmark.
CREATE FUNCTION rules.pass_reserved(
    INOUT lanes rules.open_lane[], INOUT slots integer, INOUT bookmarks jsonb, most integer,
    elsewhere jsonb, OUT has_more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    lane rules.open_lane;
    free integer;
    last jsonb;
BEGIN
    has_more := false;
    FOR number IN 1 .. cardinality(lanes) LOOP
        lane := lanes[number];
        CONTINUE WHEN NOT lane.has_groups;
        IF bookmarks ? lane.kind THEN
            lane.first_level := bookmarks -> lane.kind -> 0;
            lane.first_turn := bookmarks -> lane.kind -> 1;
            lanes[number] := lane;
        END IF;

        SELECT count(*) INTO free FROM (
            SELECT FROM rules.within_reach(lane.kind, lane.first_level, lane.first_turn),
                rules.reserved(group_name, head_rank, head_turn, elsewhere)
            WHERE reserved = 0 OR reserved < (SELECT * FROM rules.group_room(group_name, most))
            LIMIT lane.room
        ) AS found;
        CONTINUE WHEN free = lane.room;

        SELECT jsonb_build_array((head_rank + 1) >> 1, head_turn) INTO last
        FROM rules.within_reach(lane.kind, lane.first_level, lane.first_turn)
        OFFSET {PASSED_AT_ONCE} - 1;
        CONTINUE WHEN NOT FOUND;

        slots := least(slots, free);
        has_more := true;
        IF free = 0 THEN
            bookmarks := coalesce(bookmarks, '{}') || jsonb_build_object(lane.kind, last);
        END IF;
    END LOOP;
    bookmarks := CASE WHEN slots = 0 THEN bookmarks END;
END $$;

-- `places` has each chosen task's place in the claim, by its sequence number.
CREATE FUNCTION rules.take_turns(
    me text, lanes rules.open_lane[], slots integer, process_slots integer, now bigint,
    INOUT bookmarks jsonb, OUT chosen tid[], OUT places jsonb, OUT was_cut_short boolean
) LANGUAGE plpgsql AS $$
DECLARE
    most integer := (SELECT group_limit FROM sluicegate.store);
    has_limits boolean := most IS NOT NULL OR EXISTS (SELECT FROM sluicegate.limits WHERE is_group);
    elsewhere jsonb := CASE WHEN has_limits THEN rules.kinds_elsewhere(me, lanes, now) END;
    sizes integer[];
    first_over bigint;
    is_over_budget boolean;
    is_one_round boolean;
    passed record;
    has_more boolean := false;
BEGIN
    IF elsewhere IS NULL THEN
        bookmarks := NULL;
    ELSE
        passed := rules.pass_reserved(lanes, slots, bookmarks, most, elsewhere);
        lanes := passed.lanes;
        slots := passed.slots;
        bookmarks := passed.bookmarks;
        has_more := passed.has_more;
        IF slots = 0 THEN
            SELECT '{}', true INTO chosen, was_cut_short;
            RETURN;
        END IF;
    END IF;

    -- Among many groups, the first task of each lane fills the claim, and nothing has to be counted.
    IF elsewhere IS NULL AND NOT EXISTS (
        SELECT FROM unnest(lanes) WHERE room < slots OR process OR head_seq IS NOT NULL
    ) THEN
        SELECT array_agg(ctid ORDER BY place) FILTER (WHERE place <= slots),
            jsonb_object_agg(seq, place),
            count(DISTINCT its_group) > slots AND min(level) = max(level)
                AND sum(size) <= {BYTE_BUDGET}
        INTO chosen, places, is_one_round FROM (
            SELECT named.*,
                row_number() OVER (ORDER BY level, head_turn ROWS UNBOUNDED PRECEDING) AS place
            FROM unnest(lanes) AS lane, LATERAL (
                SELECT group_name AS its_group, kind AS its_kind, head_rank, head_seq, head_turn,
                    (head_rank + 1) >> 1 AS level
                FROM sluicegate.group_lanes
                WHERE kind = lane.kind AND head_rank IS NOT NULL AND NOT is_held
                    AND ((head_rank + 1) >> 1, head_turn) >= (first_level, first_turn)
                ORDER BY level, head_turn LIMIT slots + 1
            ) AS named ORDER BY level, head_turn LIMIT slots + 1
        ) AS line, LATERAL (
            SELECT ctid, seq, size FROM sluicegate.live
            WHERE node IS NULL AND blockers = 0 AND group_name = its_group AND kind = its_kind
                AND (rank, seq) >= (head_rank, head_seq)
            ORDER BY rank, seq LIMIT 1
        ) AS head;
        was_cut_short := false;
        IF is_one_round THEN
            RETURN;
        END IF;
    END IF;

    WITH line AS (
        -- One group more than the slots is kept, as the head of a kind's lane may be out of date.
        SELECT named.group_name AS its_group,
            min(ARRAY[(named.head_rank + 1) >> 1, head_turn]) AS first,
            min(reserved) AS reserved, array_agg(ROW(
                kind, process, room, named.turn, named.turns,
                rules.spans(named.head_rank, named.head_seq, named.spans)
            )::rules.named_lane) AS its_lanes
        FROM unnest(lanes) AS lane, LATERAL ((
            SELECT group_name, turn, turns, head_turn, head_rank, head_seq, spans, reserved
            FROM rules.within_reach(lane.kind, first_level, first_turn),
                rules.reserved(group_name, head_rank, head_turn, elsewhere)
            WHERE reserved = 0 OR reserved < (SELECT * FROM rules.group_room(group_name, most))
            LIMIT room + (room = slots)::integer
        ) UNION ALL
            SELECT '', lane.turn, lane.turns, rules.turn_at(lane.head_rank, lane.turns, lane.turn),
                lane.head_rank, lane.head_seq, lane.spans, 0
            WHERE lane.head_seq IS NOT NULL
        ) AS named
        GROUP BY named.group_name ORDER BY first LIMIT slots + 1
    ), shares AS MATERIALIZED (
        -- A group's `share` is the most tasks that this claim may take from it. One more is read,
        -- to show whether the share cut the claim short, unless the first round is sure to fill the
        -- claim.
        SELECT its_group, its_lanes, least(group_room, guess) AS share,
            least(group_room, guess + (rivals <= slots)::integer) AS most_read
        FROM (
            SELECT *, count(*) OVER (ORDER BY first[1]) AS rivals,
                CASE WHEN has_limits THEN (SELECT room FROM rules.group_room(its_group, most)) END
                    - reserved AS group_room
            FROM line
        ) AS ranked, CAST(
            CASE WHEN rivals > slots THEN 1 ELSE 5 * slots / (4 * rivals) + 1 END AS integer
        ) AS guess
    ), rounds AS (
        SELECT ready.*, kind, process, room, share, (rank + 1) >> 1 AS level,
            rules.turn_at(rank, turns, lane.turn) AS turn,
            row_number() OVER (
                PARTITION BY its_group
                ORDER BY (rank + 1) >> 1, rules.turn_at(rank, turns, lane.turn), rank, seq
                ROWS UNBOUNDED PRECEDING
            ) AS number_in_group,
            row_number() OVER (
                PARTITION BY its_group, (rank + 1) >> 1
                ORDER BY rules.turn_at(rank, turns, lane.turn), rank, seq ROWS UNBOUNDED PRECEDING
            ) AS round
        FROM shares, unnest(its_lanes) AS lane,
            rules.ready(nullif(its_group, ''), kind, spans, least(room, most_read)) AS ready
        ORDER BY level, round, turn LIMIT slots
    ), placed AS (
        SELECT *, row_number() OVER so_far AS place,
            count(*) FILTER (WHERE process) OVER so_far AS processes
        FROM rounds WINDOW so_far AS (ORDER BY level, round, turn ROWS UNBOUNDED PRECEDING)
    )
    SELECT coalesce(array_agg(tid ORDER BY place), '{}'), array_agg(size ORDER BY place),
        jsonb_object_agg(seq, place), sum(size) > {BYTE_BUDGET},
        min(place)
            FILTER (WHERE number_in_group > share OR number > room OR processes > process_slots)
    INTO chosen, sizes, places, is_over_budget, first_over FROM (
        SELECT *, row_number() OVER (PARTITION BY kind ORDER BY place ROWS UNBOUNDED PRECEDING)
            AS number
        FROM placed
    ) AS counted;

    was_cut_short := has_more OR first_over IS NOT NULL OR is_over_budget IS TRUE;
    IF is_over_budget THEN
        chosen := rules.within_budget(chosen, sizes);
    END IF;
    IF first_over IS NOT NULL THEN
        chosen := chosen[:first_over - 1];
    END IF;
END $$;
