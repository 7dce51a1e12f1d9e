CREATE FUNCTION rules.page_of_children(
    of_parent text, of_state text, of_kind text, before bigint, most integer, payloads text
) RETURNS SETOF rules.snapshots LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    seqs bigint[] := array(
        SELECT seq FROM sluicegate.tasks
        WHERE parent = (SELECT seq FROM sluicegate.tasks WHERE id = of_parent) AND -seq > -before
            AND kind = coalesce(of_kind, kind) AND (of_state IS NULL OR of_state = coalesce(
                (SELECT {SHOWN_STATE} FROM sluicegate.live WHERE seq = tasks.seq),
                (SELECT state FROM sluicegate.endings WHERE seq = tasks.seq)
            ))
        ORDER BY -seq LIMIT most
    );
BEGIN
    RETURN QUERY SELECT * FROM rules.snapshots_of(seqs, payloads);
END $$;
