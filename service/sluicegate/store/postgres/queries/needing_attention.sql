-- Paused schedules come last, so that they cannot crowd out one that is stuck.
CREATE FUNCTION rules.needing_attention(recent bigint, most integer) RETURNS json
LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    now bigint := rules.clock();
BEGIN
    RETURN json_build_object(
        'schedules', array(
            SELECT name FROM sluicegate.schedules
            WHERE is_paused OR held_by IS NOT NULL OR skipped_at >= now - recent
                OR origin <> 'set' AND (
                    SELECT true FROM sluicegate.declarers WHERE name = schedules.name
                        AND (SELECT expires_at FROM sluicegate.nodes WHERE id = node) >= now LIMIT 1
                ) IS NULL
            ORDER BY is_paused, name LIMIT most
        ),
        'paused_groups', array(
            SELECT name FROM sluicegate.limits WHERE is_group AND is_paused ORDER BY name LIMIT most
        )
    );
END $$;
