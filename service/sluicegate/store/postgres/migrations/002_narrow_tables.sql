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
ALTER TABLE sluicegate.nodes ADD COLUMN format integer NOT NULL DEFAULT 1,
    ADD COLUMN group_limit integer;
-- Any node that is left has died. With this timeout, even a fresh lease has already run out.
UPDATE sluicegate.nodes SET timeout = -1, expires_at = 0;

CREATE TABLE sluicegate.store (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    oldest_code integer NOT NULL,  -- Code of this format or a later one may use the store.
    commits     bigint NOT NULL,
    turns       bigint NOT NULL DEFAULT 0,  -- No group has a later turn.
    group_limit integer                     -- It is the lowest that any node has.
);
INSERT INTO sluicegate.store (oldest_code, commits) VALUES (2, 0);

-- It is always empty. A transaction writes here so that its commit waits for the disk.
CREATE TABLE sluicegate.syncs ();
ALTER TABLE sluicegate.syncs REPLICA IDENTITY FULL;

CREATE TABLE sluicegate.live (
    seq          bigint NOT NULL,
    run_at       bigint NOT NULL,
    started_at   bigint,
    -- Lowest goes first. It is -2 * priority, less 1 for a child.
    rank         bigint NOT NULL,
    blockers     integer NOT NULL,            -- Its bits are those of `Blocker`.
    claim        integer NOT NULL DEFAULT 0,  -- It has been claimed this many times.
    attempt      integer NOT NULL DEFAULT 0,
    failures     integer NOT NULL DEFAULT 0,
    crashes      integer NOT NULL DEFAULT 0,
    size         integer NOT NULL,            -- Its payloads have this many bytes.
    kind         text COLLATE "C" NOT NULL,
    state        text COLLATE "C" NOT NULL DEFAULT 'Queued',
    key          text COLLATE "C",
    node         text COLLATE "C",
    cleanup      text,
    error        text,
    parent       bigint,
    has_journal  boolean NOT NULL DEFAULT false,
    -- This was its state before the claim, unless that was Queued.
    claimed_from text,
    -- This is its next state, once its children and undos are over.
    verdict      text,
    wait_reason  text,
    retried_at   bigint,                      -- It had ended, and was queued again at this time.
    wait_detail  text,
    group_name   text COLLATE "C",            -- An undo has none here, so no group holds it back.
    expires_at   bigint,
    first_sent   bigint                       -- The first task that it debounces came at this time.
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
    is_child   boolean NOT NULL DEFAULT false,
    kind       text COLLATE "C" NOT NULL,
    state      text COLLATE "C" NOT NULL,
    cleanup    text,
    error      text,
    result     text,
    -- An index on the expression itself could not be counted without reading each row.
    error_type text COLLATE "C"
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE TABLE sluicegate.reports (
    seq      bigint PRIMARY KEY,
    attempt  integer NOT NULL,
    progress text NOT NULL
) WITH (fillfactor = 70);

-- Each kind has a lane, which counts all its tasks. Its head and its turn are for those that have
-- no group. None of those that is ready comes before the head, and with no head none is ready.
-- A claim starts at the head, past the dead entries that wait for a vacuum. In the same way, no
-- open lane of a group comes before `first_level` and `first_turn`.
CREATE TABLE sluicegate.lanes (
    kind             text COLLATE "C" PRIMARY KEY,
    head_rank        bigint,
    head_seq         bigint,
    turn             bigint NOT NULL DEFAULT 0,
    first_level      bigint,
    first_turn       bigint,
    queued           bigint NOT NULL DEFAULT 0,
    queued_children  bigint NOT NULL DEFAULT 0,
    running          bigint NOT NULL DEFAULT 0,
    cancelling       bigint NOT NULL DEFAULT 0,
    waiting          bigint NOT NULL DEFAULT 0,
    sleeping         bigint NOT NULL DEFAULT 0,
    waiting_children bigint NOT NULL DEFAULT 0,
    unwinding        bigint NOT NULL DEFAULT 0,
    succeeded        bigint NOT NULL DEFAULT 0,
    failed           bigint NOT NULL DEFAULT 0,
    cancelled        bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 20);

-- A schedule's `origin` is 'set', 'declared', or 'undeclared' once no node declares it any more.
CREATE TABLE sluicegate.schedules (
    name        text COLLATE "C" PRIMARY KEY,
    version     text NOT NULL,
    origin      text NOT NULL,
    timing      text NOT NULL,
    catch_up    bigint NOT NULL,
    is_paused   boolean NOT NULL DEFAULT false,
    settled_at  bigint NOT NULL,  -- Every tick up to this time has been submitted or skipped.
    next_at     bigint,  -- This is the first tick after that, once a node has worked it out.
    due_at      bigint,  -- A node should look at the schedule then.
    held_by     text,  -- This is why the tick at `next_at` waits.
    tried_at    bigint,
    last_at     bigint,
    last_task   text COLLATE "C",
    skipped     bigint NOT NULL DEFAULT 0,
    skipped_at  bigint,
    skipped_for text,
    kind        text NOT NULL,
    group_name  text COLLATE "C",
    is_named    boolean NOT NULL,
    input       text NOT NULL
);
CREATE INDEX schedules_by_due_time ON sluicegate.schedules (due_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared';
CREATE INDEX schedules_held ON sluicegate.schedules (tried_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared' AND held_by IS NOT NULL;
CREATE INDEX schedules_by_group ON sluicegate.schedules (group_name, name) WHERE group_name IS NOT NULL;
ALTER TABLE sluicegate.store ADD schedules integer NOT NULL DEFAULT 0;

-- These nodes declare the version of a schedule that is stored.
CREATE TABLE sluicegate.declarers (
    name text COLLATE "C" NOT NULL,
    node text NOT NULL,
    PRIMARY KEY (name, node)
);
CREATE INDEX declarers_by_node ON sluicegate.declarers (node);

-- A group has a lane for each kind of which it has an unfinished task.
CREATE TABLE sluicegate.group_lanes (
    turn          bigint NOT NULL,                 -- Within a priority, the lowest goes first.
    head_rank     bigint,                          -- It is that of its first ready task.
    head_seq      bigint,                          -- No ready task of that rank is older.
    tasks         integer NOT NULL,
    queued        integer NOT NULL,
    running       integer NOT NULL,                -- A node has these.
    capacity_used integer NOT NULL,
    is_held       boolean NOT NULL DEFAULT false,  -- The group is paused, or at its limit or rate.
    group_name    text COLLATE "C" NOT NULL,
    kind          text COLLATE "C" NOT NULL,
    PRIMARY KEY (group_name, kind)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);
-- A lane that can give nothing is not in this index, so a claim never walks past it.
CREATE INDEX group_lanes_open ON sluicegate.group_lanes (kind, ((head_rank + 1) >> 1), turn)
    WHERE head_rank IS NOT NULL AND NOT is_held;

-- These were set at run time, for a kind or a group. NULL leaves the code's own in force.
CREATE TABLE sluicegate.limits (
    is_group    boolean NOT NULL,
    name        text COLLATE "C" NOT NULL,
    is_paused   boolean NOT NULL DEFAULT false,
    max_running integer,
    max_starts  integer,
    period      bigint,
    capacity    integer,
    PRIMARY KEY (is_group, name)
);

-- Each id was sent with `unique`, and answered with a task that was already there.
CREATE TABLE sluicegate.aliases (
    id      text COLLATE "C" PRIMARY KEY,
    seq     bigint NOT NULL,
    sent_at bigint NOT NULL
);
CREATE INDEX aliases_by_time ON sluicegate.aliases (sent_at);

-- A task has a journal from its first record, output or signal until it is pruned.
CREATE TABLE sluicegate.journals (
    seq             bigint PRIMARY KEY,
    changes         bigint NOT NULL DEFAULT 0,      -- It rises when a record is made or done.
    size            bigint NOT NULL DEFAULT 0,      -- A prune has about this many bytes to delete.
    children        integer NOT NULL DEFAULT 0,     -- These have not ended. Undos count too.
    descendants     integer NOT NULL DEFAULT 0,     -- Only a root counts these.
    unread          integer NOT NULL DEFAULT 0,     -- This many signals are in the mailbox.
    worst_cleanup   integer NOT NULL DEFAULT 0,     -- It is its descendants' worst CLEANUP_RANK.
    has_undone      boolean NOT NULL DEFAULT false,
    tree_has_undone boolean NOT NULL DEFAULT false,
    pruned_id       text                            -- A deleted task's id, while it has children.
) WITH (fillfactor = 70);
CREATE INDEX journals_pruned ON sluicegate.journals (seq) WHERE pruned_id IS NOT NULL;

-- A record is what a durable call left behind, so that a replay can return the same.
CREATE TABLE sluicegate.records (
    seq           bigint NOT NULL,
    name          text NOT NULL,
    number        integer NOT NULL,
    type          text NOT NULL,
    -- This was the journal's `changes` when it was made.
    place         bigint NOT NULL,
    -- This was the journal's `changes` when it last changed.
    change        bigint NOT NULL,
    started_at    bigint NOT NULL,
    deadline      bigint,
    ended_at      bigint,                          -- It is done once this is set.
    has_failed    boolean NOT NULL DEFAULT false,
    is_void       boolean NOT NULL DEFAULT false,  -- The next attempt does it again.
    awaited_by    integer,                         -- This claim was parked until it is done.
    total         integer,                         -- The rest is for children.
    spawned       integer,
    unfinished    integer,
    fails_fast    boolean NOT NULL DEFAULT false,
    first_child   bigint,
    last_child    bigint,
    first_failure bigint,
    -- Since it became void, children up to this one were queued again.
    requeued_to   bigint,
    value         text,
    PRIMARY KEY (seq, name, number)
) WITH (fillfactor = 70);
-- Its condition is always true. It keeps the planner from using this index to look up a name.
CREATE INDEX records_by_change ON sluicegate.records (seq, change) WHERE change > 0;
CREATE INDEX records_of_maps ON sluicegate.records (seq) WHERE type = 'map';
CREATE INDEX records_unreceived ON sluicegate.records (seq, name, number)
    WHERE type = 'receive' AND ended_at IS NULL;

-- These undos have not started. A child that succeeds makes its parent their owner.
CREATE TABLE sluicegate.undos (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner    bigint NOT NULL,
    added_by bigint NOT NULL,  -- This task registered it, under the next name.
    added_as text NOT NULL,
    kind     text NOT NULL,
    is_named boolean NOT NULL DEFAULT false,
    input    text NOT NULL
);
CREATE INDEX undos_by_owner ON sluicegate.undos (owner, number);

-- An undo that has failed, and not yet succeeded on a retry, is listed under each of its ancestors.
CREATE TABLE sluicegate.failed_undos (
    ancestor bigint NOT NULL,
    undo     bigint NOT NULL,
    PRIMARY KEY (ancestor, undo)
);
CREATE INDEX failed_undos_by_undo ON sluicegate.failed_undos (undo);

-- A signal that has been received keeps its row, with no value, so that a resend is still known.
CREATE TABLE sluicegate.signals (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    seq       bigint NOT NULL,
    name      text NOT NULL,
    signal_id text NOT NULL,
    sent_at   bigint NOT NULL,
    is_read   boolean NOT NULL DEFAULT false,
    value     text,
    UNIQUE (seq, signal_id)
);
CREATE INDEX signals_unread ON sluicegate.signals (seq, name, number) WHERE NOT is_read;

CREATE TABLE sluicegate.chunks (
    seq     bigint NOT NULL,
    number  integer NOT NULL,
    attempt integer NOT NULL,
    bytes   integer NOT NULL,  -- The output has this size, up to this chunk.
    anchor  text,              -- This durable call came before it. A chunk from a step has none.
    value   text NOT NULL,
    PRIMARY KEY (seq, number)
);

-- What happened to one kind in one minute. The kind '' is all kinds together.
CREATE TABLE sluicegate.rollups (
    kind       text COLLATE "C" NOT NULL,
    minute     bigint NOT NULL,  -- It counts from 1970.
    accepted   bigint NOT NULL,
    succeeded  bigint NOT NULL,
    failed     bigint NOT NULL,
    cancelled  bigint NOT NULL,
    backlog    bigint,           -- No more were seen Queued at once.
    timed      bigint NOT NULL,  -- The times are those of this many tasks.
    total_wait bigint NOT NULL,
    max_wait   bigint NOT NULL,
    total_run  bigint NOT NULL,
    max_run    bigint NOT NULL,
    PRIMARY KEY (kind, minute)
) WITH (fillfactor = 70);
CREATE INDEX rollups_by_minute ON sluicegate.rollups (minute);

-- The rollups have counted this many tasks as accepted, and not yet as ended.
CREATE TABLE sluicegate.rollup_balances (
    kind       text COLLATE "C" PRIMARY KEY,
    unfinished bigint NOT NULL
);

-- These nodes were removed by others, and have not come back.
CREATE TABLE sluicegate.lost_nodes (
    id         text COLLATE "C" PRIMARY KEY,
    name       text NOT NULL,
    started_at bigint NOT NULL,
    seen_at    bigint NOT NULL,
    lost_at    bigint NOT NULL,
    tasks      bigint NOT NULL  -- This many were taken from it.
);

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

-- A table that is in a publication cannot be updated until it has its key.
ALTER TABLE sluicegate.live ADD PRIMARY KEY (seq);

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
    run_at, started_at, ended_at, cleanup, error, result, left(split_part(error, '"', 4), 200)
FROM sluicegate.tasks WHERE ended_at IS NOT NULL;

INSERT INTO sluicegate.reports (seq, attempt, progress)
SELECT seq, attempt, progress FROM sluicegate.tasks WHERE progress IS NOT NULL;

INSERT INTO sluicegate.lanes (kind, queued, running, cancelling, succeeded, failed, cancelled)
SELECT kind, sum(tasks * (state = 'Queued')::int), sum(tasks * (state = 'Running')::int),
    sum(tasks * (state = 'Cancelling')::int), sum(tasks * (state = 'Succeeded')::int),
    sum(tasks * (state = 'Failed')::int), sum(tasks * (state = 'Cancelled')::int)
FROM sluicegate.counts GROUP BY kind;

-- The rollups begin now. They have counted every ending up to the mark.
ALTER TABLE sluicegate.store ADD COLUMN rolled_up_to bigint NOT NULL DEFAULT 0;
UPDATE sluicegate.store SET rolled_up_to = coalesce((SELECT max(ended_at) FROM sluicegate.endings), 0);
INSERT INTO sluicegate.rollup_balances (kind, unfinished)
SELECT kind, count(*) FROM sluicegate.live WHERE blockers & 4 = 0 GROUP BY kind;

-- Step: removing the old columns
DROP TABLE sluicegate.counts;
ALTER TABLE sluicegate.tasks
    DROP run_at, DROP started_at, DROP ended_at, DROP token, DROP attempt, DROP failures,
    DROP crashes, DROP hold, DROP state, DROP node, DROP cleanup, DROP progress, DROP error,
    DROP result,
    ADD is_named boolean NOT NULL DEFAULT false,  -- The input is an object by parameter name.
    ADD meta text, ADD parent bigint, ADD root bigint, ADD level integer NOT NULL DEFAULT 1,
    ADD group_name text COLLATE "C",
    ADD record text;  -- This is its name in its parent. An undo has none.

-- Step: building indexes
ALTER TABLE sluicegate.endings ADD PRIMARY KEY (seq);
-- A blocked task is not in live_ready, so a claim never walks past it.
CREATE INDEX live_ready ON sluicegate.live (kind, rank, seq)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL;
CREATE INDEX live_ready_in_group ON sluicegate.live (group_name, kind, rank, seq)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NOT NULL;
CREATE INDEX live_expiring ON sluicegate.live (expires_at)
    WHERE expires_at IS NOT NULL AND attempt = 0;
-- It is on one text, so that the planner can never take it for live_by_key.
CREATE INDEX live_by_key_and_kind ON sluicegate.live ((kind || ' ' || key)) WHERE key IS NOT NULL;
-- Its condition is spelled otherwise, so that the planner can never take it for live_ready.
CREATE INDEX live_ready_since ON sluicegate.live (kind, run_at)
    WHERE node IS NULL AND blockers + 0 = 0;
CREATE INDEX live_delayed ON sluicegate.live (run_at) WHERE blockers & 1 <> 0;
CREATE INDEX live_staged ON sluicegate.live (seq) WHERE blockers & 4 <> 0;
CREATE INDEX live_staged_in_group ON sluicegate.live (group_name)
    WHERE blockers & 4 <> 0 AND group_name IS NOT NULL;
CREATE INDEX live_suspects ON sluicegate.live (node) WHERE blockers & 8 <> 0;
CREATE INDEX live_by_key ON sluicegate.live (key, (blockers & 2), seq) WHERE key IS NOT NULL;
-- An index on the node would take each claim in its middle, which costs more than at the end.
CREATE INDEX live_claimed ON sluicegate.live (started_at) WHERE node IS NOT NULL;
CREATE INDEX live_cancelling ON sluicegate.live (node) WHERE state = 'Cancelling';
-- It is on -seq, so that the planner can never take it for a way to look up seq.
CREATE INDEX endings_by_state ON sluicegate.endings (state, kind, is_child, (-seq));
CREATE INDEX endings_by_time ON sluicegate.endings (ended_at) WITH (deduplicate_items = off)
    WHERE NOT is_child;
CREATE INDEX failures ON sluicegate.endings (kind, error_type, ended_at, is_child, seq)
    WHERE state = 'Failed' AND error_type IS NOT NULL;
CREATE INDEX child_endings_by_time ON sluicegate.endings (ended_at) WHERE is_child;
CREATE INDEX tasks_by_parent ON sluicegate.tasks (parent, (-seq)) WHERE parent IS NOT NULL;
CREATE INDEX live_by_parent ON sluicegate.live (parent) WHERE parent IS NOT NULL;
CREATE INDEX live_to_review ON sluicegate.live (seq) WHERE blockers & 32 <> 0;
-- These serve filters. A plain task that succeeds is in none of them.
CREATE INDEX tasks_by_key ON sluicegate.tasks (ltrim(key), (-seq)) WHERE key IS NOT NULL;
CREATE INDEX tasks_by_group ON sluicegate.tasks (group_name, (-seq)) WHERE group_name IS NOT NULL;
-- An error's type is its first value. A cast to json would fail on some messages.
CREATE INDEX live_by_error ON sluicegate.live (left(split_part(error, '"', 4), 200), (-seq))
    WHERE error IS NOT NULL;
CREATE INDEX endings_by_error ON sluicegate.endings (left(split_part(error, '"', 4), 200), (-seq))
    WHERE error IS NOT NULL;
CREATE INDEX live_held ON sluicegate.live (kind, state, (CASE
    WHEN blockers & 17 <> 0 AND wait_reason IN ('time', 'signal', 'children', 'undo')
        THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END), (-seq)) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;

UPDATE sluicegate.lanes SET (head_rank, head_seq) = (
    SELECT rank, seq FROM sluicegate.live
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL AND kind = lanes.kind
    ORDER BY rank, seq LIMIT 1
);
