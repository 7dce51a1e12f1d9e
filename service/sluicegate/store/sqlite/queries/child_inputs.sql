-- The next children of one record that are not dropped, oldest first and within the byte budget.
-- A child that has restarted is known by its first input.
SELECT seq, id, kind, coalesce(first_input, input), coalesce(first_is_named, is_named), state,
    EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = seq)
FROM (
    SELECT seq, state, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
        SELECT seq, endings.state, coalesce(live.size, endings.size) AS size
        FROM tasks LEFT JOIN live USING (seq) LEFT JOIN endings USING (seq)
        WHERE tasks.parent = :task AND record = :of_record AND NOT is_dropped
            AND seq BETWEEN :first AND (
                SELECT last_child FROM records WHERE (seq, name, number) = (:task, :of_record, 0)
            )
        ORDER BY seq LIMIT :most
    )
) CROSS JOIN tasks USING (seq) WHERE bytes_before < {BYTE_BUDGET}
