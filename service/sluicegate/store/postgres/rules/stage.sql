-- Stores one task in the caller's transaction, taking no lock but its id's. The first commit after
-- that transaction's counts the task and gives it its place. A program may call this function
-- before its own release's rules are installed, so the name carries the format and no version.

CREATE OR REPLACE FUNCTION sluicegate.stage_task_{FORMAT}(submission text, capacity bigint)
RETURNS text LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    task jsonb := submission;
    is_new boolean;
    answer json;
BEGIN
    LOCK TABLE sluicegate.migrations IN ACCESS SHARE MODE;
    is_new := '{}' <> rules.insert_tasks(
        jsonb_build_array(task), jsonb_build_object('capacity', capacity) || task,
        {STAGED}, rules.clock()
    );
    SELECT json_build_array({SNAPSHOT_FIELDS}) INTO answer FROM rules.snapshots
    WHERE id = coalesce((SELECT id FROM rules.aliased WHERE alias = task ->> 'id'), task ->> 'id');
    IF answer IS NOT NULL AND answer ->> 4 IS NULL THEN  -- The task is visible, but not its state.
        RAISE serialization_failure
            USING MESSAGE = 'the store was upgraded during this transaction';
    END IF;
    IF NOT is_new THEN  -- The task that was already there may not be durable yet.
        PERFORM rules.sync();
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;  -- A node shows the task as soon as it can see it.
    END IF;
    RETURN json_build_array(is_new, answer, CASE WHEN answer IS NULL THEN (
        SELECT own.capacity
        FROM rules.group_capacity(task ->> 'group', (task ->> 'group_capacity')::integer) AS own
        WHERE room <= 0
    ) END);
END $$;
