-- The lanes that a claim may take from, each with how many tasks it may give.
CREATE TEMP TABLE open_lanes (kind, process, room, head_rank, head_seq);
CREATE TEMP TABLE chosen (rank, seq, kind, size, process, PRIMARY KEY (rank, seq)) WITHOUT ROWID;

CREATE TEMP VIEW choose_from (kind, process, room, rank, last_seq) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER choose_from INSTEAD OF INSERT ON choose_from BEGIN
    INSERT INTO chosen SELECT rank, seq, kind, size, new.process FROM live INDEXED BY live_ready
    WHERE new.last_seq IS NULL AND node IS NULL AND blockers = 0 AND kind = new.kind
    ORDER BY rank, seq LIMIT new.room;

    INSERT INTO chosen SELECT rank, seq, kind, size, new.process FROM live INDEXED BY live_ready
    WHERE node IS NULL AND blockers = 0 AND kind = new.kind
        AND rank = new.rank AND seq <= new.last_seq
    ORDER BY seq LIMIT new.room;
END;

-- Fills `chosen` with the first ready tasks of the open lanes, by rank and then by age. With a
-- `reach`, it looks only that many sequence numbers past the first head, so it may find too few.
CREATE TEMP VIEW choose (slots, process_slots, reach) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER choose INSTEAD OF INSERT ON choose BEGIN
    DELETE FROM chosen;

    INSERT INTO choose_from SELECT kind, process, room, rank, last_seq
    FROM (
        SELECT head_rank AS rank, head_seq + new.reach AS last_seq FROM open_lanes
        ORDER BY head_rank, head_seq LIMIT 1
    ) CROSS JOIN open_lanes
    WHERE new.reach IS NULL OR (head_rank = rank AND head_seq <= last_seq);

    DELETE FROM chosen WHERE (SELECT total(process) FROM open_lanes) > 1 AND process
        AND (rank, seq) >= (
            SELECT rank, seq FROM chosen WHERE process ORDER BY 1, 2 LIMIT 1 OFFSET new.process_slots
        );

    DELETE FROM chosen
    WHERE (rank, seq) >= (SELECT rank, seq FROM chosen ORDER BY 1, 2 LIMIT 1 OFFSET new.slots);
END;
