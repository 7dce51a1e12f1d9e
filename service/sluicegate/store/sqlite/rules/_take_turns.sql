-- Chooses a claim's tasks when groups have some to give. Tasks with no group are one more group.
--
-- Each kind names its first few lanes by priority and turn. Their tasks are put in rounds, one from
-- each group in a round, and the claim takes them in that order. To read little, it guesses how many
-- rounds it will need. It stops at the first task that is past the guess or past a limit, and
-- leaves the rest to the next claim. So its cost does not depend on how many groups wait.
--
-- A `level` is a rank without its mark for a child, and '' names the tasks with no group.
CREATE TEMP TABLE named_lanes (group_name TEXT, kind, level, turn, process, room);
CREATE TEMP TABLE line (
    place INTEGER PRIMARY KEY, group_name TEXT UNIQUE, level, room DEFAULT {NO_BOUND}
);
CREATE TEMP TABLE candidates (
    group_name, level, turn, rank, seq, kind, state, size, process, share, may_go_ahead
);
CREATE TEMP TABLE rounds (
    place INTEGER PRIMARY KEY, group_name, seq, kind, state, size, process, is_past_share, may_go_ahead
);

CREATE TEMP VIEW name_lanes (kind, process, room) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER name_lanes INSTEAD OF INSERT ON name_lanes BEGIN
    INSERT INTO named_lanes
    SELECT group_name, kind, (head_rank + 1) >> 1, turn, new.process, new.room
    FROM group_lanes INDEXED BY group_lanes_open
    WHERE kind = new.kind AND head_rank IS NOT NULL AND NOT is_held
    ORDER BY (head_rank + 1) >> 1, turn LIMIT new.room;
END;

CREATE TEMP VIEW read_lane (group_name, kind, turn, process, share, most) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER read_group_lane INSTEAD OF INSERT ON read_lane WHEN new.group_name <> '' BEGIN
    INSERT INTO candidates
    SELECT group_name, (rank + 1) >> 1, new.turn, rank, seq, kind, state, size, new.process,
        new.share, {MAY_GO_AHEAD}
    FROM live INDEXED BY live_ready_in_group
    WHERE node IS NULL AND blockers = 0 AND (group_name, kind) = (new.group_name, new.kind)
    ORDER BY rank, seq LIMIT new.most;
END;

CREATE TEMP TRIGGER read_lane INSTEAD OF INSERT ON read_lane WHEN new.group_name = '' BEGIN
    INSERT INTO candidates
    SELECT '', (rank + 1) >> 1, new.turn, rank, seq, kind, state, size, new.process, new.share,
        {MAY_GO_AHEAD}
    FROM live INDEXED BY live_ready
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = new.kind
    ORDER BY rank, seq LIMIT new.most;
END;

-- Leaves the tasks in `chosen`, each with its place for its rank.
CREATE TEMP TRIGGER choose_by_turns INSTEAD OF INSERT ON choose WHEN new.has_groups BEGIN
    INSERT INTO take_turns VALUES (new.slots, new.process_slots);
END;

CREATE TEMP VIEW take_turns (slots, process_slots) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER take_turns INSTEAD OF INSERT ON take_turns BEGIN
    INSERT INTO name_lanes SELECT kind, process, room FROM open_lanes WHERE has_groups;
    INSERT INTO named_lanes SELECT '', kind, (head_rank + 1) >> 1, turn, process, room
    FROM open_lanes WHERE head_seq IS NOT NULL;

    -- One group more than the slots is kept, as the head of a kind's lane may be out of date.
    INSERT OR IGNORE INTO line (group_name, level)
    SELECT group_name, level FROM named_lanes ORDER BY level, turn;
    DELETE FROM line WHERE place > new.slots + 1;

    UPDATE line SET room = (SELECT room FROM group_rooms WHERE group_name = line.group_name)
    WHERE group_name <> '' AND ((SELECT group_limit FROM store) IS NOT NULL
        OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1 AND name = group_name));

    -- A lane is read one task past its share, unless the first round is sure to fill the claim.
    INSERT INTO read_lane
    SELECT lane.group_name, kind, turn, process, min(line.room, share),
        min(line.room, lane.room, share + (rivals <= new.slots))
    FROM named_lanes AS lane CROSS JOIN line USING (group_name) CROSS JOIN (
        SELECT level, max(place) AS rivals, iif(max(place) > new.slots, 1, 2 * new.slots / max(place))
            AS share
        FROM line GROUP BY level
    ) AS levels ON levels.level = line.level;

    INSERT INTO rounds (group_name, seq, kind, state, size, process, is_past_share, may_go_ahead)
    SELECT group_name, seq, kind, state, size, process, round > share, may_go_ahead FROM (
        SELECT *, row_number() OVER (PARTITION BY group_name ORDER BY level, turn, rank, seq)
            AS round
        FROM candidates
    ) ORDER BY level, round, turn, group_name LIMIT new.slots;

    INSERT INTO chosen SELECT place, seq, kind, state, size, process, nullif(group_name, ''),
        may_go_ahead AND (SELECT allows_ahead FROM open_lanes WHERE kind = rounds.kind)
    FROM rounds WHERE place < (SELECT min(place) FROM (
        SELECT place FROM rounds WHERE is_past_share
        UNION ALL SELECT place FROM (
            SELECT place, room, row_number() OVER (PARTITION BY kind ORDER BY place) AS number
            FROM open_lanes CROSS JOIN rounds USING (kind) WHERE room < new.slots
        ) WHERE number > room
        UNION ALL SELECT * FROM (
            SELECT place FROM rounds WHERE process LIMIT 1 OFFSET new.process_slots
        )
        UNION ALL SELECT new.slots + 1
    ));

    UPDATE claiming SET was_cut_short = (SELECT count(*) FROM chosen) < (SELECT count(*) FROM rounds);

    DELETE FROM named_lanes;
    DELETE FROM line;
    DELETE FROM candidates;
    DELETE FROM rounds;
END;
