-- A lane that a claim may take from, with how many tasks it may give.
CREATE TYPE rules.open_lane AS (
    kind text, process boolean, room integer, head_rank bigint, head_seq bigint, turn bigint,
    turns jsonb, has_groups boolean, first_level bigint, first_turn bigint, spans bigint[]
);

-- The first `slots` ready tasks of these lanes, or NULL if they are not all within a short range of
-- sequence numbers after the first lane's head. In a backlog of many kinds they usually are, and
-- one scan then stands in for a seek in each lane.
CREATE FUNCTION rules.choose_near(lanes rules.open_lane[], slots integer) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    first rules.open_lane := lanes[1];
    kinds jsonb := (SELECT jsonb_object_agg(kind, true) FROM unnest(lanes));
    near tid[] := array(
        SELECT ctid FROM sluicegate.live
        WHERE seq BETWEEN first.head_seq AND first.head_seq + {REACH} * slots
            AND (node IS NULL AND blockers = 0 AND rank = first.head_rank) IS TRUE
            AND (group_name IS NULL) IS TRUE AND kinds ? kind
        ORDER BY seq LIMIT slots
    );
BEGIN
    RETURN CASE WHEN cardinality(near) = slots THEN near END;
END $$;

-- The first ready tasks among `near` and in the lanes, by rank and then by age. When a group has a
-- task to give, `take_turns` chooses instead.
CREATE FUNCTION rules.choose(
    near tid[], lanes rules.open_lane[], slots integer, process_slots integer,
    OUT chosen tid[], OUT was_cut_short boolean
) LANGUAGE plpgsql AS $$
DECLARE
    sizes integer[];
BEGIN
    SELECT coalesce(array_agg(tid), '{}'), array_agg(size), (sum(size) > {BYTE_BUDGET}) IS TRUE
    INTO chosen, sizes, was_cut_short FROM (
        SELECT tid, size FROM (
            SELECT ready.*, process, count(*) FILTER (WHERE process)
                OVER (ORDER BY rank, seq ROWS UNBOUNDED PRECEDING) AS processes
            FROM unnest(lanes) AS lane,
                rules.ready(NULL, kind, rules.spans(head_rank, head_seq, spans), room) AS ready
            UNION ALL
            SELECT ctid, rank, seq, size, false, 0 FROM sluicegate.live WHERE ctid = ANY (near)
        ) AS candidates
        WHERE NOT process OR processes <= process_slots ORDER BY rank, seq LIMIT slots
    ) AS firsts;

    IF was_cut_short THEN
        chosen := rules.within_budget(chosen, sizes);
    END IF;
END $$;

-- Cuts the chosen tasks off where their payloads pass the byte budget. The first always stays.
CREATE FUNCTION rules.within_budget(chosen tid[], sizes integer[]) RETURNS tid[] LANGUAGE sql AS $$
    SELECT chosen[:count(*)] FROM (
        SELECT sum(size) OVER (ORDER BY place) - size AS bytes_before
        FROM unnest(sizes) WITH ORDINALITY AS each (size, place)
    ) AS summed WHERE bytes_before < {BYTE_BUDGET}
$$;
