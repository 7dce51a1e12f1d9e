-- Counts a claim's tasks in their groups, and sends those groups to the back of the line at the
-- priorities of those tasks.
--
-- A lane keeps its turns if it had a task to give and the claim had no room for its kind. Otherwise
-- a group that is busy with one kind would never come first for another that is scarce.
CREATE TEMP TABLE kinds_with_room (kind TEXT PRIMARY KEY) WITHOUT ROWID;
-- '' names the tasks with no group.
CREATE TEMP TABLE served (group_name TEXT PRIMARY KEY, new_turns, tasks) WITHOUT ROWID;
CREATE TEMP TABLE served_lanes (group_name TEXT, kind TEXT, tasks, PRIMARY KEY (group_name, kind))
    WITHOUT ROWID;

CREATE TEMP VIEW end_turns (now, slots, process_slots) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER end_turns INSTEAD OF INSERT ON end_turns WHEN new.slots IS NOT NULL BEGIN
    INSERT INTO kinds_with_room SELECT kind FROM open_lanes WHERE room = new.slots OR (
        room > (SELECT count(*) FROM chosen WHERE kind = open_lanes.kind)
        AND (NOT process OR new.process_slots > (SELECT total(process) FROM chosen))
    );

    INSERT INTO served_lanes SELECT coalesce(group_name, ''), kind, 1 FROM chosen WHERE true
    ON CONFLICT DO UPDATE SET tasks = tasks + 1;

    INSERT INTO served SELECT coalesce(chosen.group_name, ''),
        '{"' || ((live.rank + 1) >> 1) || '":' || ((SELECT turns FROM store) + chosen.rank) || '}', 1
    FROM chosen CROSS JOIN live USING (seq) WHERE true
    ON CONFLICT DO UPDATE SET new_turns = json_patch(new_turns, excluded.new_turns), tasks = tasks + 1;

    UPDATE group_lanes SET
        turns = json_patch(
            iif(length(turns) - length(replace(turns, ':', '')) < {KEPT_TURNS}, turns, '{}'),
            (SELECT new_turns FROM served WHERE group_name = group_lanes.group_name)
        ),
        (queued, capacity_used, running) = (
            SELECT queued - total(its.tasks), capacity_used - total(its.tasks),
                running + total(its.tasks)
            FROM served_lanes AS its
            WHERE (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        ),
        head_rank = (
            SELECT min(rank) FROM live INDEXED BY live_ready_in_group
            WHERE node IS NULL AND blockers = 0
                AND (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        )
    WHERE group_name IN (SELECT group_name FROM served) AND (
        +kind IN kinds_with_room OR head_rank IS NULL OR EXISTS (
            SELECT 1 FROM served_lanes
            WHERE (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        )
    );

    UPDATE lanes SET turns = json_patch(
        iif(length(turns) - length(replace(turns, ':', '')) < {KEPT_TURNS}, turns, '{}'),
        (SELECT new_turns FROM served WHERE group_name = '')
    )
    WHERE EXISTS (SELECT 1 FROM served WHERE group_name = '') AND (
        kind IN kinds_with_room OR kind IN (SELECT kind FROM served_lanes WHERE group_name = '')
        OR NOT EXISTS (
            SELECT 1 FROM live INDEXED BY live_ready
            WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = lanes.kind
        )
    );

    INSERT INTO count_in_groups VALUES (new.now);
    UPDATE store SET turns = turns + coalesce((SELECT max(rank) FROM chosen), 0);
    DELETE FROM kinds_with_room;
    DELETE FROM served;
    DELETE FROM served_lanes;
END;

CREATE TEMP VIEW count_in_groups (now) AS SELECT NULL;

CREATE TEMP TRIGGER count_in_groups INSTEAD OF INSERT ON count_in_groups
WHEN (SELECT group_limit FROM store) IS NOT NULL OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1)
BEGIN
    INSERT INTO count_starts SELECT ' ' || name, tasks, new.now, period
    FROM served CROSS JOIN limits ON is_group = 1 AND name = group_name WHERE period IS NOT NULL;

    INSERT INTO hold_group SELECT group_name FROM served
    WHERE (SELECT group_limit FROM store) IS NOT NULL
        OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1 AND name = group_name);
END;

-- A task that was claimed ahead and is given back has not used its group's turn. So its lane goes to
-- the front of the line, where turns are negative. The first of `runs` goes first.
CREATE TEMP VIEW return_turns (runs) AS SELECT NULL;

CREATE TEMP TRIGGER return_turns INSTEAD OF INSERT ON return_turns
WHEN EXISTS (SELECT 1 FROM group_lanes) BEGIN
    UPDATE store SET turns = turns + json_array_length(new.runs);

    INSERT INTO return_turn SELECT group_name, kind, (rank + 1) >> 1, min(given.key)
    FROM json_each(new.runs) AS given CROSS JOIN live ON seq = json_extract(value, '$.seq')
    WHERE claim = json_extract(value, '$.claim') AND is_ahead AND state = 'Running'
        AND json_extract(value, '$.outcome') IS NULL AND NOT json_extract(value, '$.delay')
        AND group_name IS NOT NULL
    GROUP BY 1, 2, 3;
END;

CREATE TEMP VIEW return_turn (group_name, kind, level, place) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER return_turn INSTEAD OF INSERT ON return_turn BEGIN
    UPDATE group_lanes
    SET turns = json_set(turns, '$.' || new.level, new.place - (SELECT turns FROM store))
    WHERE (group_name, kind) = (new.group_name, new.kind);
END;
