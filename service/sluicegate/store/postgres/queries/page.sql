CREATE FUNCTION rules.page(of_state text, of_kind text, before bigint, most integer, payloads text)
RETURNS SETOF rules.snapshots LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    seqs bigint[] := array((
        SELECT seq FROM sluicegate.live
        WHERE NOT {IS_CLAIMED} AND (of_state IS NULL OR of_state = {SHOWN_STATE})
            AND blockers & {STAGED} = 0 AND kind = coalesce(of_kind, kind) AND seq < before
        ORDER BY seq DESC
        -- No index lists these tasks, so the search ends as soon as it has them all.
        LIMIT least(most, (
            SELECT coalesce(sum(CASE state WHEN 'Queued' THEN tasks ELSE waiting END), 0)
            FROM rules.counts
            WHERE kind = coalesce(of_kind, kind) AND state = coalesce(of_state, state)
        ))
    )
    UNION ALL
    SELECT seq FROM (
        SELECT seq, kind, state FROM sluicegate.live WHERE node IS NOT NULL OFFSET 0
    ) AS taken
    WHERE state = coalesce(of_state, state) AND kind = coalesce(of_kind, kind) AND seq < before
    UNION ALL
    -- The newest few of each state and kind are merged, so no filter scans the endings.
    SELECT seq FROM rules.counts AS counts, LATERAL (
        SELECT seq FROM sluicegate.endings
        WHERE (state, kind) = (counts.state, counts.kind) AND -seq > -before
        ORDER BY -seq LIMIT most
    ) AS newest
    WHERE state = coalesce(of_state, state) AND kind = coalesce(of_kind, kind) AND tasks > 0
    ORDER BY seq DESC LIMIT most);
BEGIN
    RETURN QUERY SELECT * FROM rules.snapshots_of(seqs, payloads);
END $$;
