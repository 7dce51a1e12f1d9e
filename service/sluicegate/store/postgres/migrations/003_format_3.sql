UPDATE sluicegate.store SET oldest_code = 3;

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

-- Step: building indexes
CREATE INDEX endings_by_kind_and_time ON sluicegate.endings (kind, ended_at)
    WITH (deduplicate_items = off) WHERE is_child IS FALSE;  -- Spelled unlike `endings_by_time`.
DROP INDEX sluicegate.live_held;
CREATE INDEX live_held ON sluicegate.live (held_at) WHERE held_claim = claim;
CREATE INDEX live_waiting ON sluicegate.live (kind, state, (CASE
    WHEN blockers & 1 <> 0 AND held_claim = claim THEN 'code'
    WHEN blockers & 17 <> 0 AND wait_reason IN ('time', 'signal', 'children', 'undo')
        THEN wait_reason
    WHEN blockers & 6 = 2 THEN 'key' WHEN blockers & 1 <> 0 THEN 'time'
    ELSE ''
END), (-seq)) WHERE (blockers <> 0 OR wait_reason IS NOT NULL) IS TRUE;
