-- One step of a search, as `search.py` describes it. Only the branches of the named source run.
-- The row has the number of candidates, the lowest of them, and those that match.
WITH RECURSIVE asked AS MATERIALIZED (SELECT {FILTER_COLUMNS} FROM (SELECT :filter AS filter)),
fitting AS MATERIALIZED (
    SELECT counts.kind, counts.state, roots IS TRUE OR action IS NOT NULL AS roots,
        asked.waiting AS reason
    FROM asked CROSS JOIN counts WHERE :source = 'counts' AND {COUNT_FITS}
),
-- Each kind that may have ready tasks, and what they wait for unless their group holds them back.
ready AS MATERIALIZED (
    SELECT kind, roots, reason, coalesce(
        (SELECT 'paused' FROM limits WHERE is_group = 0 AND name = fitting.kind AND is_paused),
        (SELECT max(kind_waits.reason) FROM kind_waits WHERE kind = fitting.kind), 'node'
    ) AS kind_reason
    FROM fitting WHERE state = 'Queued'
),
-- Within a rank, `live_ready` is in the order of sequence numbers. A child's rank is odd.
ranks (kind, roots, rank) AS (
    SELECT kind, roots, -1e18 FROM ready WHERE kind_reason = coalesce(reason, kind_reason)
    UNION ALL
    SELECT kind, roots, (
        SELECT min(rank) FROM live INDEXED BY live_ready
        WHERE node IS NULL AND blockers = 0 AND group_name IS NULL
            AND kind = ranks.kind AND rank > ranks.rank
    ) FROM ranks WHERE rank IS NOT NULL
),
subtree (seq) AS (
    SELECT tree FROM asked WHERE :source = 'tree'
    UNION ALL
    SELECT tasks.seq FROM subtree CROSS JOIN tasks INDEXED BY tasks_by_parent
    WHERE parent = subtree.seq AND tasks.seq < :before
),
candidates AS MATERIALIZED (SELECT DISTINCT seq FROM (
    SELECT * FROM (
        SELECT seq FROM tasks WHERE :source = 'tasks' AND seq > :after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM live WHERE :source = 'live' AND seq > :live_after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM json_each(:filter, '$.ids') AS given CROSS JOIN tasks ON tasks.id = value
        WHERE :source = 'ids' AND +seq > :after AND +seq < :before
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM tasks INDEXED BY tasks_by_parent
        WHERE :source = 'parent' AND seq > :after AND seq < :before
            AND parent = (SELECT seq FROM tasks WHERE id = (SELECT parent FROM asked))
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM subtree WHERE :source = 'tree' AND seq > :after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM tasks INDEXED BY tasks_by_key
        WHERE :source = 'key' AND seq > :after AND seq < :before
            AND key IS NOT NULL AND ltrim(key) = (SELECT key FROM asked)
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM tasks INDEXED BY tasks_by_group
        WHERE :source = 'group' AND seq > :after AND seq < :before
            AND group_name = (SELECT "group" FROM asked)
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM live INDEXED BY live_by_error
        WHERE :source = 'error' AND seq > :live_after AND seq < :before
            AND error IS NOT NULL AND json_extract(error, '$.type') = (SELECT error FROM asked)
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM endings INDEXED BY endings_by_error
        WHERE :source = 'error' AND seq > :after AND seq < :before
            AND error IS NOT NULL AND json_extract(error, '$.type') = (SELECT error FROM asked)
        ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        -- Here and below, the newest tend to come first, which spares the sort most of its work.
        SELECT seq FROM (
            SELECT seq FROM tasks INDEXED BY tasks_by_id
            WHERE :source = 'id_prefix' AND seq > :after AND seq < :before
                AND id >= (SELECT id_prefix FROM asked)
                AND id < (SELECT id_prefix || CAST(x'ff' AS TEXT) FROM asked)
            ORDER BY id DESC LIMIT -1
        ) ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM (
            SELECT * FROM (
                SELECT seq FROM endings INDEXED BY endings_by_time
                WHERE :source = 'time' AND NOT is_child AND seq > :after AND seq < :before
                    AND ended_at >= (SELECT coalesce(since, 0) FROM asked)
                    AND ended_at < (SELECT coalesce(until, 1e18) FROM asked)
                ORDER BY ended_at DESC LIMIT -1
            ) UNION ALL SELECT * FROM (
                SELECT seq FROM endings INDEXED BY child_endings_by_time
                WHERE :source = 'time' AND is_child AND seq > :after AND seq < :before
                    AND ended_at >= (SELECT coalesce(since, 0) FROM asked)
                    AND ended_at < (SELECT coalesce(until, 1e18) FROM asked)
                ORDER BY ended_at DESC LIMIT -1
            )
        ) ORDER BY seq DESC LIMIT :most
    ) UNION ALL SELECT * FROM (
        SELECT seq FROM live WHERE :source = 'time' AND seq > :live_after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    )
    -- The rest is the source `counts`: the ended, held, claimed and ready tasks of each kind and
    -- state that fits.
    UNION ALL
    SELECT newest.seq FROM fitting CROSS JOIN (VALUES (0), (1)) AS child CROSS JOIN endings AS newest
    WHERE reason IS NULL AND NOT (roots AND child.column1) AND newest.seq IN (
        SELECT seq FROM endings INDEXED BY endings_by_state
        WHERE state = fitting.state AND kind = fitting.kind AND is_child = child.column1
            AND seq > :after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    )
    UNION ALL
    SELECT newest.seq FROM fitting
        CROSS JOIN ({UNCLAIMED_STATES}) AS states ON states.column1 = fitting.state
        CROSS JOIN ({HOLDS}) AS hold CROSS JOIN live AS newest
    WHERE (reason IS NULL OR hold.column1 IN (reason, ''))
        AND NOT (roots AND states.column2 LIKE '%Child') AND newest.seq IN (
            SELECT seq FROM live INDEXED BY live_waiting
            WHERE {IS_HELD} AND kind = fitting.kind AND state = states.column2
                AND {HOLD} = hold.column1 AND seq > :live_after AND seq < :before
            ORDER BY seq DESC LIMIT :most
        )
    UNION ALL
    SELECT seq FROM live INDEXED BY live_by_node
    WHERE :source = 'counts' AND node IS NOT NULL AND seq > :live_after AND seq < :before
        AND (+kind, +state) IN (SELECT kind, state FROM fitting)
        AND (has_journal OR (SELECT waiting FROM asked) IS NULL)
    UNION ALL
    SELECT newest.seq FROM ranks CROSS JOIN live AS newest
    WHERE NOT (roots AND ranks.rank & 1) AND newest.seq IN (
        SELECT seq FROM live INDEXED BY live_ready
        WHERE node IS NULL AND blockers = 0 AND group_name IS NULL
            AND kind = ranks.kind AND rank = ranks.rank AND seq > :live_after AND seq < :before
        ORDER BY seq DESC LIMIT :most
    )
    UNION ALL
    SELECT newest.seq FROM asked CROSS JOIN group_lanes AS lane
        CROSS JOIN ready ON ready.kind = lane.kind
        CROSS JOIN live AS newest INDEXED BY live_ready_in_group
    WHERE EXISTS (SELECT 1 FROM ready) AND lane.head_rank IS NOT NULL
        AND lane.group_name = coalesce(asked."group", lane.group_name)
        AND (asked.waiting IS NULL OR asked.waiting = CASE
            WHEN kind_reason = 'paused' OR NOT is_held THEN kind_reason
            WHEN (SELECT is_paused FROM limits WHERE is_group = 1 AND name = lane.group_name)
                THEN 'paused'
            ELSE 'group'
        END)
        AND node IS NULL AND blockers = 0 AND newest.group_name = lane.group_name
        AND newest.kind = lane.kind AND +newest.seq > :live_after AND +newest.seq < :before
        AND NOT (ready.roots AND rank & 1)
) ORDER BY seq DESC LIMIT :most)
SELECT count(*), min(seq), (
    SELECT json_group_array(seq) FROM asked CROSS JOIN candidates CROSS JOIN findable AS task
        USING (seq)
    WHERE {MATCHES}
) FROM candidates
