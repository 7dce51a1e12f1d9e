CREATE FUNCTION rules.define_one(me text, given jsonb, most bigint, now bigint) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    is_declared boolean := given -> 'is_declared';
    its_origin text := CASE WHEN is_declared THEN 'declared' ELSE 'set' END;
    own_catch_up bigint := nullif((given -> 'catch_up')::bigint, {UNTIL_NEXT_TICK});
    start bigint := now - CASE WHEN is_declared THEN coalesce(own_catch_up, 0) ELSE 0 END;
    stored record;
BEGIN
    SELECT name, origin, version, timing INTO stored FROM sluicegate.schedules
    WHERE name = given ->> 'name';

    IF is_declared AND NOT EXISTS (SELECT FROM sluicegate.nodes WHERE id = me) THEN
        RETURN 'not_a_node';
    ELSIF stored.origin = 'declared' AND (NOT is_declared OR stored.version <> given ->> 'version')
    THEN
        RETURN 'declared';
    ELSIF stored.name IS NULL THEN
        UPDATE sluicegate.store SET schedules = schedules + 1 WHERE is_declared OR schedules < most;
        IF NOT FOUND THEN
            RETURN 'too_many';
        END IF;
    ELSIF stored.timing <> given ->> 'timing' THEN
        -- New times apply from `start`, and never to a time that the old ones have settled.
        -- A tick that the old times missed during a deploy is owed, so the new ones apply from then.
        UPDATE sluicegate.schedules SET timing = given ->> 'timing', begins_at = now,
            next_at = NULL, held_by = NULL, settled_at = greatest(settled_at, CASE
                WHEN is_declared AND next_at <= now AND own_catch_up IS NULL THEN next_at - 1
                ELSE start
            END)
        WHERE name = stored.name;
    END IF;

    INSERT INTO sluicegate.schedules AS was (name, version, origin, timing, catch_up, settled_at,
        due_at, kind, group_name, is_named, input, begins_at, priority)
    VALUES (
        given ->> 'name', given ->> 'version', its_origin, given ->> 'timing',
        (given -> 'catch_up')::bigint, start, start, given #>> '{draft,kind}', given ->> 'group',
        given #> '{draft,is_named}' IS NOT DISTINCT FROM 'true', given #>> '{draft,input}', now,
        (given -> 'priority')::integer
    )
    ON CONFLICT (name) DO UPDATE SET version = excluded.version, origin = its_origin,
        catch_up = excluded.catch_up,
        due_at = CASE was.version WHEN excluded.version THEN was.due_at ELSE was.settled_at END,
        kind = excluded.kind, group_name = excluded.group_name, is_named = excluded.is_named,
        input = excluded.input, priority = excluded.priority
    WHERE was.version <> excluded.version OR was.origin <> its_origin;

    IF is_declared THEN
        INSERT INTO sluicegate.declarers (name, node) VALUES (given ->> 'name', me)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN 'stored';
END $$;

CREATE FUNCTION rules.define(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    most bigint := body -> 'most';
BEGIN
    PERFORM rules.undeclare(id) FROM sluicegate.nodes WHERE expires_at < now;
    RETURN to_json(array(
        SELECT rules.define_one(me, value, most, now) FROM jsonb_array_elements(body -> 'schedules')
    ));
END $$;
