-- The ended, held, claimed and ready tasks of each kind and state that fits.
CREATE FUNCTION rules.candidates_by_counts(
    asked rules.filter, after bigint, live_after bigint, before bigint, most integer
) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    roots boolean := asked.roots IS TRUE OR asked.action IS NOT NULL;
BEGIN
    RETURN array(
        WITH RECURSIVE fitting AS MATERIALIZED (
            SELECT kind, state FROM rules.counts AS counts WHERE {COUNT_FITS}
        ), ready AS MATERIALIZED (
            -- What a kind's ready tasks wait for, unless their group holds them back.
            SELECT kind, coalesce(
                (SELECT 'paused' FROM sluicegate.limits
                    WHERE is_group = false AND name = fitting.kind AND is_paused),
                (SELECT max(reason) FROM rules.kind_waits WHERE kind = fitting.kind), 'node'
            ) AS kind_reason
            FROM fitting WHERE state = 'Queued'
        ), ranks (kind, rank) AS (
            -- Within a rank, `live_ready` is in the order of sequence numbers. A child's is odd.
            SELECT kind, -1e18::bigint FROM ready
            WHERE kind_reason = coalesce(asked.waiting, kind_reason)
            UNION ALL
            SELECT kind, (
                SELECT rank FROM sluicegate.live
                WHERE node IS NULL AND blockers = 0 AND group_name IS NULL
                    AND kind = ranks.kind AND rank > ranks.rank
                ORDER BY rank LIMIT 1
            ) FROM ranks WHERE rank IS NOT NULL
        )
        SELECT seq FROM fitting, (VALUES (false), (true)) AS child, LATERAL (
            SELECT seq FROM sluicegate.endings
            WHERE (state, kind, is_child) = (fitting.state, fitting.kind, child.column1)
                AND -seq > -before AND -seq < -after
                AND asked.waiting IS NULL AND NOT (roots AND child.column1)
            ORDER BY -seq LIMIT most
        ) AS newest
        UNION
        SELECT seq FROM fitting JOIN ({UNCLAIMED_STATES}) AS states ON states.column1 = state,
            ({HOLDS}) AS hold, LATERAL (
                SELECT seq FROM sluicegate.live
                WHERE {IS_HELD} AND kind = fitting.kind AND state = states.column2
                    AND {HOLD} = hold.column1 AND -seq > -before AND -seq < -live_after
                    AND (asked.waiting IS NULL OR hold.column1 IN (asked.waiting, ''))
                    AND NOT (roots AND states.column2 LIKE '%Child')
                ORDER BY -seq LIMIT most
            ) AS newest
        UNION
        SELECT seq FROM (
            SELECT seq, kind, state, has_journal FROM sluicegate.live WHERE node IS NOT NULL OFFSET 0
        ) AS claimed
        WHERE (asked.waiting IS NULL OR has_journal) AND seq > live_after AND seq < before
            AND ((kind, state) IN (SELECT * FROM fitting)) IS TRUE
        UNION
        SELECT seq FROM ranks, LATERAL (
            -- With "rank =", the planner could walk the primary key instead.
            SELECT seq FROM sluicegate.live
            WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = ranks.kind
                AND rank >= ranks.rank AND (rank, seq) < (ranks.rank, before)
                AND NOT (roots AND ranks.rank & 1 = 1)
            ORDER BY rank DESC, seq DESC LIMIT most
        ) AS newest WHERE seq > live_after
        UNION
        (SELECT seq FROM (
            SELECT group_name, kind FROM (
                SELECT *, (SELECT kind_reason FROM ready WHERE kind = group_lanes.kind)
                FROM sluicegate.group_lanes WHERE EXISTS (SELECT FROM ready) OFFSET 0
            ) AS lane
            WHERE kind_reason IS NOT NULL AND lane.head_rank IS NOT NULL
                AND lane.group_name = coalesce(asked."group", lane.group_name)
                AND (asked.waiting IS NULL OR asked.waiting = CASE
                    WHEN kind_reason = 'paused' OR NOT is_held THEN kind_reason
                    WHEN (SELECT is_paused FROM sluicegate.limits
                        WHERE is_group = true AND name = lane.group_name) THEN 'paused'
                    ELSE 'group'
                END)
            OFFSET 0
        ) AS lane, LATERAL (
            SELECT seq, rank FROM sluicegate.live
            WHERE node IS NULL AND blockers = 0 AND (group_name, kind) = (lane.group_name, lane.kind)
            ORDER BY rank DESC, seq DESC OFFSET 0
        ) AS in_lane
        WHERE seq > live_after AND seq < before AND NOT (roots AND rank & 1 = 1)
        ORDER BY seq DESC LIMIT most)
        ORDER BY seq DESC LIMIT most
    );
END $$;

-- One step of a search, as `search.py` describes it. It answers the number of candidates, the
-- lowest of them, and those that match. Where a source sorts, the newest tend to come first, which
-- spares the sort most of its work.
CREATE FUNCTION rules.find(
    filter jsonb, source text, after bigint, live_after bigint, before bigint, most integer,
    OUT candidates integer, OUT lowest bigint, OUT matches json
) LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    asked rules.filter := jsonb_populate_record(NULL::rules.filter, filter);
    since bigint := coalesce(asked.since, 0);
    until bigint := coalesce(asked.until, 1e18);
    seqs bigint[];
BEGIN
    CASE source
    WHEN 'tasks' THEN seqs := array(
        SELECT seq FROM sluicegate.tasks WHERE seq > after AND seq < before
        ORDER BY seq DESC LIMIT most
    );
    WHEN 'live' THEN seqs := array(
        SELECT seq FROM sluicegate.live WHERE seq > live_after AND seq < before
        ORDER BY seq DESC LIMIT most
    );
    WHEN 'ids' THEN seqs := array(
        SELECT seq FROM (SELECT seq FROM sluicegate.tasks WHERE id = ANY (asked.ids) OFFSET 0) named
        WHERE seq > after AND seq < before ORDER BY seq DESC LIMIT most
    );
    WHEN 'parent' THEN seqs := array(
        SELECT seq FROM sluicegate.tasks
        WHERE parent = (SELECT seq FROM sluicegate.tasks WHERE id = asked.parent)
            AND -seq > -before AND -seq < -after
        ORDER BY -seq LIMIT most
    );
    WHEN 'tree' THEN seqs := array(
        WITH RECURSIVE subtree (seq) AS (
            SELECT asked.tree
            UNION ALL
            SELECT child.seq FROM subtree, LATERAL (
                SELECT seq FROM sluicegate.tasks WHERE parent = subtree.seq AND -seq > -before OFFSET 0
            ) AS child
        )
        SELECT seq FROM subtree WHERE seq > after AND seq < before ORDER BY seq DESC LIMIT most
    );
    WHEN 'key' THEN seqs := array(
        SELECT seq FROM sluicegate.tasks
        WHERE key IS NOT NULL AND ltrim(key) = asked.key AND -seq > -before AND -seq < -after
        ORDER BY -seq LIMIT most
    );
    WHEN 'group' THEN seqs := array(
        SELECT seq FROM sluicegate.tasks
        WHERE group_name = asked."group" AND -seq > -before AND -seq < -after
        ORDER BY -seq LIMIT most
    );
    WHEN 'error' THEN seqs := array((
        SELECT seq FROM sluicegate.live
        WHERE error IS NOT NULL
            AND sluicegate.error_key(sluicegate.error_type(error)) = sluicegate.error_key(asked.error)
            AND -seq > -before AND -seq < -live_after
        ORDER BY -seq LIMIT most
    ) UNION ALL (
        SELECT seq FROM sluicegate.endings
        WHERE error IS NOT NULL AND error_type = sluicegate.error_key(asked.error)
            AND -seq > -before AND -seq < -after
        ORDER BY -seq LIMIT most
    ) ORDER BY seq DESC LIMIT most);
    WHEN 'id_prefix' THEN seqs := array(
        SELECT seq FROM (
            -- No id is so long that it could go on after this bound.
            SELECT seq FROM sluicegate.tasks
            WHERE id >= asked.id_prefix AND id < asked.id_prefix || repeat(chr(1114111), 200)
            ORDER BY id DESC OFFSET 0
        ) AS named
        WHERE seq > after AND seq < before ORDER BY seq DESC LIMIT most
    );
    WHEN 'time' THEN seqs := array((
        SELECT seq FROM sluicegate.live WHERE seq > live_after AND seq < before
        ORDER BY seq DESC LIMIT most
    ) UNION ALL SELECT seq FROM ((
        SELECT seq FROM sluicegate.endings WHERE NOT is_child AND ended_at >= since AND ended_at < until
        ORDER BY ended_at DESC OFFSET 0
    ) UNION ALL (
        SELECT seq FROM sluicegate.endings WHERE is_child AND ended_at >= since AND ended_at < until
        ORDER BY ended_at DESC OFFSET 0
    )) AS ended WHERE seq > after AND seq < before
    ORDER BY seq DESC LIMIT most);
    WHEN 'counts' THEN seqs := rules.candidates_by_counts(asked, after, live_after, before, most);
    END CASE;

    candidates := cardinality(seqs);
    lowest := seqs[candidates];
    matches := to_json(rules.matching(asked, seqs));
END $$;
