-- A field that a change leaves out stays as it is.
CREATE TEMP TABLE steered (limits);
CREATE TEMP VIEW change_limits (now, is_group, name, starts_name, given) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER change_limits INSTEAD OF INSERT ON change_limits BEGIN
    INSERT OR IGNORE INTO limits (is_group, name) VALUES (new.is_group, new.name);

    UPDATE limits SET (is_paused, max_running, max_starts, period, capacity) = (
        SELECT json_extract(merged, '$.is_paused'), json_extract(merged, '$.max_running'),
            json_extract(merged, '$.max_starts'), json_extract(merged, '$.period'),
            json_extract(merged, '$.capacity')
        FROM (SELECT json_patch(json_object(
            'is_paused', is_paused, 'max_running', max_running, 'max_starts', max_starts,
            'period', period, 'capacity', capacity
        ), new.given) AS merged)
    ) WHERE (is_group, name) = (new.is_group, new.name);

    INSERT INTO steered
    SELECT json_array(is_group, name, is_paused, max_running, max_starts, period, capacity)
    FROM limits WHERE (is_group, name) = (new.is_group, new.name);

    -- Starts that were counted under a longer period must not delay tasks under the new rate.
    UPDATE starts SET frees_at = min(frees_at, new.now + coalesce(
        json_extract(new.given, '$.period'),
        (SELECT max(period) FROM node_kinds WHERE kind = new.starts_name), 0
    )) WHERE kind = new.starts_name AND json_type(new.given, '$.period') IS NOT NULL;

    DELETE FROM limits WHERE (is_group, name) = (new.is_group, new.name) AND NOT is_paused
        AND coalesce(max_running, max_starts, capacity) IS NULL;

    INSERT INTO hold_group SELECT new.name WHERE new.is_group;
END;

CREATE TEMP TRIGGER steer INSTEAD OF INSERT ON steer_command BEGIN
    INSERT INTO change_limits SELECT new.now, is_group, name, iif(is_group, ' ', '') || name, value
    FROM (
        SELECT value, json_extract(value, '$.is_group') AS is_group,
            json_extract(value, '$.name') AS name
        FROM json_each(new.body, '$.changes')
    );

    INSERT INTO results SELECT json_group_array(json(limits)) FROM steered;
    DELETE FROM steered;
END;
