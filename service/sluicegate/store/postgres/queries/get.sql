CREATE FUNCTION rules.get(ids text[], payloads text) RETURNS SETOF rules.snapshots
LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    seqs bigint[] := array(SELECT seq FROM sluicegate.tasks WHERE id = ANY (ids));
BEGIN
    RETURN QUERY SELECT * FROM rules.snapshots_of(seqs, payloads);
END $$;
