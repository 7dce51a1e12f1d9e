-- Counts a claim's tasks in their groups, and sends those groups to the back of the line.
--
-- A lane keeps its turn if it had a task to give and the claim had no room for its kind. Otherwise
-- a group that is busy with one kind would never come first for another that is scarce.
CREATE TEMP TABLE kinds_with_room (kind TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TABLE served (group_name TEXT, kind TEXT, tasks, place, PRIMARY KEY (group_name, kind))
    WITHOUT ROWID;

CREATE TEMP VIEW end_turns (now, slots, process_slots) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER end_turns INSTEAD OF INSERT ON end_turns WHEN new.slots IS NOT NULL BEGIN
    INSERT INTO kinds_with_room SELECT kind FROM open_lanes WHERE room = new.slots OR (
        room > (SELECT count(*) FROM chosen WHERE kind = open_lanes.kind)
        AND (NOT process OR new.process_slots > (SELECT total(process) FROM chosen))
    );

    INSERT INTO served SELECT group_name, kind, 1, rank FROM chosen WHERE group_name IS NOT NULL
    ON CONFLICT DO UPDATE SET tasks = tasks + 1, place = excluded.place;

    UPDATE group_lanes SET
        turn = (SELECT turns FROM store)
            + (SELECT max(+place) FROM served WHERE group_name = group_lanes.group_name),
        (queued, capacity_used, running) = (
            SELECT queued - total(served.tasks), capacity_used - total(served.tasks),
                running + total(served.tasks)
            FROM served WHERE (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        ),
        head_rank = (
            SELECT min(rank) FROM live INDEXED BY live_ready_in_group
            WHERE node IS NULL AND blockers = 0
                AND (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        )
    WHERE group_name IN (SELECT group_name FROM served) AND (
        +kind IN kinds_with_room OR head_rank IS NULL OR EXISTS (
            SELECT 1 FROM served WHERE (group_name, kind) = (group_lanes.group_name, group_lanes.kind)
        )
    );

    INSERT INTO count_starts SELECT ' ' || name, sum(tasks), new.now, period
    FROM served CROSS JOIN limits ON is_group = 1 AND name = group_name
    WHERE period IS NOT NULL GROUP BY name;

    INSERT INTO hold_group SELECT DISTINCT group_name FROM served
    WHERE (SELECT group_limit FROM store) IS NOT NULL
        OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1 AND name = group_name);

    UPDATE lanes
    SET turn = (SELECT turns + max(rank) FROM store, chosen WHERE group_name IS NULL)
    WHERE EXISTS (SELECT 1 FROM chosen WHERE group_name IS NULL) AND (
        kind IN kinds_with_room OR kind IN (SELECT kind FROM chosen WHERE group_name IS NULL)
        OR NOT EXISTS (
            SELECT 1 FROM live INDEXED BY live_ready
            WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = lanes.kind
        )
    );

    UPDATE store SET turns = turns + (SELECT count(*) FROM chosen);
    DELETE FROM kinds_with_room;
    DELETE FROM served;
END;
