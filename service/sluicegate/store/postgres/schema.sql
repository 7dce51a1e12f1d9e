-- The tables and indexes of a new store. A migration takes from here those that an older store
-- lacks. Times are microseconds since 1970. meta, note, input, result, error, traceback and
-- progress are JSON, kept as text because jsonb refuses \u0000 and rewrites numbers.
--
-- Several indexes are on -seq, so that the planner cannot use them to look up a seq.
--
-- A table NAME_rows is updated all the time, and is used through the view NAME. The view hides no
-- row: it only steers a lookup past old versions. rules/_epochs.sql explains epochs and marks.

-- The store ---------------------------------------------------------------------------------------

-- The one row of values that belong to the whole store.
CREATE TABLE sluicegate.store_rows (
    is_only_row  boolean NOT NULL DEFAULT true,  -- Only the rules of format 2 read this.
    oldest_code  integer NOT NULL,  -- Code of format 2 refuses the store by this number.
    commits      bigint NOT NULL,  -- How many commits there have been.
    turns        bigint NOT NULL DEFAULT 0,  -- The latest turn of any group.
    group_limit  integer,  -- The lowest that any node has.
    schedules    integer NOT NULL DEFAULT 0,  -- How many schedules there are.
    rolled_up_to bigint NOT NULL DEFAULT 0,  -- The rollups include endings up to this time.
    marks        jsonb NOT NULL DEFAULT '{}',
    page         bigint NOT NULL DEFAULT 0,  -- Where this row was when the epoch began.
    stagers      text[] NOT NULL DEFAULT '{}',  -- See `rules.settle_seqs`.
    epoch        bigint PRIMARY KEY DEFAULT 0  -- The commit that began the epoch.
) WITH (fillfactor = 10, vacuum_truncate = false);
INSERT INTO sluicegate.store_rows (oldest_code, commits) VALUES ({FORMAT}, 0);

CREATE FUNCTION sluicegate.stored_marks() RETURNS jsonb
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT marks FROM sluicegate.store_rows ORDER BY epoch DESC LIMIT 1);
END $$;

-- A commit keeps the marks in a setting while it runs. A mark that was never set is 0.
-- In plain SQL, this would be copied into every view, and set up again for every statement.
CREATE FUNCTION sluicegate.mark(name text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((coalesce(
        nullif(current_setting('sluicegate.marks', true), '')::jsonb, sluicegate.stored_marks()
    ) -> name)::bigint, 0);
END $$;

CREATE FUNCTION sluicegate.lower_mark(name text, value bigint) RETURNS text
LANGUAGE plpgsql STRICT AS $$
DECLARE
    marks jsonb := nullif(current_setting('sluicegate.marks', true), '');
BEGIN
    RETURN CASE WHEN value < (marks -> name)::bigint
        THEN set_config('sluicegate.marks', (marks || jsonb_build_object(name, value))::text, true) END;
END $$;

CREATE VIEW sluicegate.store AS
SELECT *, ctid FROM sluicegate.store_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));

-- The one secret that signs grants, and the cursors of scoped callers.
CREATE TABLE sluicegate.secrets (
    secret text PRIMARY KEY DEFAULT gen_random_uuid()::text || gen_random_uuid()::text
);
INSERT INTO sluicegate.secrets DEFAULT VALUES;

-- The highest version here is the store's format.
CREATE TABLE sluicegate.migrations (
    version integer PRIMARY KEY
);

-- Always empty. A transaction writes here so that its commit waits for the disk.
CREATE TABLE sluicegate.syncs ();
ALTER TABLE sluicegate.syncs REPLICA IDENTITY FULL;

-- About how many tasks have been staged since a node last left none. Unlike a row, a sequence can
-- be read and advanced by serializable transactions without a conflict.
CREATE SEQUENCE IF NOT EXISTS sluicegate.stagings MINVALUE 0 START 1;
GRANT ALL ON sluicegate.stagings TO PUBLIC;  -- Only a role that may use the schema can reach it.

-- Always empty. A handler's transaction writes here to set off the trigger in rules/transaction.sql.
CREATE UNLOGGED TABLE sluicegate.open_steps (is_last boolean NOT NULL);
ALTER TABLE sluicegate.open_steps REPLICA IDENTITY FULL;

-- Tasks -------------------------------------------------------------------------------------------

-- An error's type is its first value. Only that is parsed, as a cast of the whole would fail on a
-- message with a NUL. Escaped backslashes and quotes are respelled, so that a quote ends the value.
CREATE FUNCTION sluicegate.error_type(error text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    type text := split_part(error, '"', 4);
BEGIN
    IF strpos(type, E'\\') = 0 THEN
        RETURN type;
    END IF;
    type := split_part(replace(replace(error, E'\\\\', E'\\u005c'), E'\\"', E'\\u0022'), '"', 4);
    -- Text cannot hold a NUL, so ASCII's substitute character stands in for one.
    RETURN ('"' || replace(type, E'\\u0000', E'\\u001a') || '"')::json #>> '{}';
END $$;

-- A type as indexes and `endings.error_type` hold it. A long one would not fit an index entry.
CREATE FUNCTION sluicegate.error_key(type text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    RETURN CASE WHEN length(type) <= 200 THEN type
        ELSE left(type, 200) || encode(sha256(convert_to(type, 'SQL_ASCII')), 'hex') END;
END $$;

-- What was submitted. Each task also has one row in `live` or in `endings`.
CREATE TABLE sluicegate.tasks (
    -- Never reused, so a stale claim can match no later task.
    seq         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    accepted_at bigint NOT NULL,
    priority    integer NOT NULL,
    id          text COLLATE "C" NOT NULL UNIQUE,
    kind        text COLLATE "C" NOT NULL,
    key         text COLLATE "C",
    note        text,
    input       text NOT NULL,
    is_named    boolean NOT NULL DEFAULT false,  -- The input is an object by parameter name.
    meta        text,
    parent      bigint,
    root        bigint,
    level       integer NOT NULL DEFAULT 1,  -- The depth in the tree, from 1.
    group_name  text COLLATE "C",
    record      text,  -- The parent's record that made this child. An undo has none.
    -- The parent's code no longer asks for this child, so its ending fails no record.
    is_dropped  boolean NOT NULL DEFAULT false,
    -- What was submitted, once `input` has been replaced. A resend is compared with these.
    first_input    text,
    first_is_named boolean,
    restarts       integer NOT NULL DEFAULT 0
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX tasks_by_parent ON sluicegate.tasks (parent, (-seq)) WHERE parent IS NOT NULL;
-- For filters. The service's own keys begin with a space.
CREATE INDEX tasks_by_key ON sluicegate.tasks (ltrim(key), (-seq)) WHERE key IS NOT NULL;
CREATE INDEX tasks_by_group ON sluicegate.tasks (group_name, (-seq)) WHERE group_name IS NOT NULL;

-- Unfinished tasks. The row is narrow because every change of state rewrites it.
CREATE TABLE sluicegate.live (
    seq          bigint PRIMARY KEY,
    run_at       bigint NOT NULL,
    started_at   bigint,
    claimed_at   bigint NOT NULL DEFAULT 0,  -- Only for an index. An epoch may move it later.
    rank         bigint NOT NULL,  -- Lowest goes first: -2 * priority, less 1 for a child.
    blockers     integer NOT NULL,  -- The bits of `Blocker`. A ready task has none.
    claim        integer NOT NULL DEFAULT 0,  -- How many times it has been claimed.
    attempt      integer NOT NULL DEFAULT 0,
    failures     integer NOT NULL DEFAULT 0,
    crashes      integer NOT NULL DEFAULT 0,
    size         integer NOT NULL,  -- The bytes of its payloads.
    kind         text COLLATE "C" NOT NULL,
    state        text COLLATE "C" NOT NULL DEFAULT 'Queued',  -- See `SHOWN_STATE` in constants.py.
    key          text COLLATE "C",
    node         text COLLATE "C",
    cleanup      text,
    error        text,
    parent       bigint,
    has_journal  boolean NOT NULL DEFAULT false,
    claimed_from text,  -- The state before the claim, unless that was Queued.
    verdict      text,  -- The next state, once children and undos are over.
    wait_reason  text,
    retried_at   bigint,  -- When it was queued again after an ending.
    wait_detail  text,
    group_name   text COLLATE "C",  -- NULL for an undo, which no group holds back.
    expires_at   bigint,
    first_sent   bigint,  -- When the first task that it debounces was sent.
    held_claim   integer,  -- A delayed task is held if this is its latest claim.
    held_at      bigint,  -- The start of an unbroken series of held claims.
    timed_at     bigint,  -- When its wait and its expiry were counted from. See _rewind.sql.
    parked_by    text DEFAULT '',  -- The version of the code that last parked it.
    is_ahead     boolean NOT NULL DEFAULT false,  -- Claimed ahead, and not known to have started.
    ran_on       text,  -- The name of the node that claimed it last, which may since have left.
    cancelled_at bigint
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000,
    vacuum_truncate = false);
-- A blocked task is not in this index, so a claim never walks past it.
CREATE INDEX live_ready ON sluicegate.live (kind, rank, seq)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NULL;
CREATE INDEX live_ready_in_group ON sluicegate.live (group_name, kind, rank, seq)
    WHERE node IS NULL AND blockers = 0 AND group_name IS NOT NULL;
CREATE INDEX live_expiring ON sluicegate.live (expires_at)
    WHERE expires_at IS NOT NULL AND attempt = 0;
-- On one text, so that the planner cannot use it in place of live_by_key.
CREATE INDEX live_by_key_and_kind ON sluicegate.live ((kind || ' ' || key), (-seq))
    WHERE key IS NOT NULL;
-- The condition is spelled differently, so that it cannot stand in for live_ready.
CREATE INDEX live_ready_since ON sluicegate.live (kind, run_at)
    WHERE node IS NULL AND blockers + 0 = 0;
-- The numbers in these conditions are bits of `Blocker`.
CREATE INDEX live_delayed ON sluicegate.live (run_at) WHERE blockers & 1 <> 0;
CREATE INDEX live_staged ON sluicegate.live (seq) WHERE blockers & 4 <> 0;
CREATE INDEX live_staged_in_group ON sluicegate.live (group_name, seq)
    WHERE blockers & 4 <> 0 AND group_name IS NOT NULL;
CREATE INDEX live_suspects ON sluicegate.live (node) WHERE blockers & 8 <> 0;
CREATE INDEX live_by_key ON sluicegate.live (key, (blockers & 2), (seq + 0)) WHERE key IS NOT NULL;
-- An index on the node would take each claim in its middle, which costs more than at the end.
CREATE INDEX live_claimed ON sluicegate.live ((claimed_at + 0)) WHERE node IS NOT NULL;
CREATE INDEX live_cancelling ON sluicegate.live (node, claimed_at) WHERE state = 'Cancelling';
CREATE INDEX live_by_parent ON sluicegate.live (parent, (-seq)) WHERE parent IS NOT NULL;
CREATE INDEX live_to_review ON sluicegate.live (seq) WHERE blockers & 32 <> 0;
CREATE INDEX live_retried ON sluicegate.live ((seq + 0)) WHERE failures > 0;
CREATE INDEX live_held ON sluicegate.live (held_at) WHERE held_claim = claim;
CREATE INDEX live_timed ON sluicegate.live (timed_at)
    WHERE timed_at IS NOT NULL AND (blockers & 1 <> 0 OR (expires_at IS NOT NULL AND attempt = 0));
CREATE INDEX live_parked ON sluicegate.live (kind, parked_by)
    WHERE wait_reason = 'signal' AND blockers & 17 <> 0;
-- For filters by the reason to wait. A task that is simply ready is not in this index.
CREATE INDEX live_waiting ON sluicegate.live (kind, state, (CASE
    WHEN blockers & 1 <> 0 AND held_claim = claim THEN 'code'
    WHEN blockers & 17 <> 0
        AND wait_reason IN ('time', 'signal', 'children', 'undo', 'quota') THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END), (-seq)) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;
CREATE INDEX live_by_error
    ON sluicegate.live (sluicegate.error_key(sluicegate.error_type(error)), (-seq))
    WHERE error IS NOT NULL;

-- A key that has an unfinished task before the mark 'keyed' has a mark of its own.
CREATE TABLE sluicegate.key_marks (
    key       text COLLATE "C" NOT NULL,
    epoch     bigint NOT NULL,
    first_seq bigint NOT NULL,
    PRIMARY KEY (key, epoch)
);
CREATE INDEX key_marks_by_epoch ON sluicegate.key_marks ((epoch + 0));

-- Keeps a task from being put before a mark, where no scan would find it. Outside a commit there
-- are no marks to lower: a staged task comes through here again when a commit counts it.
CREATE FUNCTION sluicegate.lower_marks() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    lowered text := concat(
        CASE WHEN NEW.blockers & 1 <> 0 THEN sluicegate.lower_mark('delayed', NEW.run_at) END,
        CASE WHEN NEW.blockers & 32 <> 0 THEN sluicegate.lower_mark('to_review', NEW.seq) END,
        CASE WHEN NEW.key IS NOT NULL THEN sluicegate.lower_mark('keyed', NEW.seq) END,
        CASE WHEN NEW.attempt = 0 THEN sluicegate.lower_mark('expiring', NEW.expires_at) END
    );
BEGIN
    RETURN NULL;
END $$;
CREATE TRIGGER lower_marks AFTER INSERT OR UPDATE OF blockers, run_at ON sluicegate.live
FOR EACH ROW WHEN (NEW.blockers <> 0 OR NEW.expires_at IS NOT NULL)
EXECUTE FUNCTION sluicegate.lower_marks();

-- Finished tasks.
CREATE TABLE sluicegate.endings (
    seq        bigint PRIMARY KEY,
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
    error_type text COLLATE "C",  -- Stored, so that failures can be counted in an index alone.
    ran_on     text,  -- Only a success has it.
    is_kept    boolean NOT NULL DEFAULT false  -- A prune has found that a failed undo keeps it.
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX endings_by_state ON sluicegate.endings (state, kind, is_child, (-seq));
CREATE INDEX endings_by_time ON sluicegate.endings (ended_at) WITH (deduplicate_items = off)
    WHERE NOT is_child;
-- Groups the failures for the overview.
CREATE INDEX failures ON sluicegate.endings (kind, error_type, ended_at, is_child, seq)
    WHERE state = 'Failed' AND error_type IS NOT NULL;
CREATE INDEX child_endings_by_time ON sluicegate.endings (ended_at) WHERE is_child;
-- The condition is spelled differently, so that it cannot stand in for endings_by_time.
CREATE INDEX endings_by_kind_and_time ON sluicegate.endings (kind, ended_at)
    WITH (deduplicate_items = off) WHERE is_child IS FALSE AND NOT is_kept;
CREATE INDEX endings_by_error ON sluicegate.endings (error_type, (-seq)) WHERE error IS NOT NULL;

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
    logs       text,
    ran_on     text,
    PRIMARY KEY (seq, number)
);

-- The retries by hand, each under the number of the attempt that it leads to.
CREATE TABLE sluicegate.retries (
    seq           bigint NOT NULL,
    number        integer NOT NULL,
    retried_at    bigint NOT NULL,
    from_step     text,
    has_new_input boolean NOT NULL DEFAULT false,
    PRIMARY KEY (seq, number)
);

-- Each task's latest progress, kept apart so that a report rewrites no other row.
CREATE TABLE sluicegate.reports (
    seq      bigint PRIMARY KEY,
    attempt  integer NOT NULL,
    progress text NOT NULL
) WITH (fillfactor = 70);

-- Ids that were sent with `unique`, and were answered with a task that was already there.
CREATE TABLE sluicegate.aliases (
    id      text COLLATE "C" PRIMARY KEY,
    seq     bigint NOT NULL,
    sent_at bigint NOT NULL
);
CREATE INDEX aliases_by_time ON sluicegate.aliases (sent_at);

-- Final endings that the `done` hooks have yet to see. Each has its own copy of the task, as JSON,
-- because the task may be retried or deleted first.
CREATE TABLE sluicegate.announcements (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    kind     text COLLATE "C" NOT NULL,
    node     text COLLATE "C",
    size     integer NOT NULL,
    snapshot text NOT NULL
);
CREATE INDEX announcements_by_node ON sluicegate.announcements (node, (number + 0));

-- Nodes -------------------------------------------------------------------------------------------

-- The processes that hold a lease, and so may claim tasks.
CREATE TABLE sluicegate.node_rows (
    id             text NOT NULL,
    name           text NOT NULL,
    concurrency    integer NOT NULL,
    timeout        bigint NOT NULL,
    started_at     bigint NOT NULL,
    seen_at        bigint NOT NULL,
    expires_at     bigint NOT NULL,
    format         integer NOT NULL DEFAULT 1,
    group_limit    integer,
    hang_timeout   bigint NOT NULL DEFAULT 0,
    declared       text[] NOT NULL DEFAULT '{}',  -- The node's kinds, in any queue.
    retention      bigint,
    has_done_hook  boolean NOT NULL DEFAULT false,
    tried_holds_to bigint NOT NULL DEFAULT 0,  -- The latest `held_at` that it has tried.
    rules          text,  -- The version of the rules that it calls.
    epoch          bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (epoch, id)
);
CREATE VIEW sluicegate.nodes AS
SELECT * FROM sluicegate.node_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));
ALTER VIEW sluicegate.nodes ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- The kinds that each node runs, with the limits that its code declares.
CREATE TABLE sluicegate.node_kinds (
    kind        text COLLATE "C" NOT NULL,
    node        text NOT NULL,
    process     boolean NOT NULL,
    rerun       boolean NOT NULL,
    max_running integer,
    max_starts  integer,
    period      bigint,
    version     text,
    PRIMARY KEY (kind, node)
);

-- What the nodes of each kind have declared. A row outlasts those nodes.
CREATE TABLE sluicegate.kinds (
    kind          text COLLATE "C" PRIMARY KEY,
    retention     bigint NOT NULL,
    has_done_hook boolean NOT NULL
);

-- Nodes that others removed for dead, and that have not come back.
CREATE TABLE sluicegate.lost_nodes (
    id         text COLLATE "C" PRIMARY KEY,
    name       text NOT NULL,
    started_at bigint NOT NULL,
    seen_at    bigint NOT NULL,
    lost_at    bigint NOT NULL,
    tasks      bigint NOT NULL  -- How many were taken from it.
);

-- Sharing out the workers -------------------------------------------------------------------------

-- Each kind has a lane, which counts its tasks by state. The head and the turn concern only tasks
-- with no group. No ready task comes before the head, and with no head none is ready. A claim
-- starts at the head, past the dead index entries that wait for a vacuum. In the same way, no open
-- lane of a group comes before `first_level` and `first_turn`.
CREATE TABLE sluicegate.lane_rows (
    kind             text COLLATE "C" NOT NULL,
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
    cancelled        bigint NOT NULL DEFAULT 0,
    first_ended      bigint NOT NULL DEFAULT 0,  -- A mark: no stored root ended before this time.
    first_start      bigint NOT NULL DEFAULT 0,  -- A mark: none of its `starts` has a lower number.
    epoch            bigint NOT NULL DEFAULT 0,
    turns            jsonb NOT NULL DEFAULT '{}',  -- As in `group_lane_rows`.
    spans            bigint[],  -- See rules/_spans.sql.
    PRIMARY KEY (epoch, kind)
) WITH (fillfactor = 20);
CREATE VIEW sluicegate.lanes AS
SELECT * FROM sluicegate.lane_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));
ALTER VIEW sluicegate.lanes ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- A group has a lane for each kind of which it has an unfinished task.
CREATE TABLE sluicegate.group_lane_rows (
    turn          bigint NOT NULL,  -- Its turn at each level that is not in `turns`.
    head_rank     bigint,  -- The rank of its first ready task.
    head_seq      bigint,  -- No ready task of that rank is older.
    tasks         integer NOT NULL,
    queued        integer NOT NULL,
    running       integer NOT NULL,  -- The tasks that a node has.
    capacity_used integer NOT NULL,
    is_held       boolean NOT NULL DEFAULT false,  -- The group is paused, or at its limit or rate.
    group_name    text COLLATE "C" NOT NULL,
    kind          text COLLATE "C" NOT NULL,
    epoch         bigint NOT NULL DEFAULT 0,
    turns         jsonb NOT NULL DEFAULT '{}',  -- By level, which is a priority negated.
    -- Within a level, the lowest goes first.
    head_turn     bigint GENERATED ALWAYS
        AS (coalesce((turns -> ((head_rank + 1) >> 1)::text)::bigint, turn)) STORED,
    spans         bigint[],  -- See rules/_spans.sql.
    PRIMARY KEY (group_name, epoch, kind)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);
-- A lane that can give nothing is not in this index, so a claim never walks past it.
CREATE INDEX group_lanes_open ON sluicegate.group_lane_rows (kind, ((head_rank + 1) >> 1), head_turn)
    WHERE head_rank IS NOT NULL AND NOT is_held;
-- On an expression, so that the planner cannot use it for the view's condition.
CREATE INDEX group_lanes_by_epoch ON sluicegate.group_lane_rows ((epoch + 0));
CREATE VIEW sluicegate.group_lanes AS
SELECT *, ctid FROM sluicegate.group_lane_rows WHERE epoch >= (SELECT sluicegate.mark('groups'));
ALTER VIEW sluicegate.group_lanes ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- Limits set at run time, for a kind or a group. NULL leaves the code's own in force.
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

-- The starts that still count against a rate, in one row for each claim. They are numbered, so two
-- lookups count them.
CREATE TABLE sluicegate.starts (
    kind       text COLLATE "C" NOT NULL,
    first      bigint NOT NULL,
    last       bigint NOT NULL,
    frees_at   bigint NOT NULL,
    counted_at bigint NOT NULL DEFAULT 0,  -- Shows when the clock has gone back.
    PRIMARY KEY (kind, first)
);
CREATE INDEX starts_by_expiry ON sluicegate.starts (frees_at);
CREATE INDEX starts_by_time ON sluicegate.starts (counted_at);

-- Quotas ------------------------------------------------------------------------------------------

-- What the latest node to start declared, and the counts. `limits` has what was set at run time.
CREATE TABLE sluicegate.quota_rows (
    name          text COLLATE "C" NOT NULL,
    max_running   integer,
    max_units     integer,
    period        bigint,
    running       integer NOT NULL DEFAULT 0,
    offered       integer NOT NULL DEFAULT 0,
    offered_units bigint NOT NULL DEFAULT 0,
    spent         bigint NOT NULL DEFAULT 0,  -- The sum of its `quota_spends`.
    first_spent   bigint NOT NULL DEFAULT 0,  -- A mark: none of those is from before this time.
    turn          bigint NOT NULL DEFAULT 0,  -- The latest that has been served.
    held_at       bigint,  -- Shows when the clock has gone back.
    held_until    bigint,
    epoch         bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (epoch, name)
) WITH (fillfactor = 20);
CREATE VIEW sluicegate.quotas AS
SELECT * FROM sluicegate.quota_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));
ALTER VIEW sluicegate.quotas ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- Each set of quotas that a step may be waiting for, as their names with spaces between. No step in
-- the line comes before its mark: `first_rank`, `first_turn` and `first_seq`.
CREATE TABLE sluicegate.quota_line_rows (
    line       text COLLATE "C" NOT NULL,
    first_rank bigint NOT NULL,
    first_turn bigint NOT NULL,
    first_seq  bigint NOT NULL,
    epoch      bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (epoch, line)
) WITH (fillfactor = 20, vacuum_truncate = false);
CREATE VIEW sluicegate.quota_lines AS
SELECT * FROM sluicegate.quota_line_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));
ALTER VIEW sluicegate.quota_lines ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- The steps that have a slot in each quota that they use. With no claim, the slots are an offer.
CREATE TABLE sluicegate.quota_slot_rows (
    seq   bigint NOT NULL,
    name  text NOT NULL,
    claim integer,
    since bigint NOT NULL,
    uses  jsonb NOT NULL,
    epoch bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (epoch, seq, name)
) WITH (vacuum_truncate = false);
CREATE VIEW sluicegate.quota_slots AS
SELECT * FROM sluicegate.quota_slot_rows WHERE epoch = (SELECT sluicegate.mark('epoch'));
ALTER VIEW sluicegate.quota_slots ALTER epoch SET DEFAULT sluicegate.mark('epoch');

-- The units that still count against a rate.
CREATE TABLE sluicegate.quota_spends (
    quota    text COLLATE "C" NOT NULL,
    spent_at bigint NOT NULL,
    units    bigint NOT NULL,
    PRIMARY KEY (quota, spent_at)
) WITH (vacuum_truncate = false);

-- Schedules ---------------------------------------------------------------------------------------

-- A schedule's `origin` is 'set', 'declared', or 'undeclared' once no node declares it any more.
CREATE TABLE sluicegate.schedules (
    name        text COLLATE "C" PRIMARY KEY,
    version     text NOT NULL,
    origin      text NOT NULL,
    timing      text NOT NULL,
    catch_up    bigint NOT NULL,
    is_paused   boolean NOT NULL DEFAULT false,
    settled_at  bigint NOT NULL,  -- Every tick up to this time has been submitted or skipped.
    next_at     bigint,  -- The first tick after that, once a node has worked it out.
    due_at      bigint,  -- When a node should next look at the schedule.
    held_by     text,  -- Why the tick at `next_at` waits.
    tried_at    bigint,
    last_at     bigint,
    last_task   text COLLATE "C",
    skipped     bigint NOT NULL DEFAULT 0,
    skipped_at  bigint,
    skipped_for text,
    kind        text NOT NULL,
    group_name  text COLLATE "C",
    is_named    boolean NOT NULL,
    input       text NOT NULL,
    begins_at   bigint NOT NULL DEFAULT 0,  -- When its times were defined.
    ran         text NOT NULL DEFAULT '[]',  -- A `TickHistory`, in case the clock goes back.
    priority    integer NOT NULL DEFAULT 0
);
CREATE INDEX schedules_by_due_time ON sluicegate.schedules (due_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared';
CREATE INDEX schedules_held ON sluicegate.schedules (tried_at, name)
    WHERE NOT is_paused AND origin <> 'undeclared' AND held_by IS NOT NULL;
CREATE INDEX schedules_by_group ON sluicegate.schedules (group_name, name) WHERE group_name IS NOT NULL;
CREATE INDEX schedules_by_settled_time ON sluicegate.schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';

-- The nodes whose code declares the stored version of a schedule.
CREATE TABLE sluicegate.declarers (
    name text COLLATE "C" NOT NULL,
    node text NOT NULL,
    PRIMARY KEY (name, node)
);
CREATE INDEX declarers_by_node ON sluicegate.declarers (node);

-- Trees -------------------------------------------------------------------------------------------

-- A task has a journal from its first record, output or signal until it is pruned.
CREATE TABLE sluicegate.journals (
    seq             bigint PRIMARY KEY,
    changes         bigint NOT NULL DEFAULT 0,  -- Rises when a record is made or done.
    size            bigint NOT NULL DEFAULT 0,  -- About how many bytes a prune has to delete.
    children        integer NOT NULL DEFAULT 0,  -- Children and undos that have not ended.
    descendants     integer NOT NULL DEFAULT 0,  -- The tasks under it since it last started afresh.
    unread          integer NOT NULL DEFAULT 0,  -- Signals that wait for a receive.
    worst_cleanup   integer NOT NULL DEFAULT 0,  -- The worst CLEANUP_RANK of its descendants.
    has_undone      boolean NOT NULL DEFAULT false,
    tree_has_undone boolean NOT NULL DEFAULT false,
    pruned_id       text,  -- A deleted task's id, while it has children or rows.
    new_input_at    bigint NOT NULL DEFAULT 0,  -- `changes` when a retry last replaced the input.
    detached_to     bigint,  -- Children up to this seq are from before a restart, and get pruned.
    kept_to         bigint NOT NULL DEFAULT 0,  -- Failed undos keep those up to this seq.
    earlier_chunks  integer NOT NULL DEFAULT 0  -- The last chunk's number at the last restart.
) WITH (fillfactor = 70);
CREATE INDEX journals_detached ON sluicegate.journals (seq) WHERE detached_to > kept_to;
CREATE INDEX journals_pruned ON sluicegate.journals (seq) WHERE pruned_id IS NOT NULL;

-- A record is what a durable call left behind, so that a replay can return the same.
CREATE TABLE sluicegate.records (
    seq           bigint NOT NULL,
    name          text NOT NULL,
    number        integer NOT NULL,
    type          text NOT NULL,
    place         bigint NOT NULL,  -- The journal's `changes` when the record was made.
    change        bigint NOT NULL,  -- The journal's `changes` when it last changed.
    started_at    bigint NOT NULL,
    deadline      bigint,
    ended_at      bigint,  -- Set once the record is done.
    has_failed    boolean NOT NULL DEFAULT false,
    is_void       boolean NOT NULL DEFAULT false,  -- The next attempt makes the call again.
    awaited_by    integer,  -- The claim that was parked until it is done.
    total         integer,  -- The columns from here to `requeued_to` are a spawn's or a map's.
    spawned       integer,
    unfinished    integer,
    fails_fast    boolean NOT NULL DEFAULT false,
    first_child   bigint,
    last_child    bigint,
    first_failure bigint,
    requeued_to   bigint,  -- The last child queued again since it became void.
    value         text,
    digest        text,  -- A digest of the call's arguments.
    version       text,  -- The version of the code that made the call.
    is_given_up   boolean NOT NULL DEFAULT false,
    signal        bigint,  -- The row in `signals` that a receive has taken.
    has_dropped   boolean NOT NULL DEFAULT false,
    tries         integer NOT NULL DEFAULT 1,  -- How often a step's function has ended.
    quota_line    text COLLATE "C",  -- The rest is for a step that waits: see rules/_quotas.sql.
    quota_uses    jsonb,  -- The units by quota.
    quota_rank    bigint,  -- The task's priority, negated.
    quota_turn    bigint,
    quota_group   text COLLATE "C",
    was_woken     boolean NOT NULL DEFAULT false,  -- Its last wait ended with no offer.
    PRIMARY KEY (seq, name, number)
) WITH (fillfactor = 70);
CREATE INDEX records_in_line
    ON sluicegate.records (quota_line, quota_rank, quota_turn, seq, name COLLATE "C")
    WHERE {IS_IN_LINE};
-- On an expression, so that the planner cannot use it in place of records_in_line.
CREATE INDEX records_in_line_by_group
    ON sluicegate.records (quota_line, quota_rank, quota_group, (quota_turn + 0)) WHERE {IS_IN_LINE};
-- The condition is always true. It keeps the planner from looking up a name here.
CREATE INDEX records_by_change ON sluicegate.records (seq, change) WHERE change > 0;
CREATE INDEX records_of_maps ON sluicegate.records (seq) WHERE type = 'map';
CREATE INDEX records_unreceived ON sluicegate.records (seq, name, number)
    WHERE type = 'receive' AND ended_at IS NULL;
CREATE INDEX records_of_backoffs ON sluicegate.records (seq) WHERE type = 'backoff' AND NOT is_void;
CREATE INDEX records_timed ON sluicegate.records (started_at)
    WHERE deadline IS NOT NULL AND (ended_at IS NULL OR type = 'timeout');
CREATE INDEX records_pending ON sluicegate.records (seq)
    WHERE ended_at IS NULL AND type IN ('receive', 'map', 'delay', 'backoff');

-- Cancels that have yet to reach some of a task's children, which are those after `reached`.
CREATE TABLE sluicegate.cancels (
    parent     bigint NOT NULL,
    reached    bigint NOT NULL,
    last_child bigint NOT NULL,
    asked_at   bigint NOT NULL,
    record     text NOT NULL,  -- Only this record's children are cancelled, unless it is ''.
    PRIMARY KEY (parent, record)
);
CREATE INDEX cancels_in_order ON sluicegate.cancels (asked_at DESC, parent, last_child);

-- Undos that have not started. A child that succeeds passes only its newest undo to its parent, and
-- the next once that has started. So a task's newest row is the latest undo of its own work and of
-- its children's that succeeded.
CREATE TABLE sluicegate.undos (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner    bigint NOT NULL,
    added_by bigint NOT NULL,  -- The task that registered it, under the name `added_as`.
    added_as text NOT NULL,
    kind     text NOT NULL,
    is_named boolean NOT NULL DEFAULT false,
    input    text NOT NULL,
    is_dropped boolean NOT NULL DEFAULT false  -- A restart dropped this and its owner's earlier ones.
);
CREATE INDEX undos_by_owner ON sluicegate.undos (owner, number);
CREATE INDEX undos_dropped ON sluicegate.undos (number) WHERE is_dropped;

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
    request     text,  -- If its sender waits for a reply: a digest of its name and value.
    reply       text,
    is_rejected boolean NOT NULL DEFAULT false,  -- If so, `reply` holds the reason.
    dropped_by  integer,  -- Which restart dropped the record that took it.
    UNIQUE (seq, signal_id)
);
CREATE INDEX signals_unread ON sluicegate.signals (seq, name, number) WHERE NOT is_read;

-- A task's output, in the pieces in which it was emitted.
CREATE TABLE sluicegate.chunks (
    seq     bigint NOT NULL,
    number  integer NOT NULL,
    attempt integer NOT NULL,
    bytes   bigint NOT NULL,  -- The size of the output, up to this chunk.
    anchor  text,  -- The durable call before it. A chunk from a step has none.
    value   text NOT NULL,
    PRIMARY KEY (seq, number)
);

-- Statistics --------------------------------------------------------------------------------------

-- What happened to one kind in one minute. The kind '' is all kinds together.
CREATE TABLE sluicegate.rollups (
    kind       text COLLATE "C" NOT NULL,
    minute     bigint NOT NULL,  -- Counted from 1970.
    accepted   bigint NOT NULL,
    succeeded  bigint NOT NULL,
    failed     bigint NOT NULL,
    cancelled  bigint NOT NULL,
    backlog    bigint,  -- The most tasks that were seen Queued at once.
    timed      bigint NOT NULL,  -- How many tasks the four times below are about.
    total_wait bigint NOT NULL,
    max_wait   bigint NOT NULL,
    total_run  bigint NOT NULL,
    max_run    bigint NOT NULL,
    buckets    text NOT NULL DEFAULT '{}',  -- JSON: tasks by bucket, as in w3 for a wait and r7 for a run.
    PRIMARY KEY (kind, minute)
) WITH (fillfactor = 70);
CREATE INDEX rollups_by_minute ON sluicegate.rollups (minute);

-- How many tasks the rollups have counted as accepted, and not yet as ended.
CREATE TABLE sluicegate.rollup_balances (
    kind       text COLLATE "C" PRIMARY KEY,
    unfinished bigint NOT NULL
);

-- What all nodes have ever counted, for /metrics.
CREATE TABLE sluicegate.totals (
    metric text COLLATE "C" NOT NULL,
    kind   text COLLATE "C" NOT NULL,
    label  text COLLATE "C" NOT NULL,
    bucket text COLLATE "C" NOT NULL,
    events bigint NOT NULL,
    micros bigint NOT NULL,
    PRIMARY KEY (metric, kind, label, bucket)
) WITH (fillfactor = 50);

-- Each node's last addition to the totals. A row outlives its node's lease, as a resend may.
CREATE TABLE sluicegate.tallies (
    node    text COLLATE "C" PRIMARY KEY,
    number  bigint NOT NULL,
    sent_at bigint NOT NULL
);
CREATE INDEX tallies_by_time ON sluicegate.tallies (sent_at);
