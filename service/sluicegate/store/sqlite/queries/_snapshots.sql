-- Follows a query that names some tasks as `wanted`. The newest come within the byte budget.
SELECT fits, seq, id, kind, state, blockers, waits_for, priority, key, attempt, cleanup,
    progress, error, accepted_at, run_at, started_at, ended_at, size, is_named, meta,
    iif(fits AND :payloads = 'all', note, NULL), iif(fits AND :payloads = 'all', input, NULL),
    iif(fits AND :payloads <> 'none', result, NULL),
    parent, is_undo, wait_reason, wait_detail, undo, chunks, group_name,
    iif(fits AND :payloads = 'all', first_input, NULL), first_is_named, restarts
FROM (
    SELECT seq, :payloads = 'none' OR sum(size) OVER (ORDER BY seq DESC) - size < {BYTE_BUDGET}
        AS fits
    FROM wanted CROSS JOIN snapshots USING (seq)
) CROSS JOIN snapshots USING (seq)
