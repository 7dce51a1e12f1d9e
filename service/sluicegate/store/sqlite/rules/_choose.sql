-- The lanes that a claim may take from, each with how many tasks it may give.
CREATE TEMP TABLE open_lanes (
    kind TEXT PRIMARY KEY, process, room, head_rank, head_seq, has_groups, allows_ahead
) WITHOUT ROWID;
CREATE TEMP TABLE chosen (
    rank, seq, kind, state, size, process, group_name, may_go_ahead, PRIMARY KEY (rank, seq)
) WITHOUT ROWID;

-- Chooses the first `slots` ready tasks of the lanes that nothing else limits, and closes those
-- lanes, if the tasks are all near the first head. In a backlog of many kinds they usually are, and
-- one scan then stands in for a seek in each lane.
CREATE TEMP VIEW choose_near (slots, rank, seq) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER choose_near INSTEAD OF INSERT ON choose_near BEGIN
    INSERT INTO chosen SELECT rank, seq, kind, state, size, 0, NULL, allows_ahead AND {MAY_GO_AHEAD}
    FROM live NOT INDEXED CROSS JOIN open_lanes USING (kind)
    WHERE seq BETWEEN new.seq AND new.seq + {REACH} * new.slots AND rank = new.rank
        AND node IS NULL AND blockers = 0 AND group_name IS NULL AND room = new.slots AND NOT process
    ORDER BY seq LIMIT new.slots;

    DELETE FROM chosen WHERE (SELECT count(*) FROM chosen) < new.slots;
    DELETE FROM open_lanes WHERE EXISTS (SELECT 1 FROM chosen) AND room = new.slots AND NOT process;
END;

CREATE TEMP VIEW choose_from (kind, process, room, allows_ahead) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER choose_from INSTEAD OF INSERT ON choose_from BEGIN
    INSERT INTO chosen SELECT rank, seq, kind, state, size, new.process, NULL,
        new.allows_ahead AND {MAY_GO_AHEAD}
    FROM live INDEXED BY live_ready
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = new.kind
    ORDER BY rank, seq LIMIT new.room;
END;

-- Leaves in `chosen` the first ready tasks of the open lanes, by rank and then by age. When
-- a group has a task to give, `take_turns` does the choosing.
CREATE TEMP VIEW choose (slots, process_slots, has_groups, node, now) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER choose INSTEAD OF INSERT ON choose WHEN NOT new.has_groups BEGIN
    INSERT INTO choose_near SELECT new.slots, head_rank, head_seq FROM open_lanes
    WHERE (SELECT count(*) FROM open_lanes) > {FEW_LANES} AND room = new.slots AND NOT process
    ORDER BY head_rank, head_seq LIMIT 1;

    INSERT INTO choose_from SELECT kind, process, room, allows_ahead FROM open_lanes;

    DELETE FROM chosen WHERE (SELECT total(process) FROM open_lanes) > 1 AND process
        AND (rank, seq) >= (
            SELECT rank, seq FROM chosen WHERE process
                ORDER BY 1, 2 LIMIT 1 OFFSET new.process_slots
        );

    DELETE FROM chosen WHERE (SELECT count(*) FROM chosen) > new.slots
        AND (rank, seq) >= (SELECT rank, seq FROM chosen ORDER BY 1, 2 LIMIT 1 OFFSET new.slots);
END;
