-- Times are microseconds since 1970. note, input, result, error, traceback and progress are JSON,
-- kept as text because jsonb refuses \u0000 and rewrites numbers.

CREATE TABLE sluicegate.tasks (
    seq         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    accepted_at bigint NOT NULL,
    run_at      bigint NOT NULL,
    started_at  bigint,
    ended_at    bigint,
    priority    integer NOT NULL,
    token       integer NOT NULL DEFAULT 0,  -- counts claims
    attempt     integer NOT NULL DEFAULT 0,
    failures    integer NOT NULL DEFAULT 0,
    crashes     integer NOT NULL DEFAULT 0,
    hold        integer NOT NULL,            -- 0 nothing, 1 its time, 2 its key, 3 staged
    id          text COLLATE "C" NOT NULL UNIQUE,
    kind        text COLLATE "C" NOT NULL,
    state       text COLLATE "C" NOT NULL DEFAULT 'Queued',
    key         text COLLATE "C",
    node        text,
    cleanup     text NOT NULL DEFAULT 'not_started',
    progress    text,
    error       text,
    note        text,
    input       text NOT NULL,
    result      text
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- Held tasks are not in tasks_ready, so a claim never walks past them.
CREATE INDEX tasks_ready ON sluicegate.tasks (kind, priority DESC, seq)
    WHERE state = 'Queued' AND hold = 0;
CREATE INDEX tasks_delayed ON sluicegate.tasks (run_at) WHERE state = 'Queued' AND hold = 1;
CREATE INDEX tasks_staged ON sluicegate.tasks (seq) WHERE hold = 3;
CREATE INDEX tasks_keyed ON sluicegate.tasks (key, hold, seq)
    WHERE key IS NOT NULL AND ended_at IS NULL;
CREATE INDEX tasks_ended ON sluicegate.tasks (ended_at) WHERE ended_at IS NOT NULL;
-- On -seq, so that the planner can never take it for a way to look up seq.
CREATE INDEX tasks_by_state ON sluicegate.tasks (state, kind, (-seq));

-- Attempts that did not succeed. A running or successful one is read from its task.
CREATE TABLE sluicegate.attempts (
    seq        bigint NOT NULL,
    number     integer NOT NULL,
    started_at bigint NOT NULL,
    ended_at   bigint NOT NULL,
    outcome    text NOT NULL,
    cleanup    text,
    error      text,
    traceback  text,
    PRIMARY KEY (seq, number)
);

CREATE TABLE sluicegate.counts (
    state text COLLATE "C" NOT NULL,
    kind  text COLLATE "C" NOT NULL,
    tasks bigint NOT NULL,
    PRIMARY KEY (state, kind)
) WITH (fillfactor = 20);

CREATE TABLE sluicegate.nodes (
    id          text PRIMARY KEY,
    name        text NOT NULL,
    concurrency integer NOT NULL,
    timeout     bigint NOT NULL,
    started_at  bigint NOT NULL,
    seen_at     bigint NOT NULL,
    expires_at  bigint NOT NULL
);

CREATE TABLE sluicegate.offers (
    kind        text COLLATE "C" NOT NULL,
    node        text NOT NULL REFERENCES sluicegate.nodes ON DELETE CASCADE,
    process     boolean NOT NULL,
    rerun       boolean NOT NULL,
    max_running integer,
    max_starts  integer,
    period      bigint,
    PRIMARY KEY (kind, node)
);

-- Starts that still count against a rate. They are numbered, so counting them is two lookups.
CREATE TABLE sluicegate.starts (
    kind     text COLLATE "C" NOT NULL,
    first    bigint NOT NULL,
    last     bigint NOT NULL,
    frees_at bigint NOT NULL,
    PRIMARY KEY (kind, first)
);
CREATE INDEX starts_by_expiry ON sluicegate.starts (frees_at);

CREATE FUNCTION sluicegate.clock() RETURNS bigint LANGUAGE sql
AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;

-- Staged tasks are left out, so that a caller's open transaction locks no count.
CREATE FUNCTION sluicegate.recount() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- All are upserts, because a nested statement's trigger runs before the outer one's.
    IF TG_OP = 'INSERT' THEN
        INSERT INTO sluicegate.counts
        SELECT state, kind, count(*) FROM new_rows WHERE hold <> 3 GROUP BY 1, 2
        ON CONFLICT (state, kind) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
    ELSIF TG_OP = 'DELETE' THEN
        INSERT INTO sluicegate.counts
        SELECT state, kind, -count(*) FROM old_rows WHERE hold <> 3 GROUP BY 1, 2
        ON CONFLICT (state, kind) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
    ELSE
        INSERT INTO sluicegate.counts
        SELECT state, kind, sum(change) FROM (
            SELECT state, kind, hold, 1 AS change FROM new_rows
            UNION ALL SELECT state, kind, hold, -1 FROM old_rows
        ) moved WHERE hold <> 3 GROUP BY 1, 2 HAVING sum(change) <> 0
        ON CONFLICT (state, kind) DO UPDATE SET tasks = counts.tasks + excluded.tasks;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER count_new AFTER INSERT ON sluicegate.tasks
    REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION sluicegate.recount();
CREATE TRIGGER count_moved AFTER UPDATE ON sluicegate.tasks
    REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows EXECUTE FUNCTION sluicegate.recount();
CREATE TRIGGER count_pruned AFTER DELETE ON sluicegate.tasks
    REFERENCING OLD TABLE AS old_rows EXECUTE FUNCTION sluicegate.recount();

-- A keyed task enters held. Whenever no unfinished task has the key, the oldest one gets it.
CREATE FUNCTION sluicegate.pass_key() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.tasks SET hold = 1 WHERE hold = 2 AND seq = (
        SELECT seq FROM sluicegate.tasks WHERE key = NEW.key AND ended_at IS NULL
        ORDER BY hold, seq LIMIT 1
    );
    RETURN NULL;
END $$;

CREATE TRIGGER pass_key AFTER INSERT OR UPDATE ON sluicegate.tasks FOR EACH ROW
    WHEN (NEW.key IS NOT NULL AND (NEW.hold = 2 OR NEW.ended_at IS NOT NULL))
    EXECUTE FUNCTION sluicegate.pass_key();

-- How many more tasks each offer's limit and rate allow now. NULL is no bound.
CREATE VIEW sluicegate.allowances AS
SELECT kind, node, process, period,
    CASE WHEN max_running IS NOT NULL THEN max_running - (
        SELECT coalesce(sum(tasks), 0)::bigint FROM sluicegate.counts
        WHERE state IN ('Running', 'Cancelling') AND kind = offers.kind
    ) END AS limit_room,
    CASE WHEN max_starts IS NOT NULL THEN max_starts - coalesce(
        (SELECT last FROM sluicegate.starts WHERE kind = offers.kind ORDER BY first DESC LIMIT 1)
        - (SELECT first FROM sluicegate.starts WHERE kind = offers.kind ORDER BY first LIMIT 1) + 1,
        0
    ) END AS rate_room
FROM sluicegate.offers;

-- Where nodes differ, max picks the most hopeful reason: worker, then rate, then limit.
CREATE VIEW sluicegate.kind_waits AS
SELECT kind,
    max(CASE WHEN limit_room <= 0 THEN 'limit' WHEN rate_room <= 0 THEN 'rate' ELSE 'worker' END)
        AS reason
FROM sluicegate.allowances GROUP BY kind;

CREATE VIEW sluicegate.snapshots AS
SELECT tasks.*,
    CASE WHEN hold = 3 AND run_at > accepted_at THEN 'time' WHEN state = 'Queued' THEN
        (SELECT reason FROM sluicegate.kind_waits WHERE kind = tasks.kind)
    END AS kind_waits_for
FROM sluicegate.tasks;

CREATE VIEW sluicegate.attempt_history AS
SELECT id, number, attempts.started_at, attempts.ended_at, outcome, attempts.cleanup,
    attempts.error, traceback
FROM sluicegate.tasks LEFT JOIN sluicegate.attempts USING (seq)
UNION ALL
SELECT id, attempt, started_at, ended_at, CASE WHEN node IS NULL THEN 'succeeded' END,
    CASE WHEN node IS NULL THEN cleanup END, NULL, NULL
FROM sluicegate.tasks WHERE node IS NOT NULL OR state = 'Succeeded';

CREATE VIEW sluicegate.next_due AS
SELECT run_at FROM sluicegate.tasks WHERE state = 'Queued' AND hold = 1 ORDER BY run_at LIMIT 1;

-- The steps of a batch. Each runs under the lock that apply_batch takes.
-- They join with "= ANY (ARRAY[x])": with "= x", a plan made for a small table may read all of it.

CREATE FUNCTION sluicegate.settle(outcomes jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF outcomes @? '$[*] ? (@.ending <> "succeeded")' THEN
        WITH recorded AS (
            INSERT INTO sluicegate.attempts
            SELECT tasks.seq, attempt, started_at, now, ending, outcome.cleanup, outcome.error,
                traceback
            FROM jsonb_to_recordset(outcomes) AS outcome (
                seq bigint, token integer, ending text, cleanup text, error text, traceback text
            ) JOIN sluicegate.tasks
                ON tasks.seq = ANY (ARRAY[outcome.seq]) AND tasks.token = outcome.token
            WHERE node IS NOT NULL AND ending <> 'succeeded'
            RETURNING seq, number
        )
        DELETE FROM sluicegate.attempts USING recorded
        WHERE attempts.seq = ANY (ARRAY[recorded.seq]) AND attempts.number <= recorded.number - 20;
    END IF;

    UPDATE sluicegate.tasks SET
        state = CASE WHEN tasks.state = 'Cancelling' AND outcome.state <> 'Succeeded'
            THEN 'Cancelled' ELSE outcome.state END,
        ended_at = CASE WHEN tasks.state = 'Cancelling' OR outcome.state <> 'Queued' THEN now END,
        node = NULL,
        hold = (delay IS NOT NULL)::integer,
        run_at = coalesce(now + delay, run_at),
        attempt = attempt - (ending IS NULL)::integer,
        failures = failures + coalesce(ending IN ('failed', 'timeout'), false)::integer,
        crashes = crashes + coalesce(ending = 'crashed', false)::integer,
        cleanup = coalesce(outcome.cleanup, tasks.cleanup),
        error = outcome.error,
        result = outcome.result
    FROM jsonb_to_recordset(outcomes) AS outcome (
        seq bigint, token integer, state text, ending text, cleanup text, result text, error text,
        delay bigint
    )
    WHERE tasks.seq = ANY (ARRAY[outcome.seq]) AND tasks.token = outcome.token AND node IS NOT NULL;
END $$;

-- Returns how many tasks the node still had.
CREATE FUNCTION sluicegate.remove_node(gone text, now bigint) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    orphans jsonb;
BEGIN
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'seq', seq, 'token', token, 'ending', 'crashed', 'cleanup', 'unknown',
        'state', CASE WHEN rerun AND crashes + 1 < 3 THEN 'Queued' ELSE 'Failed' END,
        'error', '{"type":"Crashed",'
            || '"message":"the process that ran this task died or stopped answering"}'
    )), '[]') INTO orphans
    FROM sluicegate.tasks JOIN sluicegate.offers USING (kind, node)
    WHERE state IN ('Running', 'Cancelling') AND node = gone;

    PERFORM sluicegate.settle(orphans, now);
    DELETE FROM sluicegate.nodes WHERE id = gone;
    RETURN jsonb_array_length(orphans);
END $$;

-- Returns how many tasks it recovered from dead nodes.
CREATE FUNCTION sluicegate.renew(me text, heartbeat jsonb, now bigint) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    -- If nobody has been heard for a while, the store was out: everyone gets a fresh lease.
    UPDATE sluicegate.nodes SET expires_at = now + timeout
    WHERE (SELECT max(seen_at + timeout / 3) FROM sluicegate.nodes) < now;

    INSERT INTO sluicegate.nodes
    SELECT me, name, concurrency, timeout, now, now, now + timeout
    FROM jsonb_to_record(heartbeat) AS (name text, concurrency integer, timeout bigint)
    ON CONFLICT (id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at;

    INSERT INTO sluicegate.offers
    SELECT kind, me, process, rerun, max_running, max_starts, period
    FROM jsonb_populate_recordset(NULL::sluicegate.offers, heartbeat -> 'offers')
    ON CONFLICT DO NOTHING;

    RETURN (
        SELECT coalesce(sum(sluicegate.remove_node(id, now)), 0)
        FROM sluicegate.nodes WHERE expires_at < now
    );
END $$;

-- Returns the ids that it stored.
CREATE FUNCTION sluicegate.insert_tasks(submissions jsonb, room bigint, staged boolean, now bigint)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    stored text[];
BEGIN
    WITH inserted AS (
        INSERT INTO sluicegate.tasks (id, kind, input, note, priority, key, hold, accepted_at, run_at)
        SELECT id, draft ->> 'kind', draft ->> 'input', note, coalesce(priority, 0), key,
            CASE WHEN staged THEN 3 WHEN key IS NOT NULL THEN 2 ELSE (due > now)::integer END,
            now, due
        FROM jsonb_to_recordset(submissions) AS new (
            id text, draft jsonb, note text, priority integer, key text, delay bigint, run_at bigint
        ), greatest(now + coalesce(delay, 0), run_at) AS due
        WHERE (SELECT seq FROM sluicegate.tasks WHERE id = new.id) IS NULL
        LIMIT greatest(room, 0)
        ON CONFLICT (id) DO NOTHING
        RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO stored FROM inserted;
    RETURN stored;
END $$;

CREATE FUNCTION sluicegate.room(capacity bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN capacity - (SELECT coalesce(sum(tasks), 0) FROM sluicegate.counts WHERE state = 'Queued');
END $$;

-- An id that a caller's open transaction has staged would block the insert. It is set aside instead.
-- Each costs a short wait, so after ten the rest of the batch is set aside untried.
CREATE FUNCTION sluicegate.admit(
    submissions jsonb, capacity bigint, now bigint, OUT admitted text[], OUT contended text[]
) LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    submission jsonb;
BEGIN
    contended := '{}';
    admitted := sluicegate.insert_tasks(submissions, sluicegate.room(capacity), false, now);
EXCEPTION WHEN lock_not_available THEN
    admitted := '{}';
    FOR submission IN SELECT jsonb_array_elements(submissions) LOOP
        BEGIN
            IF cardinality(contended) >= 10 THEN
                RAISE lock_not_available;
            END IF;
            admitted := admitted || sluicegate.insert_tasks(
                jsonb_build_array(submission), sluicegate.room(capacity), false, now
            );
        EXCEPTION WHEN lock_not_available THEN
            contended := contended || (submission ->> 'id');
        END;
    END LOOP;
END $$;

CREATE FUNCTION sluicegate.claim(
    me text, slots integer, process_slots integer, max_bytes integer, now bigint
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    chosen bigint[];
    claims json;
BEGIN
    WITH candidate AS MATERIALIZED (
        SELECT ready.*, process,
            row_number() OVER (PARTITION BY process ORDER BY priority DESC, seq) AS place
        FROM sluicegate.allowances, LATERAL (
            SELECT seq, priority, octet_length(input) AS size FROM sluicegate.tasks
            WHERE state = 'Queued' AND hold = 0 AND kind = allowances.kind
            ORDER BY priority DESC, seq
            LIMIT greatest(
                least(limit_room, rate_room, slots, CASE WHEN process THEN process_slots END), 0
            )
            FOR UPDATE SKIP LOCKED
        ) ready
        WHERE node = me AND (SELECT expires_at FROM sluicegate.nodes WHERE id = me) > now
    )
    SELECT array(
        SELECT seq FROM (
            SELECT seq, sum(size) OVER (ORDER BY priority DESC, seq) - size AS bytes_before
            FROM candidate WHERE NOT process OR place <= process_slots
            ORDER BY priority DESC, seq LIMIT slots
        ) ranked
        WHERE bytes_before < max_bytes
    ) INTO chosen;
    IF chosen = '{}' THEN
        RETURN '[]';
    END IF;

    WITH claimed AS (
        UPDATE sluicegate.tasks SET state = 'Running', node = me, token = token + 1,
            attempt = attempt + 1, started_at = now, error = NULL, progress = NULL
        WHERE seq = ANY (chosen)
        RETURNING seq, token, id, kind, input, attempt, failures, priority
    ), rated AS (
        INSERT INTO sluicegate.starts
        SELECT kind, before + 1, before + started, now + period
        FROM sluicegate.offers,
            LATERAL (SELECT count(*) AS started FROM claimed WHERE kind = offers.kind) batch,
            coalesce((SELECT last FROM sluicegate.starts WHERE kind = offers.kind
                ORDER BY first DESC LIMIT 1), 0) AS before
        WHERE node = me AND period IS NOT NULL AND started > 0
    )
    SELECT json_agg(claimed ORDER BY priority DESC, seq) INTO claims FROM claimed;
    RETURN claims;
END $$;

CREATE FUNCTION sluicegate.prune(ended_before bigint) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    expired bigint[] := array(
        SELECT seq FROM sluicegate.tasks WHERE ended_at <= ended_before
        ORDER BY ended_at LIMIT 500 FOR UPDATE SKIP LOCKED
    );
BEGIN
    DELETE FROM sluicegate.attempts WHERE seq = ANY (expired);
    DELETE FROM sluicegate.tasks WHERE seq = ANY (expired);
    RETURN cardinality(expired);
END $$;

-- Plans are kept for as long as a connection lasts, and a queue's statistics are always out of
-- date. These settings leave the planner only the index lookups that the statements were written for.
CREATE FUNCTION sluicegate.apply_batch(me text, batch jsonb, OUT receipt json, OUT is_news boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET enable_sort = off SET enable_memoize = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '3s'
AS $$
DECLARE
    claim_bytes CONSTANT integer := 4000000;  -- so that an answer arrives well within its timeout
    now bigint;
    admitted text[] := '{}';
    contended text[] := '{}';
    retried text[] := '{}';
    admission json := '{}';
    waits json := '{}';
    known text[] := '{}';
    claims json := '[]';
    recovered integer := 0;
    pruned integer := 0;
BEGIN
    -- Batches take turns. That makes capacity, keys and limits exact, and rules out deadlocks.
    PERFORM pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0);
    now := sluicegate.clock();
    is_news := batch ?| '{reports, outcomes, retries, cancels}';

    IF EXISTS (SELECT FROM sluicegate.tasks WHERE hold = 3) THEN
        UPDATE sluicegate.tasks SET hold = CASE WHEN key IS NULL THEN 1 ELSE 2 END
        WHERE seq = ANY (array(SELECT seq FROM sluicegate.tasks WHERE hold = 3 ORDER BY seq LIMIT 500));
        is_news := true;
    END IF;

    IF batch ? 'heartbeat' THEN
        recovered := sluicegate.renew(me, batch -> 'heartbeat', now);
    END IF;

    IF batch ? 'reports' THEN
        UPDATE sluicegate.tasks SET progress = report.progress
        FROM jsonb_to_recordset(batch -> 'reports') AS report (seq bigint, token integer, progress text)
        WHERE tasks.seq = ANY (ARRAY[report.seq]) AND tasks.token = report.token
            AND node IS NOT NULL;
    END IF;

    IF batch ? 'outcomes' THEN
        PERFORM sluicegate.settle(batch -> 'outcomes', now);
    END IF;

    IF batch ? 'retries' THEN
        WITH requeued AS (
            UPDATE sluicegate.tasks SET state = 'Queued', run_at = now, ended_at = NULL,
                hold = CASE WHEN key IS NULL THEN 0 ELSE 2 END, error = NULL, failures = 0, crashes = 0
            WHERE id = ANY (array(SELECT jsonb_array_elements_text(batch -> 'retries')))
                AND (state IN ('Failed', 'Cancelled')) IS TRUE
            RETURNING id
        )
        SELECT array(SELECT id FROM requeued) INTO retried;
    END IF;

    IF batch ? 'submissions' THEN
        SELECT * INTO admitted, contended
        FROM sluicegate.admit(batch -> 'submissions', (batch -> 'capacity')::bigint, now);
    END IF;

    IF batch ? 'cancels' THEN
        UPDATE sluicegate.tasks SET
            state = CASE state WHEN 'Queued' THEN 'Cancelled' ELSE 'Cancelling' END,
            ended_at = CASE state WHEN 'Queued' THEN now END, error = NULL,
            hold = least(hold, 2)  -- a task whose transaction has only just committed is counted here
        WHERE id = ANY (array(SELECT jsonb_array_elements_text(batch -> 'cancels')))
            AND (state IN ('Queued', 'Running')) IS TRUE;
    END IF;

    IF (SELECT run_at FROM sluicegate.next_due) <= now THEN
        UPDATE sluicegate.tasks SET hold = 0 WHERE seq = ANY (array(
            SELECT seq FROM sluicegate.tasks WHERE state = 'Queued' AND hold = 1 AND run_at <= now
            ORDER BY run_at LIMIT 10000
        ));
    END IF;
    DELETE FROM sluicegate.starts WHERE frees_at <= now;

    IF batch ? 'submissions' THEN
        SELECT coalesce(json_object_agg(id, hold), '{}') INTO admission
        FROM sluicegate.tasks WHERE id = ANY (admitted);
        SELECT coalesce(json_object_agg(kind, reason), '{}') INTO waits FROM sluicegate.kind_waits;
        IF cardinality(admitted) < jsonb_array_length(batch -> 'submissions') THEN
            known := array(SELECT id FROM sluicegate.tasks WHERE id = ANY (array(
                SELECT value ->> 'id' FROM jsonb_array_elements(batch -> 'submissions')
                EXCEPT SELECT unnest(admitted)
            )));
        END IF;
    END IF;

    IF batch ? 'slots' THEN
        claims := sluicegate.claim(
            me, (batch -> 'slots')::integer, coalesce((batch -> 'process_slots')::integer, 0),
            claim_bytes, now
        );
    END IF;

    IF batch ? 'retention' THEN
        pruned := sluicegate.prune(now - (batch -> 'retention')::bigint);
    END IF;

    IF batch ? 'leaving' THEN
        recovered := recovered + sluicegate.remove_node(me, now);
    END IF;

    is_news := (is_news OR admitted <> '{}' OR recovered > 0 OR claims::text <> '[]')
        AND EXISTS (SELECT FROM sluicegate.nodes WHERE id <> me);
    receipt := json_build_object(
        'now', now, 'admitted', admission, 'known', known, 'contended', contended, 'waits', waits,
        'retried', retried, 'claims', claims, 'recovered', recovered, 'pruned', pruned,
        'cancelling', array(
            SELECT json_build_array(seq, token) FROM sluicegate.tasks
            WHERE state = 'Cancelling' AND node = me
        ),
        'held', array(
            SELECT json_build_array(seq, token) FROM sluicegate.tasks
            WHERE batch ? 'heartbeat' AND state IN ('Running', 'Cancelling') AND node = me
        ),
        'due_at', least(
            CASE WHEN octet_length(claims::text) >= claim_bytes THEN now END,
            (SELECT now FROM sluicegate.tasks WHERE hold = 3 LIMIT 1),
            (SELECT run_at FROM sluicegate.next_due),
            (SELECT frees_at FROM sluicegate.starts ORDER BY frees_at LIMIT 1)
        )
    );
END $$;

-- A procedure commits before it answers, so a node that is frozen or cut off holds no lock.
CREATE PROCEDURE sluicegate.commit_batch(me text, batch jsonb, OUT receipt json)
LANGUAGE plpgsql AS $$
DECLARE
    is_news boolean;
BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- each statement must see the batch before
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT * INTO receipt, is_news FROM sluicegate.apply_batch(me, batch);
    COMMIT;
    IF is_news THEN  -- afterwards, because NOTIFY holds a global lock through its commit
        PERFORM pg_notify('sluicegate', me);
    END IF;
END $$;

-- Stores one task in the caller's transaction, taking no lock but its id's. The first batch after
-- that transaction commits counts it and gives it its place.
CREATE FUNCTION sluicegate.stage(submission text, capacity bigint) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    stored text[] := sluicegate.insert_tasks(
        jsonb_build_array(submission::jsonb), sluicegate.room(capacity), true, sluicegate.clock()
    );
BEGIN
    RETURN json_build_array(stored <> '{}', (
        SELECT json_build_array(
            seq, id, kind, state, hold, kind_waits_for, priority, key, attempt, cleanup, progress,
            error, accepted_at, run_at, started_at, ended_at, note, input, result
        ) FROM sluicegate.snapshots WHERE id = submission::jsonb ->> 'id'
    ));
END $$;
