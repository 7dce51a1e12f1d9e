-- Format 2. A task is written once to `tasks`, lives as a narrow row in `live`, and ends as one row
-- in `endings`. Times are microseconds since 1970. meta, note, input, result, error, traceback and
-- progress are JSON, kept as text because jsonb refuses \u0000 and rewrites numbers.

DROP VIEW sluicegate.next_due, sluicegate.attempt_history, sluicegate.snapshots,
    sluicegate.kind_waits, sluicegate.allowances;
DROP FUNCTION sluicegate.recount, sluicegate.pass_key CASCADE;
DROP FUNCTION sluicegate.settle, sluicegate.remove_node, sluicegate.renew, sluicegate.insert_tasks,
    sluicegate.room, sluicegate.admit, sluicegate.claim, sluicegate.prune, sluicegate.apply_batch,
    sluicegate.clock;
DROP INDEX sluicegate.tasks_ready, sluicegate.tasks_delayed, sluicegate.tasks_staged,
    sluicegate.tasks_keyed, sluicegate.tasks_ended, sluicegate.tasks_by_state;

ALTER TABLE sluicegate.offers RENAME TO node_kinds;
ALTER TABLE sluicegate.nodes ADD COLUMN format integer NOT NULL DEFAULT 1;
-- Any node that is left has died. With this timeout, even a fresh lease has already run out.
UPDATE sluicegate.nodes SET timeout = -1, expires_at = 0;

CREATE TABLE sluicegate.store (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    oldest_code integer NOT NULL,  -- Code that knows this format, or a later one, may use the store.
    commits     bigint NOT NULL
);
INSERT INTO sluicegate.store (oldest_code, commits) VALUES (2, 0);

-- It is always empty. A transaction writes here so that its commit waits for the disk.
CREATE TABLE sluicegate.syncs ();
ALTER TABLE sluicegate.syncs REPLICA IDENTITY FULL;

CREATE TABLE sluicegate.live (
    seq        bigint NOT NULL,
    run_at     bigint NOT NULL,
    started_at bigint,
    blockers   integer NOT NULL,            -- Bits: 1 its time, 2 its key, 4 staged, 8 a suspect.
    rank       integer NOT NULL,            -- The priority, negated, so that the lowest goes first.
    claim      integer NOT NULL DEFAULT 0,  -- How many times it has been claimed.
    attempt    integer NOT NULL DEFAULT 0,
    failures   integer NOT NULL DEFAULT 0,
    crashes    integer NOT NULL DEFAULT 0,
    size       integer NOT NULL,            -- The bytes of its payloads.
    kind       text COLLATE "C" NOT NULL,
    state      text COLLATE "C" NOT NULL DEFAULT 'Queued',
    key        text COLLATE "C",
    node       text COLLATE "C",
    cleanup    text,
    error      text
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000,
    vacuum_truncate = false);

CREATE TABLE sluicegate.endings (
    seq        bigint NOT NULL,
    run_at     bigint NOT NULL,
    started_at bigint,
    ended_at   bigint NOT NULL,
    claim      integer NOT NULL,
    attempt    integer NOT NULL,
    size       integer NOT NULL,
    kind       text COLLATE "C" NOT NULL,
    state      text COLLATE "C" NOT NULL,
    cleanup    text,
    error      text,
    result     text
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE TABLE sluicegate.reports (
    seq      bigint PRIMARY KEY,
    claim    integer NOT NULL,
    progress text NOT NULL
) WITH (fillfactor = 70);

-- One row for each kind. No ready task of the kind comes before its head, and a lane with no head
-- has no ready task. A claim starts at the head, past the dead entries that wait for a vacuum.
CREATE TABLE sluicegate.lanes (
    kind       text COLLATE "C" PRIMARY KEY,
    head_rank  integer,
    head_seq   bigint,
    queued     bigint NOT NULL DEFAULT 0,
    running    bigint NOT NULL DEFAULT 0,
    cancelling bigint NOT NULL DEFAULT 0,
    succeeded  bigint NOT NULL DEFAULT 0,
    failed     bigint NOT NULL DEFAULT 0,
    cancelled  bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 20);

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
    -priority, key, node, token, attempt, failures, crashes,
    octet_length(input) + coalesce(octet_length(note), 0), run_at, started_at, cleanup, error
FROM sluicegate.tasks WHERE ended_at IS NULL;

-- Where a caller had used a schedule's key, there are now two keys, and each needs a holder.
UPDATE sluicegate.live SET blockers = blockers & ~2 WHERE seq IN (
    SELECT min(seq) FROM sluicegate.live WHERE key IS NOT NULL
    GROUP BY key HAVING min(blockers & 2) = 2
);

-- Step: copying endings
INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
    ended_at, cleanup, error, result)
SELECT seq, kind, state, token, attempt,
    octet_length(input) + coalesce(octet_length(note), 0) + coalesce(octet_length(result), 0),
    run_at, started_at, ended_at, cleanup, error, result
FROM sluicegate.tasks WHERE ended_at IS NOT NULL;

INSERT INTO sluicegate.reports (seq, claim, progress)
SELECT seq, token, progress FROM sluicegate.tasks WHERE progress IS NOT NULL;

INSERT INTO sluicegate.lanes (kind, queued, running, cancelling, succeeded, failed, cancelled)
SELECT kind, sum(tasks * (state = 'Queued')::int), sum(tasks * (state = 'Running')::int),
    sum(tasks * (state = 'Cancelling')::int), sum(tasks * (state = 'Succeeded')::int),
    sum(tasks * (state = 'Failed')::int), sum(tasks * (state = 'Cancelled')::int)
FROM sluicegate.counts GROUP BY kind;

-- Step: removing the old columns
DROP TABLE sluicegate.counts;
ALTER TABLE sluicegate.tasks
    DROP run_at, DROP started_at, DROP ended_at, DROP token, DROP attempt, DROP failures,
    DROP crashes, DROP hold, DROP state, DROP node, DROP cleanup, DROP progress, DROP error,
    DROP result,
    ADD is_named boolean NOT NULL DEFAULT false,  -- The input is an object by parameter name.
    ADD meta text;

-- Step: building indexes
ALTER TABLE sluicegate.live ADD PRIMARY KEY (seq);
ALTER TABLE sluicegate.endings ADD PRIMARY KEY (seq);
-- A blocked task is not in live_ready, so a claim never walks past it.
CREATE INDEX live_ready ON sluicegate.live (kind, rank, seq) WHERE node IS NULL AND blockers = 0;
-- Its condition is spelled otherwise, so that the planner can never take it for live_ready.
CREATE INDEX live_ready_since ON sluicegate.live (kind, run_at) WHERE node IS NULL AND blockers + 0 = 0;
CREATE INDEX live_delayed ON sluicegate.live (run_at) WHERE blockers & 1 <> 0;
CREATE INDEX live_staged ON sluicegate.live (seq) WHERE blockers & 4 <> 0;
CREATE INDEX live_suspects ON sluicegate.live (node) WHERE blockers & 8 <> 0;
CREATE INDEX live_by_key ON sluicegate.live (key, (blockers & 2), seq) WHERE key IS NOT NULL;
-- An index on the node would take each claim in its middle, which costs more than at the end.
CREATE INDEX live_claimed ON sluicegate.live (started_at) WHERE node IS NOT NULL;
CREATE INDEX live_cancelling ON sluicegate.live (node) WHERE state = 'Cancelling';
-- It is on -seq, so that the planner can never take it for a way to look up seq.
CREATE INDEX endings_by_state ON sluicegate.endings (state, kind, (-seq));
CREATE INDEX endings_by_time ON sluicegate.endings (ended_at) WITH (deduplicate_items=off);

UPDATE sluicegate.lanes SET (head_rank, head_seq) = (
    SELECT rank, seq FROM sluicegate.live WHERE node IS NULL AND blockers = 0 AND kind = lanes.kind
    ORDER BY rank, seq LIMIT 1
);
