-- A task that a claim took, and its place in that claim.
CREATE TYPE rules.served AS (group_name text COLLATE "C", kind text, level bigint, place integer);

-- A group's lane that has a ready task.
CREATE TYPE rules.opened AS (kind text, rank bigint, turn bigint);

CREATE FUNCTION rules.count_turns(turns jsonb) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM jsonb_object_keys(turns));
END $$;

-- Adds to a lane's turns, or replaces them once it has too many. Checking their size first is
-- cheaper than counting them, and rules out most lanes.
CREATE FUNCTION rules.with_turns(turns jsonb, new_turns jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN pg_column_size(turns) > 4 * {KEPT_TURNS} AND rules.count_turns(turns) >= {KEPT_TURNS}
        THEN new_turns ELSE turns || new_turns
    END
$$;

-- Counts a claim's tasks in their groups, and sends those groups to the back of the line at the
-- priorities of those tasks.
--
-- A lane keeps its turns if it had a task to give and the claim had no room for its kind. Otherwise
-- a group that is busy with one kind would never come first for another that is scarce.
CREATE FUNCTION rules.end_turns(
    served rules.served[], lanes rules.open_lane[], slots integer, process_slots integer, now bigint
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    places integer := (SELECT max(place) FROM unnest(served));
    last_turn bigint;
    has_limits boolean;
    kinds_with_room text[];
    plain_turns jsonb;
    plain_kinds text[];
    opened rules.opened[];
BEGIN
    UPDATE sluicegate.store SET turns = turns + places
    RETURNING turns - places,
        group_limit IS NOT NULL OR EXISTS (SELECT FROM sluicegate.limits WHERE is_group)
    INTO last_turn, has_limits;

    WITH taken AS (
        SELECT kind, process, room,
            (SELECT count(*) FROM unnest(served) AS each WHERE each.kind = lane.kind) AS tasks
        FROM unnest(lanes) AS lane WHERE room < slots OR process
    )
    SELECT array(SELECT kind FROM unnest(lanes) WHERE room = slots UNION ALL SELECT kind FROM taken
        WHERE room > tasks
            AND (NOT process OR process_slots > (SELECT sum(tasks) FROM taken WHERE process))
    ), jsonb_object_agg(level, last_turn + place ORDER BY place), array_agg(kind)
    INTO kinds_with_room, plain_turns, plain_kinds FROM unnest(served) WHERE group_name IS NULL;

    WITH changed AS (
        UPDATE sluicegate.group_lanes AS lane SET turns = rules.with_turns(turns, new_turns),
            (queued, capacity_used, running) = (
                SELECT queued - taken, capacity_used - taken, running + taken FROM (
                    SELECT cardinality(array_positions(its_kinds, lane.kind)) AS taken OFFSET 0
                ) AS its
            ),
            (head_rank, head_seq, spans) = (
                SELECT * FROM rules.head_of(group_name, lane.kind, head_rank, head_seq, lane.spans)
            )
        FROM (
            SELECT group_name AS its_group, array_agg(kind) AS its_kinds,
                jsonb_object_agg(level, last_turn + place) AS new_turns  -- The last of a level wins.
            FROM (SELECT * FROM unnest(served) ORDER BY group_name, place) AS in_order
            GROUP BY group_name
        ) AS groups
        WHERE group_name = ANY (ARRAY[its_group])
            AND (head_rank IS NULL OR kind || '' = ANY (its_kinds || kinds_with_room))
        RETURNING kind, head_rank, head_turn, turn
    )
    -- A lane that has forgotten its turns is back at its first, which a search may have passed.
    SELECT array_agg(ROW(kind, head_rank, head_turn)::rules.opened) INTO opened
    FROM changed WHERE head_rank IS NOT NULL AND head_turn = turn;
    PERFORM rules.open(opened);

    IF plain_turns IS NOT NULL THEN
        UPDATE sluicegate.lanes SET turns = rules.with_turns(turns, plain_turns)
        WHERE kind || '' = ANY (plain_kinds || kinds_with_room) OR (
            SELECT seq FROM rules.ready(NULL, kind, rules.spans(head_rank, head_seq, spans), 1)
        ) IS NULL;
    END IF;

    IF has_limits THEN
        INSERT INTO sluicegate.starts (kind, first, last, counted_at, frees_at)
        SELECT ' ' || name, before + 1, before + tasks, now, now + period
        FROM (SELECT group_name, count(*) AS tasks FROM unnest(served) GROUP BY 1) AS groups
            JOIN sluicegate.limits ON is_group AND name = ANY (ARRAY[group_name]),
            coalesce((
                SELECT last FROM sluicegate.starts WHERE kind = ' ' || name
                ORDER BY first DESC LIMIT 1
            ), 0) AS before
        WHERE period IS NOT NULL;

        PERFORM rules.hold_groups(array_agg(group_name)) FROM unnest(served) WHERE group_name IS NOT NULL;
    END IF;

    UPDATE sluicegate.lanes AS lane SET (first_level, first_turn) = (
        SELECT (head_rank + 1) >> 1, head_turn FROM sluicegate.group_lanes
        WHERE kind = lane.kind AND head_rank IS NOT NULL AND NOT is_held
            AND ((head_rank + 1) >> 1, head_turn) >= (first_level, first_turn)
        ORDER BY (head_rank + 1) >> 1, head_turn LIMIT 1
    ) WHERE kind = ANY (array(SELECT kind FROM unnest(served) WHERE group_name IS NOT NULL));
END $$;
