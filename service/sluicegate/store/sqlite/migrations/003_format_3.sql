UPDATE store SET oldest_code = 3;

-- These let schedules and rates go on after the clock has gone back.
ALTER TABLE schedules ADD begins_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE schedules ADD ran TEXT NOT NULL DEFAULT '[]';
UPDATE schedules SET ran = '[[0,' || settled_at || ']]';
CREATE INDEX schedules_by_settled_time ON schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';
ALTER TABLE starts ADD counted_at INTEGER NOT NULL DEFAULT 0;
CREATE INDEX starts_by_time ON starts (counted_at);

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;

-- Every commit compiles this trigger, so one fails in a process of an earlier release that still
-- has the store open. Only this release's connections have the function.
CREATE TRIGGER format_guard BEFORE DELETE ON nodes WHEN 0 BEGIN
    SELECT upgrade_sluicegate_to_use_format_3();
END;

ALTER TABLE nodes ADD hang_timeout INTEGER NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD declared TEXT NOT NULL DEFAULT '[]';  -- Its kinds in any queue, as JSON.
ALTER TABLE nodes ADD retention INTEGER;
ALTER TABLE nodes ADD has_done_hook INTEGER NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD tried_holds_to INTEGER NOT NULL DEFAULT 0;  -- Compared with `held_at`.

-- What the nodes of each kind have declared. A row outlasts those nodes.
CREATE TABLE kinds (
    kind          TEXT PRIMARY KEY,
    retention     INTEGER NOT NULL,
    has_done_hook INTEGER NOT NULL
) WITHOUT ROWID;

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

-- A task is held while `held_claim` is its latest claim and it waits for its time.
ALTER TABLE live ADD held_claim INTEGER;
ALTER TABLE live ADD held_at INTEGER;  -- The start of an unbroken series of held claims.

ALTER TABLE records ADD digest TEXT;  -- Of the call's arguments.
ALTER TABLE records ADD version TEXT;  -- Of the code that made the call.
ALTER TABLE records ADD is_given_up INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD signal INTEGER;  -- The row in `signals` that a receive has taken.

-- A dropped child is one that its parent's code no longer asks for. Its ending fails no record.
ALTER TABLE tasks ADD is_dropped INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD has_dropped INTEGER NOT NULL DEFAULT 0;

-- Format 2 had no `signal`. Receives took their signals in order, so pair them from the newest.
UPDATE records SET signal = pair.signal FROM (
    SELECT seq, name, receives.number, taken.number AS signal FROM (
        SELECT seq, name, number,
            row_number() OVER (PARTITION BY seq, name ORDER BY number DESC) AS age
        FROM records WHERE type = 'receive' AND value IS NOT NULL
    ) AS receives JOIN (
        SELECT seq, name, number,
            row_number() OVER (PARTITION BY seq, name ORDER BY number DESC) AS age
        FROM signals WHERE is_read
    ) AS taken USING (seq, name, age)
) AS pair WHERE (records.seq, records.name, records.number) = (pair.seq, pair.name, pair.number);

-- Step: building indexes
CREATE INDEX endings_by_kind_and_time ON endings (kind, ended_at) WHERE NOT is_child;
CREATE INDEX records_pending ON records (seq)
    WHERE ended_at IS NULL AND type IN ('receive', 'map', 'delay');
DROP INDEX live_held;
CREATE INDEX live_held ON live (held_at) WHERE held_claim = claim;
CREATE INDEX live_waiting ON live (kind, state, CASE
    WHEN blockers & 1 <> 0 AND held_claim = claim THEN 'code'
    WHEN blockers & 17 <> 0 AND wait_reason IN ('time', 'signal', 'children', 'undo')
        THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;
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
