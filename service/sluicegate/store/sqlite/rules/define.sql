CREATE TEMP TABLE schedule_verdicts (verdict);
CREATE TEMP VIEW schedule_is_stored AS
SELECT verdict = 'stored' AS is_stored FROM schedule_verdicts ORDER BY rowid DESC LIMIT 1;
CREATE TEMP VIEW define_one (
    node, most, name, version, timing, catch_up, kind, group_name, is_named, input, origin, now,
    start, priority
) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER define_one INSTEAD OF INSERT ON define_one BEGIN
    INSERT INTO schedule_verdicts SELECT CASE
        WHEN new.origin = 'declared' AND NOT EXISTS (SELECT 1 FROM nodes WHERE id = new.node)
            THEN 'not_a_node'
        WHEN stored.origin = 'declared' AND (new.origin = 'set' OR new.version <> stored.version)
            THEN 'declared'
        WHEN stored.name IS NULL AND new.origin = 'set' AND store.schedules >= new.most THEN 'too_many'
        ELSE 'stored'
    END FROM store LEFT JOIN schedules AS stored ON stored.name = new.name;

    UPDATE store SET schedules = schedules + 1
    WHERE (SELECT is_stored FROM schedule_is_stored)
        AND NOT EXISTS (SELECT 1 FROM schedules WHERE name = new.name);

    -- New times apply from `start`, and never to a time that the old ones have settled.
    -- A tick that the old times missed during a deploy is owed, so the new ones apply from then.
    UPDATE schedules SET timing = new.timing, begins_at = new.now, next_at = NULL, held_by = NULL,
        settled_at = max(settled_at, iif(
            new.origin = 'declared' AND next_at <= new.now AND new.catch_up = {UNTIL_NEXT_TICK},
            next_at - 1, new.start
        ))
    WHERE name = new.name AND timing <> new.timing AND (SELECT is_stored FROM schedule_is_stored);

    INSERT INTO schedules (name, version, origin, timing, catch_up, settled_at, due_at, kind,
        group_name, is_named, input, begins_at, priority)
    SELECT new.name, new.version, new.origin, new.timing, new.catch_up, new.start, new.start,
        new.kind, new.group_name, new.is_named, new.input, new.now, new.priority
    FROM schedule_is_stored WHERE is_stored
    ON CONFLICT (name) DO UPDATE SET version = new.version, origin = new.origin,
        catch_up = new.catch_up, due_at = iif(version = new.version, due_at, settled_at),
        kind = new.kind, group_name = new.group_name, is_named = new.is_named, input = new.input,
        priority = new.priority
    WHERE version <> new.version OR origin <> new.origin;

    INSERT INTO declarers (name, node) SELECT new.name, new.node FROM schedule_is_stored
    WHERE is_stored AND new.origin = 'declared' ON CONFLICT DO NOTHING;
END;

CREATE TEMP TRIGGER define INSTEAD OF INSERT ON define_command BEGIN
    INSERT INTO undeclare SELECT id FROM nodes WHERE expires_at < new.now;

    INSERT INTO define_one
    SELECT new.node, (SELECT json_extract(new.body, '$.most')), json_extract(value, '$.name'),
        json_extract(value, '$.version'), json_extract(value, '$.timing'),
        json_extract(value, '$.catch_up'), json_extract(value, '$.draft.kind'),
        json_extract(value, '$.group'), json_extract(value, '$.draft.is_named') IS 1,
        json_extract(value, '$.draft.input'),
        iif(json_extract(value, '$.is_declared'), 'declared', 'set'), new.now,
        new.now - json_extract(value, '$.is_declared')
            * coalesce(nullif(json_extract(value, '$.catch_up'), {UNTIL_NEXT_TICK}), 0),
        json_extract(value, '$.priority')
    FROM (SELECT value FROM json_each(new.body, '$.schedules') LIMIT -1 OFFSET 0);

    INSERT INTO results SELECT json_group_array(verdict) FROM schedule_verdicts;
    DELETE FROM schedule_verdicts;
END;
