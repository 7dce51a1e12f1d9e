-- Updates the counts and head of a group's lane. A lane exists only while it has a task, so idle
-- groups are forgotten. `instr` stands in for IN, where a list of three would make a temporary
-- table for each call.
CREATE TEMP TRIGGER move_in_group INSTEAD OF INSERT ON move WHEN new.group_name IS NOT NULL BEGIN
    INSERT INTO change_lane VALUES (new.group_name, new.kind, new.rank,
        new.tasks * ((instr('Succeeded Failed Cancelled', new.source) IS NOT 0)
            - (instr('Succeeded Failed Cancelled', new.target) IS NOT 0)),
        new.tasks * ((new.target IN {QUEUED} IS 1) - (new.source IN {QUEUED} IS 1)),
        new.tasks * ((new.target IN {CLAIMED} IS 1) - (new.source IN {CLAIMED} IS 1)),
        new.tasks * ((new.target IN {IN_CAPACITY} IS 1) - (new.source IN {IN_CAPACITY} IS 1))
    );
END;

CREATE TEMP VIEW change_lane (group_name, kind, rank, tasks, queued, running, capacity_used) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER change_lane INSTEAD OF INSERT ON change_lane BEGIN
    INSERT INTO add_lane VALUES (new.group_name, new.kind, new.tasks);

    UPDATE group_lanes SET tasks = tasks + new.tasks, queued = queued + new.queued,
        running = running + new.running, capacity_used = capacity_used + new.capacity_used
    WHERE (group_name, kind) = (new.group_name, new.kind);

    UPDATE group_lanes SET head_rank = new.rank
    WHERE new.rank IS NOT NULL AND (group_name, kind) = (new.group_name, new.kind)
        AND (head_rank IS NULL OR new.rank < head_rank);

    DELETE FROM group_lanes WHERE (group_name, kind) = (new.group_name, new.kind) AND tasks = 0;

    -- A task that leaves its node can only give its group more room, so the group is checked again
    -- only if it was held.
    INSERT INTO hold_group VALUES (CASE WHEN new.running < 0 THEN (
        SELECT iif(is_held, group_name, NULL) FROM group_lanes WHERE group_name = new.group_name
    ) END);
END;

-- A new lane goes to the back of the line. Its group's other lanes may have kept turns from long ago.
CREATE TEMP VIEW add_lane (group_name, kind, tasks) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER add_lane INSTEAD OF INSERT ON add_lane WHEN new.tasks > 0 AND NOT EXISTS (
    SELECT 1 FROM group_lanes WHERE (group_name, kind) = (new.group_name, new.kind)
) BEGIN
    UPDATE store SET turns = turns + 1;

    INSERT INTO group_lanes (group_name, kind, turn)
    VALUES (new.group_name, new.kind, (SELECT turns FROM store));

    INSERT INTO hold_group VALUES (new.group_name);
END;

-- Takes a group's lanes out of the claims' way while it has no room, and puts them back after.
CREATE TEMP VIEW hold_group (group_name) AS SELECT NULL;

CREATE TEMP TRIGGER hold_group INSTEAD OF INSERT ON hold_group WHEN new.group_name IS NOT NULL BEGIN
    UPDATE group_lanes SET is_held = NOT is_held WHERE group_name = new.group_name
        AND is_held <> (SELECT room <= 0 FROM group_rooms WHERE group_name = new.group_name);
END;

-- A rule calls this when it has taken ready tasks out of a group's lane.
CREATE TEMP VIEW find_head (group_name, kind) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER find_head INSTEAD OF INSERT ON find_head BEGIN
    UPDATE group_lanes SET head_rank = (
        SELECT min(rank) FROM live INDEXED BY live_ready_in_group
        WHERE node IS NULL AND blockers = 0 AND (group_name, kind) = (new.group_name, new.kind)
    ) WHERE (group_name, kind) = (new.group_name, new.kind);
END;

-- While nodes differ about `group_limit`, the lowest holds for them all.
CREATE TEMP VIEW agree_on_group_limit (unused) AS SELECT NULL;

CREATE TEMP TRIGGER agree_on_group_limit INSTEAD OF INSERT ON agree_on_group_limit
WHEN (SELECT group_limit FROM store) IS NOT (SELECT min(group_limit) FROM nodes) BEGIN
    UPDATE store SET group_limit = (SELECT min(group_limit) FROM nodes);
    INSERT INTO hold_group SELECT DISTINCT group_name FROM live INDEXED BY live_by_node
    WHERE node IS NOT NULL AND group_name IS NOT NULL;
END;
