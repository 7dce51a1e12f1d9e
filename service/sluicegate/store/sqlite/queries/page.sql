WITH wanted AS (
    SELECT seq FROM (
        SELECT seq FROM live
        WHERE node IS NULL AND {SHOWN_STATE} = coalesce(:of_state, {SHOWN_STATE})
            AND kind = coalesce(:of_kind, kind) AND seq < :before
        ORDER BY seq DESC
        -- No index lists these tasks, so the search ends as soon as it has them all.
        LIMIT min(:most, (
            SELECT total(iif(state = 'Queued', tasks, waiting)) FROM counts
            WHERE kind = coalesce(:of_kind, kind) AND state = coalesce(:of_state, state)
        ))
    )
    UNION ALL
    SELECT seq FROM live INDEXED BY live_by_node
    WHERE node IS NOT NULL AND state = coalesce(:of_state, state)
        AND kind = coalesce(:of_kind, kind) AND seq < :before
    UNION ALL
    -- The newest few of each state and kind are merged, so no filter scans the endings.
    SELECT newest.seq FROM (SELECT * FROM counts LIMIT -1) AS counts CROSS JOIN endings AS newest
    WHERE counts.state = coalesce(:of_state, counts.state) AND tasks > 0
        AND counts.kind = coalesce(:of_kind, counts.kind)
        AND newest.seq IN (
            SELECT seq FROM endings INDEXED BY endings_by_state
            WHERE state = counts.state AND kind = counts.kind AND seq < :before
            ORDER BY seq DESC LIMIT :most
        )
    ORDER BY seq DESC LIMIT :most
)
