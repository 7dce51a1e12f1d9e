-- A lane's ready tasks are indexed by rank and then by age. Behind an open snapshot, each rank's part
-- of the index begins with the entries of all the tasks that have run, so a scan must not run on from
-- one rank into the next. A lane therefore keeps a *span* for each rank of which it has a ready task:
-- `[rank, first seq, last rank]`. With too many ranks, it keeps one span that reaches to the end.
--
-- `spans` is NULL while the lane has only the rank of its head, which is the usual case.

CREATE FUNCTION rules.spans(head_rank bigint, head_seq bigint, spans bigint[]) RETURNS bigint[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(spans, CASE WHEN head_rank IS NOT NULL THEN ARRAY[[head_rank, head_seq, head_rank]] END)
$$;

-- The value for a lane's `spans` that covers all of these, which may be in any order and overlap.
CREATE FUNCTION rules.merged(spans bigint[]) RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT CASE
            WHEN count(*) > 2 * {KEPT_TURNS} OR bool_or(last > rank)
                THEN ARRAY[[min(rank), min(seq), {LAST_SEQ}]]
            WHEN count(*) > 1 THEN array_agg(ARRAY[rank, seq, rank] ORDER BY rank)
        END FROM (
            SELECT spans[n][1] AS rank, min(spans[n][2]) AS seq, max(spans[n][3]) AS last
            FROM generate_subscripts(spans, 1) AS n GROUP BY 1
        ) AS by_rank
    );
END $$;

-- A lane's `spans` once some more tasks are ready, which have a head and spans of their own.
CREATE FUNCTION rules.joined(
    rank bigint, seq bigint, spans bigint[], new_rank bigint, new_seq bigint, new_spans bigint[]
) RETURNS bigint[] LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN new_rank <> rank OR new_rank IS NOT NULL AND coalesce(spans, new_spans) IS NOT NULL
        THEN rules.merged(rules.spans(rank, seq, spans) || rules.spans(new_rank, new_seq, new_spans))
        ELSE spans END
$$;

-- The first ready tasks in one span of a lane. The group is NULL for a kind's own lane.
CREATE FUNCTION rules.ready_in_span(
    its_group text, its_kind text, from_rank bigint, from_seq bigint, last_rank bigint, most bigint
) RETURNS TABLE (tid tid, rank bigint, seq bigint, size integer) LANGUAGE sql STABLE AS $$
    (
        SELECT ctid, rank, seq, size FROM sluicegate.live
        WHERE its_group IS NOT NULL AND node IS NULL AND blockers = 0 AND group_name = its_group
            AND kind = its_kind AND (rank, seq) >= (from_rank, from_seq) AND rank <= last_rank
        ORDER BY rank, seq LIMIT most
    ) UNION ALL (
        SELECT ctid, rank, seq, size FROM sluicegate.live
        WHERE its_group IS NULL AND node IS NULL AND blockers = 0 AND group_name IS NULL
            AND kind = its_kind AND (rank, seq) >= (from_rank, from_seq) AND rank <= last_rank
        ORDER BY rank, seq LIMIT most
    )
$$;

-- The first ready tasks of a lane, in order.
CREATE FUNCTION rules.ready(its_group text, its_kind text, spans bigint[], most bigint)
RETURNS TABLE (tid tid, rank bigint, seq bigint, size integer) LANGUAGE sql STABLE AS $$
    SELECT ready.* FROM generate_subscripts(spans, 1) AS n,
        rules.ready_in_span(its_group, its_kind, spans[n][1], spans[n][2], spans[n][3], most) AS ready
    LIMIT most
$$;

CREATE FUNCTION rules.head_of_spans(
    its_group text, its_kind text, old bigint[], OUT head_rank bigint, OUT head_seq bigint,
    OUT spans bigint[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT array_agg(ARRAY[rank, seq, old[n][3]] ORDER BY n) INTO spans
    FROM generate_subscripts(old, 1) AS n,
        rules.ready_in_span(its_group, its_kind, old[n][1], old[n][2], old[n][3], 1);
    head_rank := spans[1][1];
    head_seq := spans[1][2];
    spans := nullif(spans, ARRAY[[head_rank, head_seq, head_rank]]);
END $$;

-- A lane's head and `spans`, brought up to date after tasks have left it.
CREATE FUNCTION rules.head_of(
    its_group text, its_kind text, old_rank bigint, old_seq bigint, old_spans bigint[]
) RETURNS TABLE (rank bigint, seq bigint, spans bigint[]) LANGUAGE sql STABLE AS $$
    SELECT rank, seq, NULL::bigint[]
    FROM rules.ready_in_span(its_group, its_kind, old_rank, old_seq, old_rank, 1)
    WHERE old_spans IS NULL
    UNION ALL SELECT * FROM rules.head_of_spans(its_group, its_kind, old_spans)
    WHERE old_spans IS NOT NULL
$$;
