WITH wanted AS (
    SELECT seq FROM tasks LEFT JOIN live USING (seq) LEFT JOIN endings USING (seq)
    WHERE tasks.parent = (SELECT seq FROM tasks WHERE id = :of_parent) AND seq < :before
        AND tasks.kind = coalesce(:of_kind, tasks.kind)
        AND (:of_state IS NULL OR :of_state = coalesce({SHOWN_STATE}, endings.state))
    ORDER BY seq DESC LIMIT :most
)
