UPDATE sluicegate.store SET oldest_code = 3;

-- These let schedules and rates go on after the clock has gone back.
ALTER TABLE sluicegate.schedules ADD begins_at bigint NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.schedules ADD ran text NOT NULL DEFAULT '[]';
UPDATE sluicegate.schedules SET ran = '[[0,' || settled_at || ']]';
CREATE INDEX schedules_by_settled_time ON sluicegate.schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';
ALTER TABLE sluicegate.starts ADD counted_at bigint NOT NULL DEFAULT 0;
CREATE INDEX starts_by_time ON sluicegate.starts (counted_at);

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE sluicegate.schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;

ALTER TABLE sluicegate.nodes
    ADD hang_timeout bigint NOT NULL DEFAULT 0,
    ADD declared text[] NOT NULL DEFAULT '{}',  -- Its kinds in any queue.
    ADD retention bigint,
    ADD has_done_hook boolean NOT NULL DEFAULT false,
    ADD tried_holds_to bigint NOT NULL DEFAULT 0;  -- Compared with `held_at`.

-- What the nodes of each kind have declared. A row outlasts those nodes.
CREATE TABLE sluicegate.kinds (
    kind          text COLLATE "C" PRIMARY KEY,
    retention     bigint NOT NULL,
    has_done_hook boolean NOT NULL
);

-- Final endings that the `done` hooks have yet to see. Each has its own copy of the task, as JSON,
-- because the task may be retried or deleted first.
CREATE TABLE sluicegate.announcements (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    kind     text COLLATE "C" NOT NULL,
    node     text COLLATE "C",
    size     integer NOT NULL,
    snapshot text NOT NULL
);
CREATE INDEX announcements_by_node ON sluicegate.announcements (node, number);

-- A task is held while `held_claim` is its latest claim and it waits for its time.
ALTER TABLE sluicegate.live
    ADD held_claim integer,
    ADD held_at bigint;  -- The start of an unbroken series of held claims.

ALTER TABLE sluicegate.records ADD digest text;  -- Of the call's arguments.
ALTER TABLE sluicegate.records ADD version text;  -- Of the code that made the call.
ALTER TABLE sluicegate.records ADD is_given_up boolean NOT NULL DEFAULT false;
ALTER TABLE sluicegate.records ADD signal bigint;  -- The row in `signals` that a receive has taken.

-- A dropped child is one that its parent's code no longer asks for. Its ending fails no record.
ALTER TABLE sluicegate.tasks ADD is_dropped boolean NOT NULL DEFAULT false;
ALTER TABLE sluicegate.records ADD has_dropped boolean NOT NULL DEFAULT false;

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

-- Step: building indexes
CREATE INDEX endings_by_kind_and_time ON sluicegate.endings (kind, ended_at)
    WITH (deduplicate_items = off) WHERE is_child IS FALSE;  -- Spelled unlike `endings_by_time`.
CREATE INDEX records_pending ON sluicegate.records (seq)
    WHERE ended_at IS NULL AND type IN ('receive', 'map', 'delay');
DROP INDEX sluicegate.live_held;
CREATE INDEX live_held ON sluicegate.live (held_at) WHERE held_claim = claim;
CREATE INDEX live_waiting ON sluicegate.live (kind, state, (CASE
    WHEN blockers & 1 <> 0 AND held_claim = claim THEN 'code'
    WHEN blockers & 17 <> 0 AND wait_reason IN ('time', 'signal', 'children', 'undo')
        THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END), (-seq)) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;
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

-- Step: indexing the types of errors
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

DROP INDEX sluicegate.live_by_error, sluicegate.endings_by_error;
UPDATE sluicegate.endings SET error_type = sluicegate.error_key(sluicegate.error_type(error))
WHERE strpos(error_type, E'\\') > 0 OR length(error_type) = 200;
CREATE INDEX live_by_error
    ON sluicegate.live (sluicegate.error_key(sluicegate.error_type(error)), (-seq))
    WHERE error IS NOT NULL;
CREATE INDEX endings_by_error ON sluicegate.endings (error_type, (-seq)) WHERE error IS NOT NULL;
