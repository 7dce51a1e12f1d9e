-- The next children of one record that are not dropped, oldest first and within the byte budget.
-- A child that has restarted is known by its first input.
CREATE FUNCTION rules.child_inputs(task bigint, of_record text, first bigint, most integer)
RETURNS TABLE (
    seq bigint, id text, kind text, input text, is_named boolean, ending text,
    has_failed_undo boolean
) LANGUAGE plpgsql STABLE {PLANNER} AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT seq, id, kind, input, is_named,
        (SELECT state FROM sluicegate.endings WHERE seq = summed.seq),
        (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = seq) IS NOT NULL
    FROM (
        SELECT *, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
            SELECT seq, id, kind, coalesce(first_input, input) AS input,
                coalesce(first_is_named, is_named) AS is_named, coalesce(
                (SELECT size FROM sluicegate.live WHERE seq = tasks.seq),
                (SELECT size FROM sluicegate.endings WHERE seq = tasks.seq)
            ) AS size
            FROM sluicegate.tasks
            WHERE parent = task AND record = of_record AND NOT is_dropped AND -seq <= -first
                AND -seq >= -(
                    SELECT last_child FROM sluicegate.records
                    WHERE (seq, name, number) = (task, of_record, 0)
                )
            ORDER BY -seq DESC LIMIT most
        ) AS child
    ) AS summed WHERE bytes_before < {BYTE_BUDGET};
END $$;
