CREATE FUNCTION rules.amend_one(its_name text, action text, now bigint) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    its_origin text := (SELECT origin FROM sluicegate.schedules WHERE name = its_name);
BEGIN
    IF its_origin IS NULL THEN
        RETURN 'unknown';
    ELSIF action = 'pause' THEN
        UPDATE sluicegate.schedules SET is_paused = true WHERE name = its_name;
    ELSIF action = 'resume' THEN
        UPDATE sluicegate.schedules SET is_paused = false, settled_at = greatest(settled_at, now),
            next_at = NULL, due_at = now, held_by = NULL
        WHERE name = its_name AND is_paused;
    ELSIF its_origin = 'declared' THEN
        RETURN 'declared';
    ELSE
        DELETE FROM sluicegate.schedules WHERE name = its_name;
        UPDATE sluicegate.store SET schedules = schedules - 1;
    END IF;
    RETURN 'done';
END $$;

CREATE FUNCTION rules.amend(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.undeclare(id) FROM sluicegate.nodes WHERE expires_at < now;
    RETURN to_json(array(
        SELECT rules.amend_one(value ->> 'name', value ->> 'action', now)
        FROM jsonb_array_elements(body -> 'amendments')
    ));
END $$;
