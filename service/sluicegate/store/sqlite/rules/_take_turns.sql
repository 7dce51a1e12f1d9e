-- Chooses a claim's tasks when groups have some to give. Tasks with no group are one more group.
--
-- Each kind names its first few lanes by priority and turn. The tasks of each priority are put in
-- rounds, one from each group in a round, and the claim takes them in that order. To read little, it
-- guesses how many rounds it will need. It stops at the first task that is past the guess or past a
-- limit, and leaves the rest to the next claim. So its cost does not depend on how many groups wait.
--
-- A `level` is a negated priority: a rank without the 1 that puts a child first. The group ''
-- stands for the tasks with no group.
CREATE TEMP TABLE named_lanes (group_name TEXT, kind, level, turn, process, room, reserved);
CREATE TEMP TABLE line (
    place INTEGER PRIMARY KEY, group_name TEXT UNIQUE, kind, level, reserved, room
);
CREATE TEMP TABLE candidates (
    group_name, level, turn, rank, seq, kind, state, size, process, share, may_go_ahead
);
CREATE TEMP TABLE in_order (candidate);
CREATE TEMP TABLE firsts (group_name, level, number, PRIMARY KEY (group_name, level)) WITHOUT ROWID;
CREATE TEMP TABLE rounds (
    place INTEGER PRIMARY KEY, group_name, seq, kind, state, size, process, is_past_share, may_go_ahead
);

-- The kinds that this claim cannot take, and another node may.
CREATE TEMP TABLE kinds_elsewhere (kind TEXT PRIMARY KEY, has_free_worker) WITHOUT ROWID;
CREATE TEMP VIEW look_elsewhere (node, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER look_elsewhere INSTEAD OF INSERT ON look_elsewhere
WHEN (SELECT group_limit FROM store) IS NOT NULL OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1)
BEGIN
    INSERT INTO kinds_elsewhere
    SELECT kind, max(concurrency > (SELECT count(*) FROM live WHERE node = nodes.id))
    FROM allowances JOIN nodes ON id = node
    WHERE node <> new.node AND expires_at > new.now AND kind NOT IN (SELECT kind FROM open_lanes)
        AND min(coalesce(limit_room, 1), coalesce(rate_room, 1)) > 0
    GROUP BY kind;
END;

CREATE TEMP VIEW name_lanes (kind, process, room, most, may_reserve) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER name_lanes INSTEAD OF INSERT ON name_lanes WHEN NOT new.may_reserve BEGIN
    INSERT INTO named_lanes
    SELECT group_name, kind, (head_rank + 1) >> 1, head_turn, new.process, new.room, 0
    FROM group_lanes INDEXED BY group_lanes_open
    WHERE kind = new.kind AND head_rank IS NOT NULL AND NOT is_held
    ORDER BY (head_rank + 1) >> 1, head_turn LIMIT new.most;
END;

CREATE TEMP TRIGGER name_from_bookmark INSTEAD OF INSERT ON name_lanes WHEN new.may_reserve BEGIN
    INSERT INTO pass_reserved SELECT new.kind, new.process, new.room, new.most,
        coalesce(json_extract(value, '$[0]'), -{LAST_SEQ}),
        coalesce(json_extract(value, '$[1]'), -{LAST_SEQ})
    FROM claiming LEFT JOIN json_each(old_bookmarks) ON key = new.kind;
END;

-- A group reserves one slot for each of its lanes that comes first and is for another node.
-- Otherwise a node that ends a task and claims in one commit would keep the group's slots to
-- itself.
--
-- Any number of groups may have all their free slots reserved, and a claim steps over only so many.
-- What lies beyond may come before another kind's lanes, so it takes no more tasks than the lanes
-- that such a kind has within reach. With none, the next claim goes on from a bookmark.
CREATE TEMP VIEW pass_reserved (kind, process, room, most, level, turn) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TEMP TABLE reached (kind, free, level, turn);

-- SQLite does not seek a pair of values in an index on an expression, so the line is in two parts.
CREATE TEMP TRIGGER pass_reserved INSTEAD OF INSERT ON pass_reserved BEGIN
    INSERT INTO named_lanes
    SELECT group_name, new.kind, level, head_turn, new.process, new.room, (
        SELECT count(*) FROM group_lanes AS other CROSS JOIN kinds_elsewhere USING (kind)
        WHERE other.group_name = lane.group_name AND (
            (other.head_rank + 1) >> 1, iif(has_free_worker, other.head_turn, lane.head_turn)
        ) < (level, lane.head_turn)
    ) AS reserved FROM (
        SELECT * FROM group_line WHERE kind = new.kind AND level = new.level AND head_turn >= new.turn
        UNION ALL SELECT * FROM group_line WHERE kind = new.kind AND level > new.level
        LIMIT {PASSED_AT_ONCE}
    ) AS lane
    WHERE reserved = 0 OR reserved < (SELECT room FROM group_rooms WHERE group_name = lane.group_name)
    LIMIT new.most;

    INSERT INTO reached SELECT new.kind, changes(), level, head_turn FROM (
        SELECT * FROM group_line WHERE kind = new.kind AND level = new.level AND head_turn >= new.turn
        UNION ALL SELECT * FROM group_line WHERE kind = new.kind AND level > new.level
        LIMIT changes() < new.room OFFSET {PASSED_AT_ONCE} - 1
    );
END;

CREATE TEMP VIEW group_line AS
SELECT group_name, kind, (head_rank + 1) >> 1 AS level, head_turn
FROM group_lanes INDEXED BY group_lanes_open WHERE head_rank IS NOT NULL AND NOT is_held;

CREATE TEMP VIEW read_lane (group_name, kind, level, turn, process, share, most) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER read_group_lane INSTEAD OF INSERT ON read_lane WHEN new.group_name <> '' BEGIN
    INSERT INTO candidates
    SELECT group_name, (rank + 1) >> 1, iif((rank + 1) >> 1 = new.level, new.turn, (
        SELECT coalesce(json_extract(turns, '$.' || ((rank + 1) >> 1)), turn) FROM group_lanes
        WHERE (group_name, kind) = (new.group_name, new.kind)
    )), rank, seq, kind, state, size, new.process, new.share, {MAY_GO_AHEAD}
    FROM live INDEXED BY live_ready_in_group
    WHERE node IS NULL AND blockers = 0 AND (group_name, kind) = (new.group_name, new.kind)
    ORDER BY rank, seq LIMIT new.most;
END;

CREATE TEMP TRIGGER read_lane INSTEAD OF INSERT ON read_lane WHEN new.group_name = '' BEGIN
    INSERT INTO candidates
    SELECT '', (rank + 1) >> 1, (
        SELECT coalesce(json_extract(turns, '$.' || ((rank + 1) >> 1)), turn) FROM lanes
        WHERE kind = new.kind
    ), rank, seq, kind, state, size, new.process, new.share, {MAY_GO_AHEAD}
    FROM live INDEXED BY live_ready
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = new.kind
    ORDER BY rank, seq LIMIT new.most;
END;

-- Leaves the tasks in `chosen`, each with its place for its rank.
CREATE TEMP TRIGGER choose_by_turns INSTEAD OF INSERT ON choose WHEN new.has_groups BEGIN
    INSERT INTO take_turns VALUES (new.slots, new.process_slots, new.node, new.now);
END;

CREATE TEMP VIEW take_turns (slots, process_slots, node, now) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER take_turns INSTEAD OF INSERT ON take_turns BEGIN
    INSERT INTO look_elsewhere VALUES (new.node, new.now);

    -- One group more than the slots is kept, as the head of a kind's lane may be out of date.
    INSERT INTO name_lanes
    SELECT kind, process, room, room + (room = new.slots), EXISTS (SELECT 1 FROM kinds_elsewhere)
    FROM open_lanes WHERE has_groups;
    INSERT INTO named_lanes
    SELECT '', kind, (head_rank + 1) >> 1, (
        SELECT coalesce(json_extract(turns, '$.' || ((head_rank + 1) >> 1)), turn) FROM lanes
        WHERE kind = open_lanes.kind
    ), process, room, 0
    FROM open_lanes WHERE head_seq IS NOT NULL;

    INSERT OR IGNORE INTO line (group_name, kind, level, reserved, room)
    SELECT group_name, kind, level, reserved, {NO_BOUND} FROM named_lanes ORDER BY level, turn;

    INSERT INTO take_rounds VALUES (coalesce((SELECT min(free) FROM reached), new.slots),
        new.process_slots, NOT EXISTS (SELECT 1 FROM reached) AND (
        (SELECT level FROM line WHERE place = new.slots) IS (SELECT level FROM line WHERE place = 1)
        AND (SELECT count(*) FROM line) = (SELECT count(*) FROM named_lanes)
        AND NOT EXISTS (
            SELECT 1 FROM open_lanes WHERE room < new.slots OR process OR head_seq IS NOT NULL
        )
    ));

    UPDATE claiming SET was_cut_short = 1, bookmarks = (
        SELECT json_patch(coalesce(old_bookmarks, '{}'), json_group_object(kind, json_array(level, turn)))
        FROM reached WHERE free = 0 GROUP BY free
    ) WHERE EXISTS (SELECT 1 FROM reached);

    DELETE FROM reached;
    DELETE FROM kinds_elsewhere;
    DELETE FROM named_lanes;
    DELETE FROM line;
END;

CREATE TEMP VIEW take_rounds (slots, process_slots, is_one_round) AS SELECT NULL, NULL, NULL;

-- Among many groups, the first task of each lane fills the claim, and nothing has to be counted.
CREATE TEMP TRIGGER take_one_round INSTEAD OF INSERT ON take_rounds WHEN new.is_one_round BEGIN
    INSERT INTO chosen
    SELECT place, seq, line.kind, state, size, 0, line.group_name, allows_ahead AND {MAY_GO_AHEAD}
    FROM line CROSS JOIN open_lanes USING (kind) CROSS JOIN live ON seq = (
        SELECT seq FROM live INDEXED BY live_ready_in_group
        WHERE node IS NULL AND blockers = 0 AND (group_name, kind) = (line.group_name, line.kind)
        ORDER BY rank, seq LIMIT 1
    ) WHERE place <= new.slots;
END;

CREATE TEMP TRIGGER take_rounds INSTEAD OF INSERT ON take_rounds WHEN NOT new.is_one_round BEGIN
    DELETE FROM line WHERE place > new.slots + 1;

    UPDATE line
    SET room = (SELECT room FROM group_rooms WHERE group_name = line.group_name) - reserved
    WHERE group_name <> '' AND ((SELECT group_limit FROM store) IS NOT NULL
        OR EXISTS (SELECT 1 FROM limits WHERE is_group = 1 AND name = group_name));

    -- A group's `share` is the most tasks that this claim may take from it. One more is read, to
    -- show whether the share cut the claim short, unless the first round is sure to fill the claim.
    INSERT INTO read_lane
    SELECT lane.group_name, lane.kind, lane.level, turn, process,
        min(line.room, share), min(line.room, lane.room, share + (rivals <= new.slots))
    FROM named_lanes AS lane CROSS JOIN line USING (group_name) CROSS JOIN (
        SELECT level, max(place) AS rivals,
            iif(max(place) > new.slots, 1, 5 * new.slots / (4 * max(place)) + 1) AS share
        FROM line GROUP BY level
    ) AS levels ON levels.level = line.level;

    -- A window function would take several times as long as this numbering.
    INSERT INTO in_order SELECT rowid FROM candidates ORDER BY group_name, level, turn, rank, seq;
    INSERT OR IGNORE INTO firsts SELECT group_name, level, in_order.rowid
    FROM in_order CROSS JOIN candidates ON candidates.rowid = candidate;

    INSERT INTO rounds
    SELECT NULL, group_name, seq, kind, state, size, process, in_order.rowid - share >= (
        SELECT number FROM firsts WHERE group_name = candidates.group_name ORDER BY level
    ), may_go_ahead
    FROM in_order CROSS JOIN candidates ON candidates.rowid = candidate
        CROSS JOIN firsts USING (group_name, level)
    ORDER BY level, in_order.rowid - number, turn, group_name LIMIT new.slots;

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

    DELETE FROM candidates;
    DELETE FROM in_order;
    DELETE FROM firsts;
    DELETE FROM rounds;
END;
