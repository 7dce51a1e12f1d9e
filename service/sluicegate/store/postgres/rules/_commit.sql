-- Commits take turns under one lock, which makes capacity, keys and limits exact and rules out
-- deadlocks. The lock is never held while the disk or a replica is waited for: a commit ends
-- without a sync, and then a second transaction syncs before the node is answered. In between,
-- others can see what a crash could still undo, so every read goes through `sync_after`.
--
-- Rules join with "= ANY (ARRAY[x])". With "= x", a plan made for a small table may read all of it.

-- Makes this transaction's commit wait until what it has written is durable.
CREATE FUNCTION rules.sync_writes() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    -- A cancelled wait for a replica is only a warning, which the driver has to see.
    IF current_setting('client_min_messages') = 'error' THEN
        SET LOCAL client_min_messages = warning;
    END IF;
END $$;

-- Makes this transaction's commit wait until all that it has seen is durable. The write-ahead log
-- is flushed in order, so one small write of our own is enough.
CREATE FUNCTION rules.sync() RETURNS void LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    place tid;
BEGIN
    PERFORM rules.sync_writes();
    INSERT INTO sluicegate.syncs DEFAULT VALUES RETURNING ctid INTO place;
    DELETE FROM sluicegate.syncs WHERE ctid = place;
END $$;

-- Syncs unless the reader knows all commits so far to be durable. Returns how many there are. A
-- staged task is written outside those commits, so the reader also syncs while any task is staged.
CREATE FUNCTION rules.sync_after(durable_commits bigint) RETURNS bigint
LANGUAGE plpgsql {PLANNER} AS $$
DECLARE
    seen bigint;
    first_staged bigint;
BEGIN
    SELECT commits, (SELECT min(seq) FROM rules.staged) INTO seen, first_staged
    FROM sluicegate.store;
    IF seen > durable_commits OR first_staged IS NOT NULL THEN
        PERFORM rules.sync();
    END IF;
    RETURN seen;
END $$;

-- Takes the store's lock, and calls the rule of each command in order.
CREATE FUNCTION rules.apply(
    me text, commands jsonb, OUT now bigint, OUT commits bigint, OUT results json,
    OUT is_news boolean
) LANGUAGE plpgsql {PLANNER} SET lock_timeout = '3s' AS $$
DECLARE
    body jsonb;
    result json;
    answered json[] := '{}';
    marks_before text;
BEGIN
    PERFORM pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0);
    now := rules.clock();
    is_news := false;
    SELECT * INTO commits, marks_before FROM rules.count_commit(now);

    FOR number IN 0 .. jsonb_array_length(commands) - 1 LOOP
        body := commands -> number;
        CASE body ->> 'rule'
            {CALL_EACH_RULE}
        END CASE;
        answered := answered || result;
    END LOOP;

    IF current_setting('sluicegate.marks') <> marks_before THEN
        UPDATE sluicegate.store SET marks = current_setting('sluicegate.marks')::jsonb;
    END IF;

    results := to_json(answered);
    -- A commit that has moved no task is no news to the other nodes.
    is_news := current_setting('sluicegate.is_news', true) = 'yes'
        AND EXISTS (SELECT FROM sluicegate.nodes WHERE id <> me);
END $$;

CREATE FUNCTION rules.note_news() RETURNS text LANGUAGE sql
AS $$ SELECT set_config('sluicegate.is_news', 'yes', true) $$;

-- What the driver calls for each commit. The server frees the lock before it answers, so a node
-- that is frozen or cut off holds none.
CREATE PROCEDURE rules.commit(
    me text, commands jsonb, OUT now bigint, OUT commits bigint, OUT results json
) LANGUAGE plpgsql AS $$
DECLARE
    is_news boolean;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- A rule must see the commit before.
    END IF;

    IF commands #>> '{0,rule}' = 'record' AND jsonb_array_length(commands) = 1 THEN
        SELECT * INTO now, results FROM rules.unlocked_apply(commands);  -- See _facts.sql.
        IF results IS NOT NULL THEN
            PERFORM rules.sync_writes();
            RETURN;
        END IF;
        ROLLBACK;  -- No row may be held while the lock is waited for.
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;

    IF (commands #> '{0,may_stage}')::boolean AND jsonb_array_length(commands) = 1 THEN
        SELECT * INTO now, results, is_news FROM rules.staged_apply(me, commands -> 0);
        IF results IS NULL THEN  -- See _submits.sql.
            ROLLBACK;
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        END IF;
    END IF;

    SET LOCAL synchronous_commit = off;
    IF results IS NULL THEN
        SELECT * INTO now, commits, results, is_news FROM rules.apply(me, commands);
    END IF;
    COMMIT;

    IF is_news THEN  -- NOTIFY holds a global lock through its commit, so it has one to itself.
        PERFORM pg_notify('sluicegate', me);
        COMMIT;
    END IF;

    -- The end of the call commits this, when no statement_timeout can cut the wait short.
    PERFORM rules.sync();
END $$;
