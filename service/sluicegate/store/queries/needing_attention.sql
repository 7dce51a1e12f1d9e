-- Paused schedules come last, so that they cannot crowd out one that is stuck.
QUERY (recent bigint, most integer, now bigint DEFAULT rules.clock())
RETURNS (is_group boolean, is_paused boolean, name text) AS
SELECT * FROM (
    SELECT false, is_paused, name FROM sluicegate.schedules
    WHERE is_paused OR held_by IS NOT NULL OR skipped_at >= :now - :recent
        OR origin <> 'set' AND (
            SELECT 1 FROM sluicegate.declarers WHERE name = schedules.name
                AND (SELECT expires_at FROM sluicegate.nodes WHERE id = node) >= :now LIMIT 1
        ) IS NULL
    ORDER BY is_paused, name LIMIT :most
) AS stuck
UNION ALL SELECT * FROM (
    SELECT is_group, is_paused, name FROM sluicegate.limits WHERE is_group = true AND is_paused
    ORDER BY name LIMIT :most
) AS paused
