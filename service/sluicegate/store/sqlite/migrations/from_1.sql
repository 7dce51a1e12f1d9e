-- Brings a store of format 1 up to schema.sql. Format 1 kept all of a task in one row of `tasks`.

DROP VIEW attempt_history;
DROP VIEW snapshots;
DROP VIEW kind_waits;
DROP VIEW allowances;
DROP TRIGGER count_new;
DROP TRIGGER count_moved;
DROP TRIGGER forget_pruned;
DROP TRIGGER keep_last_attempts;
DROP TRIGGER pass_key_to_new;
DROP TRIGGER pass_key_on;
ALTER TABLE tasks RENAME TO old_tasks;
ALTER TABLE offers RENAME TO node_kinds;
DELETE FROM reports WHERE token IS NOT (SELECT token FROM old_tasks WHERE seq = reports.seq);
UPDATE reports SET token = (SELECT attempt FROM old_tasks WHERE seq = reports.seq);
ALTER TABLE reports RENAME COLUMN token TO attempt;
UPDATE nodes SET timeout = 0, expires_at = 0;  -- Any node that is left has died.
ALTER TABLE nodes ADD format INTEGER NOT NULL DEFAULT 1;
ALTER TABLE nodes ADD group_limit INTEGER;
ALTER TABLE nodes ADD hang_timeout INTEGER NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD declared TEXT NOT NULL DEFAULT '[]';
ALTER TABLE nodes ADD retention INTEGER;
ALTER TABLE nodes ADD has_done_hook INTEGER NOT NULL DEFAULT 0;
ALTER TABLE node_kinds ADD version TEXT;
ALTER TABLE nodes ADD tried_holds_to INTEGER NOT NULL DEFAULT 0;
ALTER TABLE attempts ADD logs TEXT;
ALTER TABLE attempts ADD ran_on TEXT;
ALTER TABLE starts ADD counted_at INTEGER NOT NULL DEFAULT 0;

{MISSING_TABLES}
INSERT INTO secrets DEFAULT VALUES;

-- Step: copying tasks
-- A schedule's key gains a space in front, which no caller's key can have.
INSERT INTO tasks (seq, id, kind, priority, key, accepted_at, note, input)
SELECT seq, id, kind, priority,
    iif(key GLOB 'schedule:*' AND instr(id, substr(key, 10) || '@') = 1, ' ' || key, key),
    accepted_at, note, input
FROM old_tasks;

DELETE FROM sqlite_sequence WHERE name = 'tasks';
UPDATE sqlite_sequence SET name = 'tasks' WHERE name = 'old_tasks';

-- Step: copying unfinished tasks
INSERT INTO live (seq, kind, state, blockers, rank, key, node, claim, attempt, failures, crashes,
    size, run_at, started_at, cleanup, error)
SELECT seq, kind, state,
    iif(state = 'Queued' AND hold <> 0 AND run_at > accepted_at, 1, 0)
        | iif(hold = 2, 2, 0) | iif(crashes >= 2, 8, 0),
    -2 * priority, (SELECT key FROM tasks WHERE seq = old_tasks.seq), node, token, attempt,
    failures, crashes, length(CAST(input AS BLOB)) + coalesce(length(CAST(note AS BLOB)), 0),
    run_at, started_at, cleanup, error
FROM old_tasks WHERE ended_at IS NULL;

-- Where a caller had used a schedule's key, there are now two keys, and each needs a holder.
UPDATE live SET blockers = blockers & ~2 WHERE seq IN (
    SELECT min(seq) FROM live WHERE key IS NOT NULL GROUP BY key HAVING min(blockers & 2) = 2
);

-- Step: copying endings
INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at, cleanup,
    error, result)
SELECT seq, kind, state, token, attempt,
    length(CAST(input AS BLOB)) + coalesce(length(CAST(note AS BLOB)), 0)
        + coalesce(length(CAST(result AS BLOB)), 0),
    run_at, started_at, ended_at, cleanup, error, result
FROM old_tasks NOT INDEXED WHERE ended_at IS NOT NULL;

INSERT INTO lanes (kind, queued, running, cancelling, succeeded, failed, cancelled)
SELECT kind, sum(tasks * (state = 'Queued')), sum(tasks * (state = 'Running')),
    sum(tasks * (state = 'Cancelling')), sum(tasks * (state = 'Succeeded')),
    sum(tasks * (state = 'Failed')), sum(tasks * (state = 'Cancelled'))
FROM counts GROUP BY kind;

-- The rollups begin now, so they pass over the endings so far.
INSERT INTO store (oldest_code, rolled_up_to)
VALUES ({FORMAT}, coalesce((SELECT max(ended_at) FROM endings), 0));
INSERT INTO rollup_balances (kind, unfinished)
SELECT kind, count(*) FROM live GROUP BY kind;

-- Step: removing the old tables
DROP TABLE old_tasks;
DROP TABLE counts;

-- Step: building indexes
{MISSING_INDEXES}

UPDATE lanes SET (head_rank, head_seq) = (
    SELECT rank, seq FROM live
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = lanes.kind
    ORDER BY rank, seq LIMIT 1
);
