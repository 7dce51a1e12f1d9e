-- Paused schedules come last, so that they cannot crowd out one that is stuck.
QUERY (recent bigint, overdue bigint, most integer, now bigint DEFAULT rules.clock())
RETURNS (name text) AS
SELECT name FROM sluicegate.schedules
WHERE is_paused OR held_by IS NOT NULL OR skipped_at >= :now - :recent OR due_at < :now - :overdue
    OR kind NOT IN (
        SELECT kind FROM sluicegate.node_kinds WHERE (
            SELECT concurrency > 0 AND seen_at + timeout >= :now FROM sluicegate.nodes WHERE id = node
        )
    )
    OR origin <> 'set' AND (
        SELECT 1 FROM sluicegate.declarers WHERE name = schedules.name
            AND (SELECT expires_at FROM sluicegate.nodes WHERE id = node) >= :now LIMIT 1
    ) IS NULL
ORDER BY is_paused, name LIMIT :most
