-- Brings a store of format 2 up to schema.sql.

UPDATE sluicegate.store SET oldest_code = {FORMAT};
ALTER INDEX sluicegate.offers_pkey RENAME TO node_kinds_pkey;
ALTER TABLE sluicegate.store RENAME TO store_rows;
ALTER TABLE sluicegate.store_rows
    DROP CONSTRAINT store_pkey, DROP CONSTRAINT store_is_only_row_check,
    ADD marks jsonb NOT NULL DEFAULT '{}',
    ADD page bigint NOT NULL DEFAULT 0,
    ADD stagers text[] NOT NULL DEFAULT '{}',
    ADD epoch bigint PRIMARY KEY DEFAULT 0,
    SET (fillfactor = 10, vacuum_truncate = false);
ALTER TABLE sluicegate.lanes RENAME TO lane_rows;
ALTER TABLE sluicegate.lane_rows
    DROP CONSTRAINT lanes_pkey, ADD epoch bigint NOT NULL DEFAULT 0, ADD PRIMARY KEY (epoch, kind),
    ADD first_ended bigint NOT NULL DEFAULT 0,
    ADD first_start bigint NOT NULL DEFAULT 0,
    ADD turns jsonb NOT NULL DEFAULT '{}',
    ADD spans bigint[] DEFAULT ARRAY[[-{LAST_SEQ}, 0, {LAST_SEQ}]];  -- A task could be anywhere.
ALTER TABLE sluicegate.lane_rows ALTER spans DROP DEFAULT;
DROP INDEX sluicegate.group_lanes_open;
ALTER TABLE sluicegate.group_lanes RENAME TO group_lane_rows;
ALTER TABLE sluicegate.group_lane_rows
    DROP CONSTRAINT group_lanes_pkey, ADD epoch bigint NOT NULL DEFAULT 0,
    ADD PRIMARY KEY (group_name, epoch, kind),
    ADD turns jsonb NOT NULL DEFAULT '{}',
    ADD head_turn bigint GENERATED ALWAYS
        AS (coalesce((turns -> ((head_rank + 1) >> 1)::text)::bigint, turn)) STORED,
    ADD spans bigint[] DEFAULT ARRAY[[-{LAST_SEQ}, 0, {LAST_SEQ}]];
ALTER TABLE sluicegate.group_lane_rows ALTER spans DROP DEFAULT;
ALTER TABLE sluicegate.node_kinds DROP CONSTRAINT offers_node_fkey, ADD version text;
ALTER TABLE sluicegate.nodes RENAME TO node_rows;
ALTER TABLE sluicegate.node_rows
    DROP CONSTRAINT nodes_pkey, ADD epoch bigint NOT NULL DEFAULT 0, ADD PRIMARY KEY (epoch, id),
    ADD hang_timeout bigint NOT NULL DEFAULT 0,
    ADD declared text[] NOT NULL DEFAULT '{}',
    ADD retention bigint,
    ADD has_done_hook boolean NOT NULL DEFAULT false,
    ADD tried_holds_to bigint NOT NULL DEFAULT 0,
    ADD rules text;
ALTER TABLE sluicegate.starts
    ADD counted_at bigint NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.schedules
    ADD begins_at bigint NOT NULL DEFAULT 0,
    ADD ran text NOT NULL DEFAULT '[]',
    ADD priority integer NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.tasks
    ADD is_dropped boolean NOT NULL DEFAULT false,
    ADD first_input text,
    ADD first_is_named boolean,
    ADD restarts integer NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.signals
    ADD request text,
    ADD reply text,
    ADD is_rejected boolean NOT NULL DEFAULT false,
    ADD dropped_by integer;
ALTER TABLE sluicegate.rollups ADD buckets text NOT NULL DEFAULT '{}';
ALTER TABLE sluicegate.chunks ALTER bytes TYPE bigint;
ALTER TABLE sluicegate.live
    ADD claimed_at bigint NOT NULL DEFAULT 0,
    ADD held_claim integer,
    ADD held_at bigint,
    ADD timed_at bigint,
    ADD parked_by text DEFAULT '',
    ADD is_ahead boolean NOT NULL DEFAULT false,
    ADD ran_on text,
    ADD cancelled_at bigint;
ALTER TABLE sluicegate.endings
    ADD ran_on text,
    ADD is_kept boolean NOT NULL DEFAULT false;
ALTER TABLE sluicegate.undos
    ADD is_dropped boolean NOT NULL DEFAULT false;
ALTER TABLE sluicegate.attempts
    ADD logs text,
    ADD ran_on text;
ALTER TABLE sluicegate.journals
    ADD new_input_at bigint NOT NULL DEFAULT 0,
    ADD detached_to bigint,
    ADD kept_to bigint NOT NULL DEFAULT 0,
    ADD earlier_chunks integer NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.records
    ADD digest text,
    ADD version text,
    ADD is_given_up boolean NOT NULL DEFAULT false,
    ADD signal bigint,
    ADD has_dropped boolean NOT NULL DEFAULT false,
    ADD tries integer NOT NULL DEFAULT 1,
    ADD quota_line text COLLATE "C",
    ADD quota_uses jsonb,
    ADD quota_rank bigint,
    ADD quota_turn bigint,
    ADD quota_group text COLLATE "C",
    ADD was_woken boolean NOT NULL DEFAULT false;

-- These indexes come back with other definitions.
DROP INDEX sluicegate.live_by_key, sluicegate.live_staged_in_group, sluicegate.live_claimed,
    sluicegate.live_cancelling;
DROP INDEX sluicegate.live_held, sluicegate.live_by_error, sluicegate.endings_by_error,
    sluicegate.live_by_parent, sluicegate.live_by_key_and_kind;

{MISSING_TABLES}
INSERT INTO sluicegate.secrets DEFAULT VALUES;

UPDATE sluicegate.schedules SET ran = '[[0,' || settled_at || ']]';

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE sluicegate.schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;

-- Step: updating records
-- Format 2 had no `signal`. Receives took their signals in order, so pair them from the newest.
UPDATE sluicegate.records SET signal = pair.signal FROM (
    SELECT seq, name, receives.number, taken.number AS signal FROM (
        SELECT seq, name, number,
            row_number() OVER (PARTITION BY seq, name ORDER BY number DESC) AS age
        FROM sluicegate.records WHERE type = 'receive' AND value IS NOT NULL
    ) AS receives JOIN (
        SELECT seq, name, number,
            row_number() OVER (PARTITION BY seq, name ORDER BY number DESC) AS age
        FROM sluicegate.signals WHERE is_read
    ) AS taken USING (seq, name, age)
) AS pair WHERE (records.seq, records.name, records.number) = (pair.seq, pair.name, pair.number);

-- Format 2 cut a long type short, and left its escapes in.
UPDATE sluicegate.endings SET error_type = sluicegate.error_key(sluicegate.error_type(error))
WHERE strpos(error_type, E'\\') > 0 OR length(error_type) = 200;

-- Step: building indexes
{MISSING_INDEXES}
