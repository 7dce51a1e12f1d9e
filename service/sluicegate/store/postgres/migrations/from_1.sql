-- Brings a store of format 1 up to schema.sql. Format 1 kept all of a task in one row of `tasks`.

DROP VIEW sluicegate.next_due, sluicegate.attempt_history, sluicegate.snapshots,
    sluicegate.kind_waits, sluicegate.allowances;
DROP FUNCTION sluicegate.recount, sluicegate.pass_key CASCADE;
DROP FUNCTION sluicegate.settle, sluicegate.remove_node, sluicegate.renew, sluicegate.insert_tasks,
    sluicegate.room, sluicegate.admit, sluicegate.claim, sluicegate.prune, sluicegate.apply_batch,
    sluicegate.clock;
DROP INDEX sluicegate.tasks_ready, sluicegate.tasks_delayed, sluicegate.tasks_staged,
    sluicegate.tasks_keyed, sluicegate.tasks_ended, sluicegate.tasks_by_state;

ALTER TABLE sluicegate.offers RENAME TO node_kinds;
ALTER INDEX sluicegate.offers_pkey RENAME TO node_kinds_pkey;
ALTER TABLE sluicegate.node_kinds DROP CONSTRAINT offers_node_fkey, ADD version text;
ALTER TABLE sluicegate.nodes RENAME TO node_rows;
ALTER TABLE sluicegate.node_rows
    DROP CONSTRAINT nodes_pkey, ADD epoch bigint NOT NULL DEFAULT 0, ADD PRIMARY KEY (epoch, id),
    ADD format integer NOT NULL DEFAULT 1,
    ADD group_limit integer,
    ADD hang_timeout bigint NOT NULL DEFAULT 0,
    ADD declared text[] NOT NULL DEFAULT '{}',
    ADD retention bigint,
    ADD has_done_hook boolean NOT NULL DEFAULT false,
    ADD tried_holds_to bigint NOT NULL DEFAULT 0,
    ADD rules text;
ALTER TABLE sluicegate.attempts
    ADD logs text,
    ADD ran_on text;
ALTER TABLE sluicegate.starts
    ADD counted_at bigint NOT NULL DEFAULT 0;

{MISSING_TABLES}
INSERT INTO sluicegate.secrets DEFAULT VALUES;

-- Step: copying unfinished tasks
-- A schedule's key gains a space in front, which no caller's key can have.
UPDATE sluicegate.tasks SET key = ' ' || key
WHERE starts_with(key, 'schedule:') AND starts_with(id, substr(key, 10) || '@');

INSERT INTO sluicegate.live (seq, kind, state, blockers, rank, key, node, claim, attempt, failures,
    crashes, size, run_at, started_at, cleanup, error)
SELECT seq, kind, state,
    CASE WHEN state = 'Queued' AND hold <> 0 AND run_at > accepted_at THEN 1 ELSE 0 END
        | CASE WHEN hold >= 2 AND key IS NOT NULL THEN 2 ELSE 0 END
        | CASE WHEN hold = 3 THEN 4 ELSE 0 END | CASE WHEN crashes >= 2 THEN 8 ELSE 0 END,
    -2::bigint * priority, key, node, token, attempt, failures, crashes,
    octet_length(input) + coalesce(octet_length(note), 0), run_at, started_at, cleanup, error
FROM sluicegate.tasks WHERE ended_at IS NULL;

-- Where a caller had used a schedule's key, there are now two keys, and each needs a holder.
UPDATE sluicegate.live SET blockers = blockers & ~2 WHERE seq IN (
    SELECT min(seq) FROM sluicegate.live WHERE key IS NOT NULL
    GROUP BY key HAVING min(blockers & 2) = 2
);

-- Step: copying endings
INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
    ended_at, cleanup, error, result, error_type)
SELECT seq, kind, state, token, attempt,
    octet_length(input) + coalesce(octet_length(note), 0) + coalesce(octet_length(result), 0),
    run_at, started_at, ended_at, cleanup, error, result,
    sluicegate.error_key(sluicegate.error_type(error))
FROM sluicegate.tasks WHERE ended_at IS NOT NULL;

INSERT INTO sluicegate.reports (seq, attempt, progress)
SELECT seq, attempt, progress FROM sluicegate.tasks WHERE progress IS NOT NULL;

INSERT INTO sluicegate.lanes (kind, queued, running, cancelling, succeeded, failed, cancelled)
SELECT kind, sum(tasks * (state = 'Queued')::int), sum(tasks * (state = 'Running')::int),
    sum(tasks * (state = 'Cancelling')::int), sum(tasks * (state = 'Succeeded')::int),
    sum(tasks * (state = 'Failed')::int), sum(tasks * (state = 'Cancelled')::int)
FROM sluicegate.counts GROUP BY kind;

-- The rollups begin now, so they pass over the endings so far.
INSERT INTO sluicegate.store (oldest_code, commits, rolled_up_to)
VALUES ({FORMAT}, 0, coalesce((SELECT max(ended_at) FROM sluicegate.endings), 0));
INSERT INTO sluicegate.rollup_balances (kind, unfinished)
SELECT kind, count(*) FROM sluicegate.live WHERE blockers & 4 = 0 GROUP BY kind;

-- Step: removing the old columns
DROP TABLE sluicegate.counts;
ALTER TABLE sluicegate.tasks
    DROP run_at, DROP started_at, DROP ended_at, DROP token, DROP attempt, DROP failures,
    DROP crashes, DROP hold, DROP state, DROP node, DROP cleanup, DROP progress, DROP error,
    DROP result,
    ADD is_named boolean NOT NULL DEFAULT false,
    ADD meta text, ADD parent bigint, ADD root bigint, ADD level integer NOT NULL DEFAULT 1,
    ADD group_name text COLLATE "C",
    ADD record text, ADD is_dropped boolean NOT NULL DEFAULT false,
    ADD first_input text, ADD first_is_named boolean, ADD restarts integer NOT NULL DEFAULT 0;

-- Step: building indexes
{MISSING_INDEXES}

UPDATE sluicegate.lanes SET (head_rank, head_seq, spans) = (
    SELECT rank, seq, ARRAY[[rank, seq, {LAST_SEQ}]] FROM sluicegate.live
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = lanes.kind
    ORDER BY rank, seq LIMIT 1
);
