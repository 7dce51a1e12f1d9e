-- Stores the tasks of an `Admit` in the caller's transaction, taking no lock but their ids'. The
-- first commit after that transaction's adds them to their lanes. A program may call this function
-- before its own release's rules are installed, so the name carries the format and no version.

CREATE OR REPLACE FUNCTION sluicegate.stage_tasks_{FORMAT}(admit text)
RETURNS text LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    body jsonb := admit;
    stored jsonb;
    task jsonb;
    is_new boolean;
    answer json;
    answers json[] := '{}';
    repeated bigint := 0;
    has_seen_others boolean := false;
BEGIN
    LOCK TABLE sluicegate.migrations IN ACCESS SHARE MODE;
    stored := rules.insert_tasks(body -> 'tasks', body - 'tasks', {STAGED}, rules.clock());

    FOR task IN SELECT jsonb_array_elements(body -> 'tasks') LOOP
        is_new := stored ? (task ->> 'id');
        has_seen_others := has_seen_others OR NOT is_new;
        SELECT json_build_array({SNAPSHOT_FIELDS}) INTO answer FROM rules.snapshots
        WHERE id = coalesce((SELECT id FROM rules.aliased WHERE alias = task ->> 'id'), task ->> 'id');
        IF answer IS NULL THEN
            answers := answers || json_build_array(false, NULL, (
                SELECT capacity
                FROM rules.group_capacity(task ->> 'group', body - 'tasks')
                WHERE room <= 0
            ), false);
        ELSIF answer ->> 4 IS NULL THEN  -- The task is visible, but not its state.
            RAISE serialization_failure
                USING MESSAGE = 'the store was upgraded during this transaction';
        ELSIF is_new OR repeated <= {MAX_REPEATED_BYTES} THEN
            repeated := repeated + CASE WHEN is_new THEN 0 ELSE octet_length(answer::text) END;
            answers := answers || json_build_array(is_new, answer, NULL, false);
        ELSE
            answers := answers || json_build_array(false, NULL, NULL, true);
        END IF;
    END LOOP;

    IF has_seen_others THEN  -- A task that was already there may not be durable yet.
        PERFORM rules.sync();
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;  -- The caller's commit is the task's acceptance.
    END IF;
    RETURN to_json(answers);
END $$;

-- A handler that wakes stages its tasks again only if their transaction did not commit. The tasks
-- cannot show that, as they may have been pruned. This gives the id of the transaction, or of the
-- savepoint, that has just staged a task. A row has only the low 32 bits of it.
CREATE OR REPLACE FUNCTION sluicegate.stage_transaction_{FORMAT}(task text)
RETURNS text LANGUAGE sql AS $$
    SELECT (top + ((tasks.xmin::text::bigint - top) & 4294967295))::text
    FROM sluicegate.tasks, txid_current() AS top WHERE id = task
$$;

-- PostgreSQL forgets how very old transactions ended, and a restored dump knows none. Such a one
-- counts as committed: a handler that rolled it back then would do so again.
CREATE OR REPLACE FUNCTION sluicegate.stage_is_kept_{FORMAT}(transaction_id text)
RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN transaction_id::bigint >= txid_current() THEN true
        ELSE coalesce(txid_status(transaction_id::bigint) = 'committed', true) END
$$;
