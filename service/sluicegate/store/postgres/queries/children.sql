-- The next ended children of one record, oldest first and within the byte budget.
CREATE FUNCTION rules.children(task bigint, of_record text, first bigint, most integer)
RETURNS TABLE (seq bigint, id text, kind text, state text, result text)
LANGUAGE plpgsql STABLE {PLANNER} AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT seq, id, kind, state, result FROM (
        SELECT *, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
            SELECT tasks.seq, id, tasks.kind, state, result, size
            FROM sluicegate.tasks JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq])
            WHERE parent = task AND record = of_record AND -tasks.seq <= -first
                AND -tasks.seq >= -(
                    SELECT last_child FROM sluicegate.records
                    WHERE (seq, name, number) = (task, of_record, 0)
                )
            ORDER BY -tasks.seq DESC LIMIT most
        ) AS child
    ) AS summed WHERE bytes_before < {BYTE_BUDGET};
END $$;
