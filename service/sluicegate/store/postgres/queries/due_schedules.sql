CREATE FUNCTION rules.due_schedules(me text, most integer, with_held boolean) RETURNS json
LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    now bigint := rules.clock();
BEGIN
    RETURN (
        WITH mine AS NOT MATERIALIZED (
            SELECT name, due_at, held_by, tried_at, json_build_object({SCHEDULE_FIELDS}) AS document
            FROM sluicegate.schedules WHERE {IS_TICKING} AND (
                origin = 'set'
                OR (SELECT true FROM sluicegate.declarers WHERE name = schedules.name AND node = me)
            )
        )
        SELECT json_build_object(
            'now', now,
            'due', array(
                SELECT document FROM mine WHERE due_at <= now ORDER BY due_at, name LIMIT most
            ),
            'held', array(
                SELECT document FROM mine
                WHERE with_held AND held_by IS NOT NULL AND due_at + 0 > now AND (
                    SELECT holder FROM rules.key_queue('{SCHEDULE_KEY}' || name)
                ) IS NULL
                ORDER BY tried_at, name LIMIT most
            ),
            'are_held', coalesce(
                (SELECT 1 FROM mine WHERE held_by IS NOT NULL ORDER BY tried_at LIMIT 1), 0
            ),
            'due_at', (
                SELECT due_at FROM sluicegate.schedules WHERE {IS_TICKING} AND due_at > now
                ORDER BY due_at LIMIT 1
            )
        )
    );
END $$;
