-- Paused schedules come last, so that they cannot crowd out one that is stuck.
SELECT json_object(
    'schedules', json((SELECT json_group_array(name) FROM (
        SELECT name FROM schedules
        WHERE is_paused OR held_by IS NOT NULL OR skipped_at >= :now - :recent
            OR origin <> 'set' AND NOT EXISTS (
                SELECT 1 FROM declarers CROSS JOIN nodes ON nodes.id = node
                WHERE declarers.name = schedules.name AND expires_at >= :now
            )
        ORDER BY is_paused, name LIMIT :most
    ))),
    'paused_groups', json((SELECT json_group_array(name) FROM (
        SELECT name FROM limits WHERE is_group = 1 AND is_paused ORDER BY name LIMIT :most
    )))
)
