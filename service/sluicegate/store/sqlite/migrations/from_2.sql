-- Brings a store of format 2 up to schema.sql.

UPDATE store SET oldest_code = {FORMAT};
ALTER TABLE nodes ADD hang_timeout INTEGER NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD declared TEXT NOT NULL DEFAULT '[]';
ALTER TABLE nodes ADD retention INTEGER;
ALTER TABLE nodes ADD has_done_hook INTEGER NOT NULL DEFAULT 0;
ALTER TABLE node_kinds ADD version TEXT;
ALTER TABLE nodes ADD tried_holds_to INTEGER NOT NULL DEFAULT 0;
ALTER TABLE starts ADD counted_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE schedules ADD begins_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE schedules ADD ran TEXT NOT NULL DEFAULT '[]';
ALTER TABLE schedules ADD priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD is_dropped INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD first_input TEXT;
ALTER TABLE tasks ADD first_is_named INTEGER;
ALTER TABLE tasks ADD restarts INTEGER NOT NULL DEFAULT 0;
ALTER TABLE signals ADD request TEXT;
ALTER TABLE signals ADD reply TEXT;
ALTER TABLE signals ADD is_rejected INTEGER NOT NULL DEFAULT 0;
ALTER TABLE signals ADD dropped_by INTEGER;
ALTER TABLE live ADD held_claim INTEGER;
ALTER TABLE live ADD held_at INTEGER;
ALTER TABLE live ADD timed_at INTEGER;
ALTER TABLE live ADD parked_by TEXT DEFAULT '';
ALTER TABLE live ADD is_ahead INTEGER NOT NULL DEFAULT 0;
ALTER TABLE live ADD ran_on TEXT;
ALTER TABLE live ADD cancelled_at INTEGER;
ALTER TABLE endings ADD ran_on TEXT;
ALTER TABLE endings ADD is_kept INTEGER NOT NULL DEFAULT 0;
ALTER TABLE undos ADD is_dropped INTEGER NOT NULL DEFAULT 0;
ALTER TABLE attempts ADD logs TEXT;
ALTER TABLE attempts ADD ran_on TEXT;
ALTER TABLE journals ADD new_input_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE journals ADD detached_to INTEGER;
ALTER TABLE journals ADD kept_to INTEGER NOT NULL DEFAULT 0;
ALTER TABLE journals ADD earlier_chunks INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD digest TEXT;
ALTER TABLE records ADD version TEXT;
ALTER TABLE records ADD is_given_up INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD signal INTEGER;
ALTER TABLE records ADD has_dropped INTEGER NOT NULL DEFAULT 0;
ALTER TABLE records ADD tries INTEGER NOT NULL DEFAULT 1;
ALTER TABLE records ADD quota_line TEXT;
ALTER TABLE records ADD quota_uses TEXT;
ALTER TABLE records ADD quota_rank INTEGER;
ALTER TABLE records ADD quota_turn INTEGER;
ALTER TABLE records ADD quota_group TEXT;
ALTER TABLE records ADD was_woken INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollups ADD buckets TEXT NOT NULL DEFAULT '{}';
ALTER TABLE lanes ADD turns TEXT NOT NULL DEFAULT '{}';
ALTER TABLE group_lanes ADD turns TEXT NOT NULL DEFAULT '{}';
ALTER TABLE group_lanes ADD head_turn INTEGER
    AS (coalesce(json_extract(turns, '$.' || ((head_rank + 1) >> 1)), turn));

-- These indexes come back with other definitions.
DROP INDEX group_lanes_open;
DROP INDEX live_held;

{MISSING_TABLES}
INSERT INTO secrets DEFAULT VALUES;

UPDATE schedules SET ran = '[[0,' || settled_at || ']]';

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;

-- Step: updating records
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
{MISSING_INDEXES}
