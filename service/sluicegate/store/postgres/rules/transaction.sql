-- The step of `ctx.transaction`, whose record is written in the handler's own transaction.
--
-- That transaction may stay open for any time, and its process may freeze. So it touches no row of
-- the store until a deferred trigger writes the record, inside the COMMIT. The trigger is set off
-- at the start, so a COMMIT that comes before the record fails, and stores nothing.
--
-- The setting `sluicegate.step` is 'begun' while the function runs, and then holds the record.

CREATE FUNCTION rules.refuse_step(reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = '{STEP_REFUSED}', MESSAGE = reason;
END $$;

-- Makes the trigger fire at the commit, after all others that are due by now.
CREATE FUNCTION rules.defer_step(is_last boolean) RETURNS xid LANGUAGE plpgsql AS $$
DECLARE
    inserted record;
BEGIN
    SET CONSTRAINTS sluicegate.record_at_commit DEFERRED;
    INSERT INTO sluicegate.open_steps VALUES (is_last) RETURNING ctid, xmin INTO inserted;
    DELETE FROM sluicegate.open_steps WHERE ctid = inserted.ctid;
    RETURN inserted.xmin;
END $$;

-- The key of the advisory lock on one step of a task, or with no name on the whole task.
CREATE FUNCTION rules.step_lock(task bigint, its_name text DEFAULT NULL) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(concat_ws(' ', 'sluicegate.tasks'::regclass::oid, task, its_name), 0)
$$;

CREATE FUNCTION rules.begin_step(body text) RETURNS void LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    given jsonb := body;
    task bigint := given -> 'seq';
    step bigint := rules.step_lock(task, given ->> 'name');
BEGIN
    -- Another database may have a store with the same numbers, but not with this node.
    IF NOT EXISTS (
        SELECT FROM sluicegate.live WHERE seq = task AND claim = (given -> 'claim')::integer
            AND node || '' = given ->> 'node'
    ) THEN
        PERFORM rules.refuse_step($text${ANOTHER_DATABASE}$text$);
    ELSIF rules.defer_step(false) <> pg_current_xact_id()::xid THEN
        PERFORM rules.refuse_step('begin made only a savepoint, in a transaction that was already'
            ' open: move the call out of that one');
    END IF;

    -- Keeps epochs from rewriting the task's row. Above READ COMMITTED, each would fail the commit.
    PERFORM pg_advisory_xact_lock_shared(rules.step_lock(task));

    -- An earlier try that is still open, as on a frozen node, holds rows that this one may need.
    IF NOT pg_try_advisory_xact_lock(step) THEN
        BEGIN
            PERFORM pg_terminate_backend(pid) FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1 AND granted
                AND (classid::bigint << 32 | objid::bigint) = step
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
        EXCEPTION WHEN insufficient_privilege THEN NULL;  -- Then that try is waited for.
        END;
        PERFORM pg_advisory_xact_lock(step);
    END IF;
    PERFORM rules.refuse_if_recorded(task, given ->> 'name');
    PERFORM set_config('sluicegate.step', 'begun', true);
END $$;

CREATE FUNCTION rules.end_step(body text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('sluicegate.step', true) IS DISTINCT FROM 'begun' THEN
        PERFORM rules.refuse_step('the function ended the transaction itself: raise to roll back,'
            ' and return to commit');
    END IF;
    PERFORM set_config('sluicegate.step', body, true);
END $$;

-- Refuses a step that an earlier try has recorded. The handler never sees this refusal, as the node
-- then reads that record and returns its outcome.
CREATE FUNCTION rules.refuse_if_recorded(task bigint, its_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.refuse_step('an earlier try has been recorded') FROM sluicegate.records
    WHERE (seq, name, number) = (task, its_name, 0) AND type = 'step' AND NOT is_void;
END $$;

-- Writes the step's record inside the COMMIT, if the run still has its claim.
CREATE FUNCTION rules.record_step(given jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    now bigint := rules.clock();
    earlier jsonb;
BEGIN
    LOOP
        BEGIN  -- A failure lets go of both rows; see _facts.sql.
            PERFORM FROM sluicegate.live, sluicegate.journals
            WHERE live.seq = task AND claim = (given -> 'claim')::integer AND {IS_CLAIMED}
                AND journals.seq = task
            FOR NO KEY UPDATE NOWAIT;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.001);
        END;
    END LOOP;
    IF NOT FOUND THEN
        PERFORM rules.refuse_step('the run has lost its task');
    END IF;
    PERFORM rules.refuse_if_recorded(task, given ->> 'name');

    DELETE FROM sluicegate.records WHERE (seq, name, number) = (task, given ->> 'name', 0)
    RETURNING CASE WHEN NOT is_void
        THEN jsonb_build_object('tries', tries + 1, 'seconds_ago', (now - started_at) / 1e6) END
    INTO earlier;
    PERFORM rules.insert_facts(jsonb_build_array(given || coalesce(earlier, '{}')), now);
    PERFORM rules.sync_writes();
END $$;

-- Releases share the one trigger, so this name carries the format and no version.
CREATE OR REPLACE FUNCTION sluicegate.record_at_commit_{FORMAT}() RETURNS trigger
LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    step text := coalesce(current_setting('sluicegate.step', true), '');
BEGIN
    IF current_query() ~* '\mSET\s+CONSTRAINTS\M' THEN  -- This is no commit.
        PERFORM rules.defer_step(false);
    ELSIF step IN ('', 'begun') THEN
        PERFORM rules.refuse_step('a commit came before the step''s record: begin must open a'
            ' transaction, and the function must not commit');
    ELSIF NOT new.is_last THEN  -- The function's deferred checks may wait, so they go first.
        PERFORM rules.defer_step(true);
    ELSE
        PERFORM rules.record_step(step::jsonb);
    END IF;
    RETURN NULL;
END $$;

DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'sluicegate.open_steps'::regclass) THEN
        CREATE CONSTRAINT TRIGGER record_at_commit AFTER INSERT ON sluicegate.open_steps
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION sluicegate.record_at_commit_{FORMAT}();
        ALTER TABLE sluicegate.open_steps ENABLE ALWAYS TRIGGER record_at_commit;
    END IF;
END $$;
