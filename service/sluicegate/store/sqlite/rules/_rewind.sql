-- Corrects the times that were stored while the clock was ahead, once it has stepped back. Each
-- wait starts again from now, so none is cut short. Every heartbeat calls this.
CREATE TEMP VIEW rewind (now) AS SELECT NULL;

CREATE TEMP TRIGGER rewind INSTEAD OF INSERT ON rewind BEGIN
    -- The scheduler moves these back, since only a node can work out their ticks.
    UPDATE schedules
    SET due_at = new.now, begins_at = min(begins_at, new.now)
    WHERE {IS_TICKING} AND settled_at > new.now + {CLOCK_SLACK} AND +due_at > new.now;

    UPDATE starts
    SET frees_at = frees_at - (counted_at - new.now), counted_at = new.now
    WHERE counted_at > new.now;

    INSERT INTO rewind_waits VALUES (new.now);
END;

-- No index finds these tasks, so they are searched only when a lease shows that the clock went back.
CREATE TEMP VIEW rewind_waits (now) AS SELECT NULL;

CREATE TEMP TRIGGER rewind_waits INSTEAD OF INSERT ON rewind_waits
WHEN EXISTS (SELECT 1 FROM nodes WHERE expires_at > new.now + timeout) BEGIN
    UPDATE live SET run_at = run_at - (started_at - new.now), started_at = new.now
    WHERE blockers & {TIME} AND attempt > 0 AND wait_reason IS NULL AND started_at > new.now;

    UPDATE live SET run_at = run_at - (first_sent - new.now), first_sent = new.now
    WHERE blockers & {TIME} AND attempt = 0 AND first_sent > new.now;

    UPDATE nodes SET seen_at = min(seen_at, new.now), expires_at = new.now + timeout
    WHERE expires_at > new.now + timeout;
END;
