-- Format 2. A task is written once to `tasks`, lives as a narrow row in `live`, and ends as one row
-- in `endings`. Times are microseconds since 1970. meta, note, input, result, error, traceback and
-- progress are JSON. Payloads come last in a row, so that reading the rest never touches them.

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
ALTER TABLE reports RENAME COLUMN token TO claim;
ALTER TABLE nodes ADD COLUMN format INTEGER NOT NULL DEFAULT 1;
UPDATE nodes SET timeout = 0, expires_at = 0;

CREATE TABLE store (
    oldest_code INTEGER NOT NULL  -- Code that knows this format, or a later one, may use the store.
);
INSERT INTO store VALUES (2);

CREATE TABLE tasks (
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,  -- It is never reused, so claims never are.
    id          TEXT NOT NULL,
    kind        TEXT NOT NULL,
    priority    INTEGER NOT NULL,
    key         TEXT,
    accepted_at INTEGER NOT NULL,
    is_named    INTEGER NOT NULL DEFAULT 0,         -- The input is an object by parameter name.
    meta        TEXT,
    note        TEXT,
    input       TEXT NOT NULL
);

CREATE TABLE live (
    seq        INTEGER PRIMARY KEY,
    kind       TEXT NOT NULL,
    state      TEXT NOT NULL DEFAULT 'Queued',
    blockers   INTEGER NOT NULL,            -- Bits: 1 its time, 2 its key, 8 it is a suspect.
    rank       INTEGER NOT NULL,            -- The priority, negated, so that the lowest goes first.
    key        TEXT,
    node       TEXT,
    claim      INTEGER NOT NULL DEFAULT 0,  -- How many times it has been claimed.
    attempt    INTEGER NOT NULL DEFAULT 0,
    failures   INTEGER NOT NULL DEFAULT 0,
    crashes    INTEGER NOT NULL DEFAULT 0,
    size       INTEGER NOT NULL,            -- The bytes of its payloads.
    run_at     INTEGER NOT NULL,
    started_at INTEGER,
    cleanup    TEXT,
    error      TEXT
);

CREATE TABLE endings (
    seq        INTEGER PRIMARY KEY,
    kind       TEXT NOT NULL,
    state      TEXT NOT NULL,
    claim      INTEGER NOT NULL,
    attempt    INTEGER NOT NULL,
    size       INTEGER NOT NULL,
    run_at     INTEGER NOT NULL,
    started_at INTEGER,
    ended_at   INTEGER NOT NULL,
    cleanup    TEXT,
    error      TEXT,
    result     TEXT
);

-- One row for each kind. No ready task of the kind comes before its head, and a lane with no head
-- has no ready task.
CREATE TABLE lanes (
    kind       TEXT PRIMARY KEY,
    head_rank  INTEGER,
    head_seq   INTEGER,
    queued     INTEGER NOT NULL DEFAULT 0,
    running    INTEGER NOT NULL DEFAULT 0,
    cancelling INTEGER NOT NULL DEFAULT 0,
    succeeded  INTEGER NOT NULL DEFAULT 0,
    failed     INTEGER NOT NULL DEFAULT 0,
    cancelled  INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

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
    -priority, (SELECT key FROM tasks WHERE seq = old_tasks.seq), node, token, attempt, failures,
    crashes, length(CAST(input AS BLOB)) + coalesce(length(CAST(note AS BLOB)), 0),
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

-- Step: removing the old tables
DROP TABLE old_tasks;
DROP TABLE counts;

-- Step: building indexes
CREATE UNIQUE INDEX tasks_by_id ON tasks (id);
-- A blocked task is not in live_ready, so a claim never walks past it.
CREATE INDEX live_ready ON live (kind, rank) WHERE node IS NULL AND blockers = 0;
CREATE INDEX live_ready_since ON live (kind, run_at) WHERE node IS NULL AND blockers = 0;
CREATE INDEX live_delayed ON live (run_at) WHERE blockers & 1;
CREATE INDEX live_suspects ON live (node) WHERE blockers & 8;
CREATE INDEX live_by_key ON live (key, blockers & 2) WHERE key IS NOT NULL;
CREATE INDEX live_by_node ON live (node, state) WHERE node IS NOT NULL;
CREATE INDEX endings_by_state ON endings (state, kind);
CREATE INDEX endings_by_time ON endings (ended_at);

UPDATE lanes SET (head_rank, head_seq) = (
    SELECT rank, seq FROM live WHERE node IS NULL AND blockers = 0 AND kind = lanes.kind
    ORDER BY rank, seq LIMIT 1
);
