-- The first and last sequence numbers, and the one that divides the tasks accepted before a given
-- time from the rest. A binary search finds it.
CREATE FUNCTION rules.bounds(moment bigint, OUT first bigint, OUT last bigint, OUT high bigint)
LANGUAGE plpgsql STABLE {PLANNER} AS $$
DECLARE
    low bigint;
    middle record;
BEGIN
    first := coalesce((SELECT seq FROM sluicegate.tasks ORDER BY seq LIMIT 1), 1);
    last := coalesce((SELECT seq FROM sluicegate.tasks ORDER BY seq DESC LIMIT 1), 0);
    low := first;
    high := CASE WHEN moment IS NOT NULL THEN last + 1 END;
    WHILE low < high LOOP
        SELECT seq, accepted_at INTO middle FROM sluicegate.tasks WHERE seq >= (low + high) / 2
        ORDER BY seq LIMIT 1;
        IF middle.accepted_at < moment THEN
            low := middle.seq + 1;
        ELSE
            high := (low + high) / 2;
        END IF;
    END LOOP;
END $$;
