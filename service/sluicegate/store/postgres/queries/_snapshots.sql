-- The newest of the tasks come within the byte budget. The others have no payloads.
CREATE FUNCTION rules.snapshots_of(seqs bigint[], payloads text) RETURNS SETOF rules.snapshots
LANGUAGE sql STABLE AS $$
    SELECT in_budget, seq, id, kind, state, blockers, waits_for, priority, key, attempt,
        cleanup, progress, error, accepted_at, run_at, started_at, ended_at, size, is_named, meta,
        CASE WHEN in_budget AND payloads = 'all' THEN note END,
        CASE WHEN in_budget AND payloads = 'all' THEN input END,
        CASE WHEN in_budget AND payloads <> 'none' THEN result END,
        parent, is_undo, wait_reason, wait_detail, undo, chunks, group_name,
        CASE WHEN in_budget AND payloads = 'all' THEN first_input END, first_is_named, restarts
    FROM (
        SELECT *, payloads = 'none' OR sum(size) OVER (ORDER BY seq DESC) - size < {BYTE_BUDGET}
            AS in_budget
        FROM rules.snapshots WHERE seq = ANY (seqs)
    ) AS found
$$;
