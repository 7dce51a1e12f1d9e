CREATE FUNCTION rules.hold_task(given jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    is_new boolean;
    since bigint;
BEGIN
    SELECT coalesce(held_claim, -1) < claim - 1, held_at INTO is_new, since FROM sluicegate.live
    WHERE seq = task AND claim = (given -> 'claim')::integer AND blockers & {TIME} > 0;
    IF FOUND THEN
        since := CASE WHEN is_new THEN now ELSE since END;
        -- The wait is as long as the task has been held so far, so each one doubles the total.
        UPDATE sluicegate.live SET held_claim = claim, held_at = since, timed_at = now,
            wait_detail = given ->> 'detail',
            run_at = now + greatest({SHORTEST_HOLD}, least(now - since, {LONGEST_HOLD}))
        WHERE seq = task;
    END IF;
    RETURN is_new IS TRUE;
END $$;

CREATE FUNCTION rules.hold(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(array(
        SELECT rules.hold_task(value, now) FROM jsonb_array_elements(body -> 'holds')
    ));
END $$;

-- Makes some held tasks due now, as this node's code may fit them. A node does that once for each.
CREATE FUNCTION rules.try_holds(me text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    after bigint := (SELECT tried_holds_to FROM sluicegate.nodes WHERE id = me);
    up_to bigint := (
        SELECT max(held_at) FROM (
            SELECT held_at FROM sluicegate.live WHERE held_claim = claim AND held_at > after
            ORDER BY held_at LIMIT {ADVANCED_AT_ONCE}
        ) AS oldest
    );
BEGIN
    IF up_to IS NOT NULL THEN
        UPDATE sluicegate.live SET run_at = now
        WHERE held_claim = claim AND held_at > after AND held_at <= up_to AND blockers & {TIME} > 0
            AND (SELECT true FROM sluicegate.node_kinds WHERE kind = live.kind AND node = me);
        UPDATE sluicegate.nodes SET tried_holds_to = up_to WHERE id = me;
    END IF;
END $$;
