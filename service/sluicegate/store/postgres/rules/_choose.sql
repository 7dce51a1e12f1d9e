-- A lane that a claim may take from, with how many tasks it may give.
CREATE TYPE rules.open_lane AS (
    kind text, process boolean, room integer, head_rank integer, head_seq bigint
);

-- The first ready tasks of the open lanes, by rank and then by age. With a `reach`, it looks only
-- that many sequence numbers past the first head, so it may find too few.
CREATE FUNCTION rules.choose(
    lanes rules.open_lane[], slots integer, process_slots integer, reach integer,
    OUT chosen bigint[], OUT was_cut_short boolean
) LANGUAGE plpgsql AS $$
DECLARE
    first rules.open_lane := lanes[1];
BEGIN
    SELECT coalesce(array_agg(seq) FILTER (WHERE bytes_before < {BYTE_BUDGET}), '{}'),
        coalesce(sum(size) > {BYTE_BUDGET}, false)
    INTO chosen, was_cut_short FROM (
        SELECT seq, size, sum(size) OVER in_order - size AS bytes_before FROM (
            SELECT ready.*, process, count(*) FILTER (WHERE process) OVER in_order AS processes
            FROM unnest(lanes) AS lane, LATERAL ((
                SELECT rank, seq, size FROM sluicegate.live
                WHERE reach IS NULL AND node IS NULL AND blockers = 0 AND kind = lane.kind
                    AND (rank, seq) >= (lane.head_rank, lane.head_seq)
                ORDER BY rank, seq LIMIT room
            ) UNION ALL (
                SELECT rank, seq, size FROM sluicegate.live
                WHERE node IS NULL AND blockers = 0 AND kind = lane.kind AND rank = first.head_rank
                    -- The row keeps the planner from reading the range through the primary key.
                    AND (rank, seq) >= (lane.head_rank, lane.head_seq)
                    AND seq <= first.head_seq + reach AND reach IS NOT NULL
                ORDER BY rank, seq LIMIT room
            )) AS ready
            WHERE reach IS NULL
                OR (head_rank = first.head_rank AND head_seq <= first.head_seq + reach)
            WINDOW in_order AS (ORDER BY rank, seq ROWS UNBOUNDED PRECEDING)
        ) AS candidates
        WHERE NOT process OR processes <= process_slots
        WINDOW in_order AS (ORDER BY rank, seq ROWS UNBOUNDED PRECEDING)
        ORDER BY rank, seq LIMIT slots
    ) AS firsts;
END $$;
