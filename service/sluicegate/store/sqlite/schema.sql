-- The tables and indexes of a new store. A migration takes from here those that an older store
-- lacks. Times are microseconds since 1970. meta, note, input, result, error, traceback, logs and
-- progress are JSON.

-- The store ---------------------------------------------------------------------------------------

-- The one row of values that belong to the whole store.
CREATE TABLE store (
    oldest_code  INTEGER NOT NULL,  -- Code of format 2 refuses the store by this number.
    turns        INTEGER NOT NULL DEFAULT 0,  -- The latest turn of any group.
    group_limit  INTEGER,  -- The lowest that any node has.
    schedules    INTEGER NOT NULL DEFAULT 0,  -- How many schedules there are.
    rolled_up_to INTEGER NOT NULL DEFAULT 0  -- The rollups include endings up to this time.
);
INSERT INTO store (oldest_code) VALUES ({FORMAT});

-- The one secret that signs grants, and the cursors of scoped callers.
CREATE TABLE secrets (
    secret TEXT PRIMARY KEY DEFAULT (hex(randomblob(32)))
) WITHOUT ROWID;
INSERT INTO secrets DEFAULT VALUES;

-- Tasks -------------------------------------------------------------------------------------------

-- What was submitted. Each task also has one row in `live` or in `endings`.
CREATE TABLE tasks (
    -- Never reused, so a stale claim can match no later task.
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,
    id          TEXT NOT NULL,
    kind        TEXT NOT NULL,
    priority    INTEGER NOT NULL,
    key         TEXT,
    group_name  TEXT,
    accepted_at INTEGER NOT NULL,
    parent      INTEGER,
    root        INTEGER,
    level       INTEGER NOT NULL DEFAULT 1,  -- The depth in the tree, from 1.
    record      TEXT,  -- The parent's record that made this child. An undo has none.
    is_named    INTEGER NOT NULL DEFAULT 0,  -- The input is an object by parameter name.
    meta        TEXT,
    note        TEXT,
    input       TEXT NOT NULL,
    -- The parent's code no longer asks for this child, so its ending fails no record.
    is_dropped  INTEGER NOT NULL DEFAULT 0,
    -- What was submitted, once `input` has been replaced. A resend is compared with these.
    first_input    TEXT,
    first_is_named INTEGER,
    restarts       INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX tasks_by_id ON tasks (id);
CREATE INDEX tasks_by_parent ON tasks (parent) WHERE parent IS NOT NULL;
-- For filters. The service's own keys begin with a space.
CREATE INDEX tasks_by_key ON tasks (ltrim(key)) WHERE key IS NOT NULL;
CREATE INDEX tasks_by_group ON tasks (group_name) WHERE group_name IS NOT NULL;

-- Unfinished tasks. The row is narrow because every change of state rewrites it.
CREATE TABLE live (
    seq          INTEGER PRIMARY KEY,
    kind         TEXT NOT NULL,
    state        TEXT NOT NULL DEFAULT 'Queued',  -- See `SHOWN_STATE` in constants.py.
    blockers     INTEGER NOT NULL,  -- The bits of `Blocker`. A ready task has none.
    rank         INTEGER NOT NULL,  -- Lowest goes first: -2 * priority, less 1 for a child.
    key          TEXT,
    group_name   TEXT,  -- NULL for an undo, which no group holds back.
    expires_at   INTEGER,
    first_sent   INTEGER,  -- When the first task that it debounces was sent.
    node         TEXT,
    claim        INTEGER NOT NULL DEFAULT 0,  -- How many times it has been claimed.
    attempt      INTEGER NOT NULL DEFAULT 0,
    failures     INTEGER NOT NULL DEFAULT 0,
    crashes      INTEGER NOT NULL DEFAULT 0,
    size         INTEGER NOT NULL,  -- The bytes of its payloads.
    run_at       INTEGER NOT NULL,
    started_at   INTEGER,
    retried_at   INTEGER,  -- When it was queued again after an ending.
    parent       INTEGER,
    has_journal  INTEGER NOT NULL DEFAULT 0,
    claimed_from TEXT,  -- The state before the claim, unless that was Queued.
    verdict      TEXT,  -- The next state, once children and undos are over.
    wait_reason  TEXT,
    wait_detail  TEXT,
    cleanup      TEXT,
    error        TEXT,
    held_claim   INTEGER,  -- A delayed task is held if this is its latest claim.
    held_at      INTEGER,  -- The start of an unbroken series of held claims.
    timed_at     INTEGER,  -- When its wait and its expiry were counted from. See _rewind.sql.
    parked_by    TEXT DEFAULT '',  -- The version of the code that last parked it.
    is_ahead     INTEGER NOT NULL DEFAULT 0,  -- Claimed ahead, and not known to have started.
    ran_on       TEXT,  -- The name of the node that claimed it last, which may since have left.
    cancelled_at INTEGER
);
-- A blocked task is not in this index, so a claim never walks past it.
CREATE INDEX live_ready ON live (kind, rank)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL;
CREATE INDEX live_ready_in_group ON live (group_name, kind, rank)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NOT NULL;
CREATE INDEX live_expiring ON live (expires_at) WHERE expires_at IS NOT NULL AND attempt = 0;
CREATE INDEX live_by_key_and_kind ON live (key, kind) WHERE key IS NOT NULL;
CREATE INDEX live_ready_since ON live (kind, run_at) WHERE node IS NULL AND blockers = 0;
-- The numbers in these conditions are bits of `Blocker`.
CREATE INDEX live_delayed ON live (run_at) WHERE blockers & 1;
CREATE INDEX live_suspects ON live (node) WHERE blockers & 8;
CREATE INDEX live_by_key ON live (key, blockers & 2) WHERE key IS NOT NULL;
CREATE INDEX live_by_node ON live (node, state) WHERE node IS NOT NULL;
CREATE INDEX live_by_parent ON live (parent) WHERE parent IS NOT NULL;
CREATE INDEX live_to_review ON live (seq) WHERE blockers & 32;
CREATE INDEX live_by_error ON live (json_extract(error, '$.type')) WHERE error IS NOT NULL;
CREATE INDEX live_retried ON live (seq) WHERE failures > 0;
CREATE INDEX live_held ON live (held_at) WHERE held_claim = claim;
CREATE INDEX live_timed ON live (timed_at)
    WHERE timed_at IS NOT NULL AND (blockers & 1 <> 0 OR (expires_at IS NOT NULL AND attempt = 0));
CREATE INDEX live_parked ON live (kind, parked_by)
    WHERE wait_reason = 'signal' AND blockers & 17 <> 0;
-- For filters by the reason to wait. A task that is simply ready is not in this index.
CREATE INDEX live_waiting ON live (kind, state, CASE
    WHEN blockers & 1 <> 0 AND held_claim = claim THEN 'code'
    WHEN blockers & 17 <> 0
        AND wait_reason IN ('time', 'signal', 'children', 'undo', 'quota') THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;

-- Finished tasks.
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
    is_child   INTEGER NOT NULL DEFAULT 0,
    cleanup    TEXT,
    error      TEXT,
    result     TEXT,
    ran_on     TEXT,  -- Only a success has it.
    is_kept    INTEGER NOT NULL DEFAULT 0  -- A prune has found that a failed undo keeps it.
);
CREATE INDEX endings_by_state ON endings (state, kind, is_child);
CREATE INDEX endings_by_time ON endings (ended_at) WHERE NOT is_child;
-- Groups the failures for the overview.
CREATE INDEX failures ON endings (kind, json_extract(error, '$.type'), ended_at, is_child)
    WHERE state = 'Failed';
CREATE INDEX child_endings_by_time ON endings (ended_at) WHERE is_child;
CREATE INDEX endings_by_error ON endings (json_extract(error, '$.type')) WHERE error IS NOT NULL;
CREATE INDEX endings_by_kind_and_time ON endings (kind, ended_at) WHERE NOT is_child AND NOT is_kept;

-- Attempts that did not succeed. A running or successful one is read from its task.
CREATE TABLE attempts (
    seq        INTEGER NOT NULL,
    number     INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at   INTEGER NOT NULL,
    outcome    TEXT NOT NULL,
    cleanup    TEXT,
    error      TEXT,
    traceback  TEXT,
    logs       TEXT,
    ran_on     TEXT,
    PRIMARY KEY (seq, number)
);

-- The retries by hand, each under the number of the attempt that it leads to.
CREATE TABLE retries (
    seq           INTEGER NOT NULL,
    number        INTEGER NOT NULL,
    retried_at    INTEGER NOT NULL,
    from_step     TEXT,
    has_new_input INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (seq, number)
) WITHOUT ROWID;

-- Each task's latest progress, kept apart so that a report rewrites no other row.
CREATE TABLE reports (
    seq      INTEGER PRIMARY KEY,
    attempt  INTEGER NOT NULL,
    progress TEXT NOT NULL
);

-- Ids that were sent with `unique`, and were answered with a task that was already there.
CREATE TABLE aliases (
    id      TEXT PRIMARY KEY,
    seq     INTEGER NOT NULL,
    sent_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX aliases_by_time ON aliases (sent_at);

-- Final endings that the `done` hooks have yet to see. Each has its own copy of the task, as JSON,
-- because the task may be retried or deleted first.
CREATE TABLE announcements (
    number   INTEGER PRIMARY KEY AUTOINCREMENT,
    kind     TEXT NOT NULL,
    node     TEXT,
    size     INTEGER NOT NULL,
    snapshot TEXT NOT NULL
);
CREATE INDEX announcements_by_node ON announcements (node, number);

-- Nodes -------------------------------------------------------------------------------------------

-- The processes that hold a lease, and so may claim tasks.
CREATE TABLE nodes (
    id             TEXT PRIMARY KEY,
    name           TEXT NOT NULL,
    concurrency    INTEGER NOT NULL,
    timeout        INTEGER NOT NULL,
    started_at     INTEGER NOT NULL,
    seen_at        INTEGER NOT NULL,
    expires_at     INTEGER NOT NULL,
    format         INTEGER NOT NULL DEFAULT 1,
    group_limit    INTEGER,
    hang_timeout   INTEGER NOT NULL DEFAULT 0,
    declared       TEXT NOT NULL DEFAULT '[]',  -- The node's kinds, in any queue.
    retention      INTEGER,
    has_done_hook  INTEGER NOT NULL DEFAULT 0,
    tried_holds_to INTEGER NOT NULL DEFAULT 0  -- The latest `held_at` that it has tried.
) WITHOUT ROWID;

-- Every commit compiles this trigger, and only connections of this format have its function. So a
-- process of an earlier format that still has the store open fails, with this name as its error.
CREATE TRIGGER format_guard BEFORE DELETE ON nodes WHEN 0 BEGIN
    SELECT upgrade_sluicegate_to_use_format_3();
END;

-- The kinds that each node runs, with the limits that its code declares.
CREATE TABLE node_kinds (
    kind        TEXT NOT NULL,
    node        TEXT NOT NULL,
    process     INTEGER NOT NULL,
    rerun       INTEGER NOT NULL,
    max_running INTEGER,
    max_starts  INTEGER,
    period      INTEGER,
    version     TEXT,
    PRIMARY KEY (kind, node)
) WITHOUT ROWID;

-- What the nodes of each kind have declared. A row outlasts those nodes.
CREATE TABLE kinds (
    kind          TEXT PRIMARY KEY,
    retention     INTEGER NOT NULL,
    has_done_hook INTEGER NOT NULL
) WITHOUT ROWID;

-- Nodes that others removed for dead, and that have not come back.
CREATE TABLE lost_nodes (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    seen_at    INTEGER NOT NULL,
    lost_at    INTEGER NOT NULL,
    tasks      INTEGER NOT NULL  -- How many were taken from it.
) WITHOUT ROWID;

-- Sharing out the workers -------------------------------------------------------------------------

-- Each kind has a lane, which counts its tasks by state. The head and the turn concern only tasks
-- with no group. No ready task comes before the head, and with no head none is ready.
CREATE TABLE lanes (
    kind             TEXT PRIMARY KEY,
    head_rank        INTEGER,
    head_seq         INTEGER,
    turn             INTEGER NOT NULL DEFAULT 0,
    queued           INTEGER NOT NULL DEFAULT 0,
    queued_children  INTEGER NOT NULL DEFAULT 0,
    running          INTEGER NOT NULL DEFAULT 0,
    cancelling       INTEGER NOT NULL DEFAULT 0,
    waiting          INTEGER NOT NULL DEFAULT 0,
    sleeping         INTEGER NOT NULL DEFAULT 0,
    waiting_children INTEGER NOT NULL DEFAULT 0,
    unwinding        INTEGER NOT NULL DEFAULT 0,
    succeeded        INTEGER NOT NULL DEFAULT 0,
    failed           INTEGER NOT NULL DEFAULT 0,
    cancelled        INTEGER NOT NULL DEFAULT 0,
    turns            TEXT NOT NULL DEFAULT '{}'  -- As in `group_lanes`.
) WITHOUT ROWID;

-- A group has a lane for each kind of which it has an unfinished task.
CREATE TABLE group_lanes (
    group_name    TEXT NOT NULL,
    kind          TEXT NOT NULL,
    turn          INTEGER NOT NULL,  -- Its turn at each level that is not in `turns`.
    head_rank     INTEGER,  -- The rank of its first ready task.
    is_held       INTEGER NOT NULL DEFAULT 0,  -- The group is paused, or at its limit or rate.
    tasks         INTEGER NOT NULL DEFAULT 0,
    queued        INTEGER NOT NULL DEFAULT 0,
    running       INTEGER NOT NULL DEFAULT 0,  -- The tasks that a node has.
    capacity_used INTEGER NOT NULL DEFAULT 0,
    turns         TEXT NOT NULL DEFAULT '{}',  -- JSON, by level, which is a priority negated.
    -- Within a level, the lowest goes first.
    head_turn     INTEGER AS (coalesce(json_extract(turns, '$.' || ((head_rank + 1) >> 1)), turn)),
    PRIMARY KEY (group_name, kind)
) WITHOUT ROWID;
-- A lane that can give nothing is not in this index, so a claim never walks past it.
CREATE INDEX group_lanes_open ON group_lanes (kind, (head_rank + 1) >> 1, head_turn)
    WHERE head_rank IS NOT NULL AND NOT is_held;

-- Limits set at run time, for a kind or a group. NULL leaves the code's own in force.
CREATE TABLE limits (
    is_group    INTEGER NOT NULL,
    name        TEXT NOT NULL,
    is_paused   INTEGER NOT NULL DEFAULT 0,
    max_running INTEGER,
    max_starts  INTEGER,
    period      INTEGER,
    capacity    INTEGER,
    PRIMARY KEY (is_group, name)
) WITHOUT ROWID;

-- The starts that still count against a rate, in one row for each claim. They are numbered, so two
-- lookups count them.
CREATE TABLE starts (
    kind       TEXT NOT NULL,
    first      INTEGER NOT NULL,
    last       INTEGER NOT NULL,
    frees_at   INTEGER NOT NULL,
    counted_at INTEGER NOT NULL DEFAULT 0,  -- Shows when the clock has gone back.
    PRIMARY KEY (kind, first)
) WITHOUT ROWID;
CREATE INDEX starts_by_expiry ON starts (frees_at);
CREATE INDEX starts_by_time ON starts (counted_at);

-- Quotas ------------------------------------------------------------------------------------------

-- What the latest node to start declared, and the counts. `limits` has what was set at run time.
CREATE TABLE quotas (
    name          TEXT PRIMARY KEY,
    max_running   INTEGER,
    max_units     INTEGER,
    period        INTEGER,
    running       INTEGER NOT NULL DEFAULT 0,
    offered       INTEGER NOT NULL DEFAULT 0,
    offered_units INTEGER NOT NULL DEFAULT 0,
    spent         INTEGER NOT NULL DEFAULT 0,  -- The sum of its `quota_spends`.
    turn          INTEGER NOT NULL DEFAULT 0,  -- The latest that has been served.
    held_at       INTEGER,  -- Shows when the clock has gone back.
    held_until    INTEGER
) WITHOUT ROWID;

-- Each set of quotas that a step may be waiting for, as their names with spaces between.
CREATE TABLE quota_lines (line TEXT PRIMARY KEY) WITHOUT ROWID;

-- The steps that have a slot in each quota that they use. With no claim, the slots are an offer.
CREATE TABLE quota_slots (
    seq   INTEGER NOT NULL,
    name  TEXT NOT NULL,
    claim INTEGER,
    since INTEGER NOT NULL,
    uses  TEXT NOT NULL,
    PRIMARY KEY (seq, name)
) WITHOUT ROWID;

-- The units that still count against a rate.
CREATE TABLE quota_spends (
    quota    TEXT NOT NULL,
    spent_at INTEGER NOT NULL,
    units    INTEGER NOT NULL,
    PRIMARY KEY (quota, spent_at)
) WITHOUT ROWID;

-- Schedules ---------------------------------------------------------------------------------------

-- A schedule's `origin` is 'set', 'declared', or 'undeclared' once no node declares it any more.
CREATE TABLE schedules (
    name        TEXT PRIMARY KEY,
    version     TEXT NOT NULL,
    origin      TEXT NOT NULL,
    timing      TEXT NOT NULL,
    catch_up    INTEGER NOT NULL,
    is_paused   INTEGER NOT NULL DEFAULT 0,
    settled_at  INTEGER NOT NULL,  -- Every tick up to this time has been submitted or skipped.
    next_at     INTEGER,  -- The first tick after that, once a node has worked it out.
    due_at      INTEGER,  -- When a node should next look at the schedule.
    held_by     TEXT,  -- Why the tick at `next_at` waits.
    tried_at    INTEGER,
    last_at     INTEGER,
    last_task   TEXT,
    skipped     INTEGER NOT NULL DEFAULT 0,
    skipped_at  INTEGER,
    skipped_for TEXT,
    kind        TEXT NOT NULL,
    group_name  TEXT,
    is_named    INTEGER NOT NULL,
    input       TEXT NOT NULL,
    begins_at   INTEGER NOT NULL DEFAULT 0,  -- When its times were defined.
    ran         TEXT NOT NULL DEFAULT '[]',  -- A `TickHistory`, in case the clock goes back.
    priority    INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX schedules_by_due_time ON schedules (due_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared';
CREATE INDEX schedules_held ON schedules (tried_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared' AND held_by IS NOT NULL;
CREATE INDEX schedules_by_group ON schedules (group_name, name) WHERE group_name IS NOT NULL;
CREATE INDEX schedules_by_settled_time ON schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';

-- The nodes whose code declares the stored version of a schedule.
CREATE TABLE declarers (
    name TEXT NOT NULL,
    node TEXT NOT NULL,
    PRIMARY KEY (name, node)
);
CREATE INDEX declarers_by_node ON declarers (node);

-- Trees -------------------------------------------------------------------------------------------

-- A task has a journal from its first record, output or signal until it is pruned.
CREATE TABLE journals (
    seq             INTEGER PRIMARY KEY,
    changes         INTEGER NOT NULL DEFAULT 0,  -- Rises when a record is made or done.
    size            INTEGER NOT NULL DEFAULT 0,  -- About how many bytes a prune has to delete.
    children        INTEGER NOT NULL DEFAULT 0,  -- Children and undos that have not ended.
    descendants     INTEGER NOT NULL DEFAULT 0,  -- The tasks under it since it last started afresh.
    unread          INTEGER NOT NULL DEFAULT 0,  -- Signals that wait for a receive.
    worst_cleanup   INTEGER NOT NULL DEFAULT 0,  -- The worst CLEANUP_RANK of its descendants.
    has_undone      INTEGER NOT NULL DEFAULT 0,
    tree_has_undone INTEGER NOT NULL DEFAULT 0,
    pruned_id       TEXT,  -- A deleted task's id, while it has children or rows.
    new_input_at    INTEGER NOT NULL DEFAULT 0,  -- `changes` when a retry last replaced the input.
    detached_to     INTEGER,  -- Children up to this seq are from before a restart, and get pruned.
    kept_to         INTEGER NOT NULL DEFAULT 0,  -- Failed undos keep those up to this seq.
    earlier_chunks  INTEGER NOT NULL DEFAULT 0  -- The last chunk's number at the last restart.
);
CREATE INDEX journals_detached ON journals (seq) WHERE detached_to > kept_to;
CREATE INDEX journals_pruned ON journals (seq) WHERE pruned_id IS NOT NULL;

-- A record is what a durable call left behind, so that a replay can return the same.
CREATE TABLE records (
    seq           INTEGER NOT NULL,
    name          TEXT NOT NULL,
    number        INTEGER NOT NULL,
    type          TEXT NOT NULL,
    place         INTEGER NOT NULL,  -- The journal's `changes` when the record was made.
    change        INTEGER NOT NULL,  -- The journal's `changes` when it last changed.
    started_at    INTEGER NOT NULL,
    deadline      INTEGER,
    ended_at      INTEGER,  -- Set once the record is done.
    has_failed    INTEGER NOT NULL DEFAULT 0,
    is_void       INTEGER NOT NULL DEFAULT 0,  -- The next attempt makes the call again.
    awaited_by    INTEGER,  -- The claim that was parked until it is done.
    total         INTEGER,  -- The columns from here to `requeued_to` are a spawn's or a map's.
    spawned       INTEGER,
    unfinished    INTEGER,
    fails_fast    INTEGER NOT NULL DEFAULT 0,
    first_child   INTEGER,
    last_child    INTEGER,
    first_failure INTEGER,
    requeued_to   INTEGER,  -- The last child queued again since it became void.
    value         TEXT,
    digest        TEXT,  -- A digest of the call's arguments.
    version       TEXT,  -- The version of the code that made the call.
    is_given_up   INTEGER NOT NULL DEFAULT 0,
    signal        INTEGER,  -- The row in `signals` that a receive has taken.
    has_dropped   INTEGER NOT NULL DEFAULT 0,
    tries         INTEGER NOT NULL DEFAULT 1,  -- How often a step's function has ended.
    quota_line    TEXT,  -- The rest is for a step that waits for quotas: see rules/_quotas.sql.
    quota_uses    TEXT,  -- JSON: the units by quota.
    quota_rank    INTEGER,  -- The task's priority, negated.
    quota_turn    INTEGER,
    quota_group   TEXT,
    was_woken     INTEGER NOT NULL DEFAULT 0,  -- Its last wait ended with no offer.
    PRIMARY KEY (seq, name, number)
);
CREATE INDEX records_in_line ON records (quota_line, quota_rank, quota_turn, seq, name)
    WHERE {IS_IN_LINE};
CREATE INDEX records_in_line_by_group ON records (quota_line, quota_rank, quota_group, quota_turn)
    WHERE {IS_IN_LINE};
CREATE INDEX records_by_change ON records (seq, change);
CREATE INDEX records_of_maps ON records (seq) WHERE type = 'map';
CREATE INDEX records_unreceived ON records (seq, name, number)
    WHERE type = 'receive' AND ended_at IS NULL;
CREATE INDEX records_of_backoffs ON records (seq) WHERE type = 'backoff' AND NOT is_void;
CREATE INDEX records_timed ON records (started_at)
    WHERE deadline IS NOT NULL AND (ended_at IS NULL OR type = 'timeout');
CREATE INDEX records_pending ON records (seq)
    WHERE ended_at IS NULL AND type IN ('receive', 'map', 'delay', 'backoff');

-- Cancels that have yet to reach some of a task's children, which are those after `reached`.
CREATE TABLE cancels (
    parent     INTEGER NOT NULL,
    reached    INTEGER NOT NULL,
    last_child INTEGER NOT NULL,
    asked_at   INTEGER NOT NULL,
    record     TEXT NOT NULL,  -- Only this record's children are cancelled, unless it is ''.
    PRIMARY KEY (parent, record)
) WITHOUT ROWID;
CREATE INDEX cancels_in_order ON cancels (asked_at DESC, parent, last_child);

-- Undos that have not started. A child that succeeds passes only its newest undo to its parent, and
-- the next once that has started. So a task's newest row is the latest undo of its own work and of
-- its children's that succeeded.
CREATE TABLE undos (
    number   INTEGER PRIMARY KEY,
    owner    INTEGER NOT NULL,
    added_by INTEGER NOT NULL,  -- The task that registered it, under the name `added_as`.
    added_as TEXT NOT NULL,
    kind     TEXT NOT NULL,
    is_named INTEGER NOT NULL DEFAULT 0,
    input    TEXT NOT NULL,
    is_dropped INTEGER NOT NULL DEFAULT 0  -- A restart dropped this and its owner's earlier ones.
);
CREATE INDEX undos_by_owner ON undos (owner, number);
CREATE INDEX undos_dropped ON undos (number) WHERE is_dropped;

-- An undo that has failed, and not yet succeeded on a retry, is listed under each of its ancestors.
CREATE TABLE failed_undos (
    ancestor INTEGER NOT NULL,
    undo     INTEGER NOT NULL,
    PRIMARY KEY (ancestor, undo)
);
CREATE INDEX failed_undos_by_undo ON failed_undos (undo);

-- A signal that has been received keeps its row, with no value, so that a resend is still known.
CREATE TABLE signals (
    number    INTEGER PRIMARY KEY,
    seq       INTEGER NOT NULL,
    name      TEXT NOT NULL,
    signal_id TEXT NOT NULL,
    sent_at   INTEGER NOT NULL,
    is_read   INTEGER NOT NULL DEFAULT 0,
    value     TEXT,
    request     TEXT,  -- If its sender waits for a reply: a digest of its name and value.
    reply       TEXT,
    is_rejected INTEGER NOT NULL DEFAULT 0,  -- If so, `reply` holds the reason.
    dropped_by  INTEGER,  -- Which restart dropped the record that took it.
    UNIQUE (seq, signal_id)
);
CREATE INDEX signals_unread ON signals (seq, name, number) WHERE NOT is_read;

-- A task's output, in the pieces in which it was emitted.
CREATE TABLE chunks (
    seq     INTEGER NOT NULL,
    number  INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    bytes   INTEGER NOT NULL,  -- The size of the output, up to this chunk.
    anchor  TEXT,  -- The durable call before it. A chunk from a step has none.
    value   TEXT NOT NULL,
    PRIMARY KEY (seq, number)
);

-- Statistics --------------------------------------------------------------------------------------

-- What happened to one kind in one minute. The kind '' is all kinds together.
CREATE TABLE rollups (
    kind       TEXT NOT NULL,
    minute     INTEGER NOT NULL,  -- Counted from 1970.
    accepted   INTEGER NOT NULL,
    succeeded  INTEGER NOT NULL,
    failed     INTEGER NOT NULL,
    cancelled  INTEGER NOT NULL,
    backlog    INTEGER,  -- The most tasks that were seen Queued at once.
    timed      INTEGER NOT NULL,  -- How many tasks the four times below are about.
    total_wait INTEGER NOT NULL,
    max_wait   INTEGER NOT NULL,
    total_run  INTEGER NOT NULL,
    max_run    INTEGER NOT NULL,
    buckets    TEXT NOT NULL DEFAULT '{}',  -- JSON: tasks by bucket, as in w3 for a wait and r7 for a run.
    PRIMARY KEY (kind, minute)
) WITHOUT ROWID;
CREATE INDEX rollups_by_minute ON rollups (minute);

-- How many tasks the rollups have counted as accepted, and not yet as ended.
CREATE TABLE rollup_balances (
    kind       TEXT PRIMARY KEY,
    unfinished INTEGER NOT NULL
) WITHOUT ROWID;

-- What all nodes have ever counted, for /metrics.
CREATE TABLE totals (
    metric TEXT NOT NULL,
    kind   TEXT NOT NULL,
    label  TEXT NOT NULL,
    bucket TEXT NOT NULL,
    events INTEGER NOT NULL,
    micros INTEGER NOT NULL,
    PRIMARY KEY (metric, kind, label, bucket)
) WITHOUT ROWID;

-- Each node's last addition to the totals. A row outlives its node's lease, as a resend may.
CREATE TABLE tallies (
    node    TEXT PRIMARY KEY,
    number  INTEGER NOT NULL,
    sent_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX tallies_by_time ON tallies (sent_at);
