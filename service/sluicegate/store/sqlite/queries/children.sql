-- The next ended children of one record, oldest first and within the byte budget.
SELECT seq, id, kind, state, result FROM (
    SELECT seq, id, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
        SELECT seq, id, size FROM tasks CROSS JOIN endings USING (seq)
        WHERE parent = :task AND record = :of_record AND seq BETWEEN :first AND (
            SELECT last_child FROM records WHERE (seq, name, number) = (:task, :of_record, 0)
        )
        ORDER BY seq LIMIT :most
    )
) CROSS JOIN endings USING (seq) WHERE bytes_before < {BYTE_BUDGET}
