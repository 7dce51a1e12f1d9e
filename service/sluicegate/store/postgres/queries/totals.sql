-- The order lets the planner use the index, as it may not scan a table.
CREATE FUNCTION rules.totals()
RETURNS TABLE (metric text, kind text, label text, bucket text, events bigint, micros bigint)
LANGUAGE sql STABLE {PLANNER} AS $$
    SELECT metric, kind, label, bucket, events, micros FROM sluicegate.totals ORDER BY 1, 2, 3, 4
$$;
