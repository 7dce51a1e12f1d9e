CREATE FUNCTION rules.peek(me text, slots integer, process_slots integer)
RETURNS TABLE (has_work boolean, next_at bigint) LANGUAGE plpgsql STABLE {PLANNER} AS $$
BEGIN
    RETURN QUERY SELECT
        EXISTS (SELECT FROM rules.cancelling WHERE node = me)
        OR EXISTS (
            SELECT FROM rules.allowances WHERE node = me AND (head_seq IS NOT NULL OR has_groups)
                AND least(slots, limit_room, rate_room, CASE WHEN process THEN process_slots END) > 0
        )
        OR EXISTS (
            SELECT FROM rules.claimable_suspects
            WHERE node = me AND least(slots, CASE WHEN process THEN process_slots END) > 0
        ),
        (SELECT due_at FROM rules.next_due_for WHERE node = me);
END $$;
