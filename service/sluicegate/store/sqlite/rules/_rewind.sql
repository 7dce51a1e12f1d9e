-- Corrects the times that were stored while the clock was ahead, once it has stepped back. Each
-- wait starts again from now, so none is cut short. Every heartbeat calls this, and another follows
-- at once if the counts in `rewound` show that there may be more.
CREATE TEMP TABLE rewound (count);
CREATE TEMP TABLE late_deadlines (seq);
CREATE TEMP VIEW rewind (now) AS SELECT NULL;

CREATE TEMP TRIGGER rewind INSTEAD OF INSERT ON rewind BEGIN
    DELETE FROM rewound;

    UPDATE nodes SET seen_at = min(seen_at, new.now), expires_at = new.now + timeout
    WHERE expires_at > new.now + timeout;

    -- The scheduler moves these back, since only a node can work out their ticks.
    UPDATE schedules SET due_at = new.now, begins_at = min(begins_at, new.now) WHERE name IN (
        SELECT name FROM schedules
        WHERE {IS_TICKING} AND settled_at > new.now + {CLOCK_SLACK} AND +due_at > new.now
        LIMIT {REWOUND_AT_ONCE}
    );
    INSERT INTO rewound VALUES (changes());

    UPDATE starts SET frees_at = frees_at - (counted_at - new.now), counted_at = new.now
    WHERE (kind, first) IN (
        SELECT kind, first FROM starts WHERE counted_at > new.now
        ORDER BY counted_at LIMIT {REWOUND_AT_ONCE}
    );
    INSERT INTO rewound VALUES (changes());

    UPDATE live SET run_at = run_at - (timed_at - new.now),
        expires_at = expires_at - (timed_at - new.now), first_sent = min(first_sent, new.now),
        timed_at = new.now
    WHERE seq IN (
        SELECT seq FROM live WHERE {HAS_TIMER} AND timed_at > new.now + {CLOCK_SLACK}
        LIMIT {REWOUND_AT_ONCE}
    );
    INSERT INTO rewound VALUES (changes());

    INSERT INTO late_deadlines SELECT seq FROM records INDEXED BY records_timed
    WHERE {HAS_DEADLINE} AND started_at > new.now + {CLOCK_SLACK} LIMIT {REWOUND_AT_ONCE};
    INSERT INTO rewound VALUES (changes());
    INSERT INTO rewind_records SELECT DISTINCT seq, new.now FROM late_deadlines;
    DELETE FROM late_deadlines;
END;

CREATE TEMP VIEW rewind_records (seq, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER rewind_records INSTEAD OF INSERT ON rewind_records BEGIN
    INSERT INTO note_change VALUES (new.seq, 0);
    UPDATE records SET deadline = deadline - (started_at - new.now), started_at = new.now,
        change = iif(ended_at IS NULL, (SELECT changes FROM journals WHERE seq = new.seq), change)
    WHERE seq = new.seq AND {HAS_DEADLINE} AND +started_at > new.now + {CLOCK_SLACK};

    -- A parked task's next run works out its earliest deadline anew. A run that is in memory may
    -- yet park with an old one, so a `timed_at` of 0 makes that park end at once.
    UPDATE live SET timed_at = 0 WHERE seq = new.seq AND node IS NOT NULL;
    UPDATE live SET run_at = new.now
    WHERE seq = new.seq AND blockers & {TIME} AND wait_reason IS NOT NULL;
END;
