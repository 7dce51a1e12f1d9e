-- A few plain tasks can be staged without the store's lock, so that web processes do not queue for
-- it. A node's next commit adds them to their lanes, so that they can be claimed, as it does for a
-- caller's own transaction.
--
-- Capacity stays exact. Each such submit holds a *seat*, which is one of a fixed number of advisory
-- locks, and stores only a few tasks. That bounds the uncommitted tasks that it cannot see, and it
-- leaves room for all of them. With less room than that, it takes the store's lock. A submit under
-- that lock first waits for the seated ones, and keeps new ones out.
--
-- A seat is given up before the sync, so a read that could see a staged task syncs too: see
-- `sync_after`.

CREATE FUNCTION rules.wait_for_staging() RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, -1) $$;

-- Like `rules.apply`, for a commit that is one `Admit`. If the results are NULL, it must be rolled
-- back and take the lock: an id is taken, the bound is near, or it is time to count what is staged.
CREATE FUNCTION rules.staged_apply(
    me text, body jsonb, OUT now bigint, OUT results json, OUT is_news boolean
) LANGUAGE plpgsql {PLANNER} SET lock_timeout = '3s' AS $$
DECLARE
    store integer := 'sluicegate.tasks'::regclass::oid::integer;
    submitted jsonb := body -> 'tasks';
    bounds jsonb := (body - 'tasks') || jsonb_build_object(
        'capacity', (body -> 'capacity')::bigint - {SEATS} * {TASKS_PER_SEAT}
    );
    stored jsonb;
    seat integer := 1;
    noted text;
BEGIN
    IF (SELECT last_value FROM sluicegate.stagings) >= {MOST_STAGED} THEN
        RETURN;
    END IF;
    noted := pg_advisory_xact_lock_shared(store, -1);
    WHILE NOT pg_try_advisory_xact_lock(store, -1 - seat) LOOP
        IF seat = {SEATS} THEN
            RETURN;
        END IF;
        seat := seat + 1;
    END LOOP;

    now := rules.clock();
    SET LOCAL lock_timeout = '10ms';  -- Whoever holds an id may be waiting for this seat.
    BEGIN
        noted := set_config('sluicegate.marks', sluicegate.stored_marks()::text, true);
        stored := rules.insert_tasks(submitted, bounds, {STAGED}, now);

        -- A new task is news only to a node that could run it.
        SELECT json_build_array(json_build_object(
                'stored', stored, 'known', '[]'::json, 'waits', rules.waits_of_kinds(submitted)
            )), EXISTS (SELECT FROM sluicegate.nodes WHERE id <> me AND concurrency > 0)
        INTO results, is_news FROM jsonb_object_keys(stored)
        HAVING count(*) = jsonb_array_length(submitted);
    EXCEPTION WHEN lock_not_available THEN
        RETURN;
    END;
END $$;
