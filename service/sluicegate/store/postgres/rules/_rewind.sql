-- Corrects the times that were stored while the clock was ahead, once it has stepped back. Each
-- wait starts again from now, so none is cut short. Every heartbeat calls this, and another follows
-- at once if it returns true, as there may be more.
CREATE FUNCTION rules.rewind(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    task bigint;
    latest bigint;
    rewound integer;
    tasks bigint[] := array(
        SELECT seq FROM sluicegate.records WHERE {HAS_DEADLINE} AND started_at > now + {CLOCK_SLACK}
        ORDER BY started_at LIMIT {REWOUND_AT_ONCE}
    );
BEGIN
    UPDATE sluicegate.nodes SET seen_at = least(seen_at, now), expires_at = now + timeout
    WHERE expires_at > now + timeout;

    WITH schedules AS (
        -- The scheduler moves these back, since only a node can work out their ticks.
        UPDATE sluicegate.schedules SET due_at = now, begins_at = least(begins_at, now)
        WHERE name = ANY (array(
            SELECT name FROM sluicegate.schedules
            WHERE {IS_TICKING} AND settled_at > now + {CLOCK_SLACK} AND due_at + 0 > now
            ORDER BY settled_at LIMIT {REWOUND_AT_ONCE}
        )) RETURNING 1
    ), starts AS (
        UPDATE sluicegate.starts SET counted_at = now,
            frees_at = greatest(frees_at - (counted_at - now), sluicegate.mark('starts'))
        WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.starts WHERE counted_at > now
            ORDER BY counted_at LIMIT {REWOUND_AT_ONCE}
        )) RETURNING 1
    ), waits AS (
        UPDATE sluicegate.live SET run_at = run_at - (timed_at - now),
            expires_at = expires_at - (timed_at - now), timed_at = now,
            first_sent = CASE WHEN first_sent > now THEN now ELSE first_sent END
        WHERE seq = ANY (array(
            SELECT seq FROM sluicegate.live WHERE {HAS_TIMER} AND timed_at > now + {CLOCK_SLACK}
            ORDER BY timed_at LIMIT {REWOUND_AT_ONCE}
        )) RETURNING 1
    )
    SELECT count(*) INTO rewound
    FROM (TABLE schedules UNION ALL TABLE starts UNION ALL TABLE waits) AS changed;

    FOR task IN SELECT DISTINCT unnest(tasks) LOOP
        latest := rules.note_change(task, 0);
        UPDATE sluicegate.records SET deadline = deadline - (started_at - now), started_at = now,
            change = CASE WHEN ended_at IS NULL THEN latest ELSE change END
        WHERE seq = task AND {HAS_DEADLINE} AND started_at + 0 > now + {CLOCK_SLACK};

        -- A parked task's next run works out its earliest deadline anew. A run that is in memory
        -- may yet park with an old one, so a `timed_at` of 0 makes that park end at once.
        UPDATE sluicegate.live SET timed_at = 0 WHERE seq = task AND {IS_CLAIMED};
        UPDATE sluicegate.live SET run_at = now
        WHERE seq = task AND blockers & {TIME} > 0 AND wait_reason IS NOT NULL;
    END LOOP;
    RETURN rewound + cardinality(tasks) >= {REWOUND_AT_ONCE};
END $$;
