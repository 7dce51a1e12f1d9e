-- Corrects the times that were stored while the clock was ahead, once it has stepped back. Each
-- wait starts again from now, so none is cut short. Every heartbeat calls this.
CREATE FUNCTION rules.rewind(now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- The scheduler moves these back, since only a node can work out their ticks.
    UPDATE sluicegate.schedules SET due_at = now, begins_at = least(begins_at, now)
    WHERE {IS_TICKING} AND settled_at > now + {CLOCK_SLACK} AND due_at + 0 > now;

    UPDATE sluicegate.starts SET counted_at = now,
        frees_at = greatest(frees_at - (counted_at - now), sluicegate.mark('starts'))
    WHERE counted_at > now;

    UPDATE sluicegate.nodes SET seen_at = least(seen_at, now), expires_at = now + timeout
    WHERE expires_at > now + timeout;

    -- No index finds these tasks, so they are searched only when a lease shows that the clock went back.
    IF FOUND THEN
        UPDATE sluicegate.live SET run_at = run_at - (started_at - now), started_at = now
        WHERE blockers & {TIME} <> 0 AND attempt > 0 AND wait_reason IS NULL AND started_at > now;

        UPDATE sluicegate.live SET run_at = run_at - (first_sent - now), first_sent = now
        WHERE blockers & {TIME} <> 0 AND attempt = 0 AND first_sent > now;
    END IF;
END $$;
