-- The driver installs `rules.NAME` as `sluicegate.NAME_VERSION`, where the version is a hash of all
-- these files. So two releases can use one database, each with its own rules.

CREATE FUNCTION rules.clock() RETURNS bigint LANGUAGE sql
AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;

-- How many more tasks each node's limit and rate allow for each kind. NULL is no bound. A limit
-- that was set at run time overrides the one in the node's code.
CREATE VIEW rules.allowances AS
SELECT kind, node, process, rerun, head_rank, head_seq, spans, turn, turns,
    first_level, first_turn,
    first_turn IS NOT NULL AND (
        SELECT true FROM sluicegate.group_lanes
        WHERE kind = own.kind AND head_rank IS NOT NULL AND NOT is_held
            AND ((head_rank + 1) >> 1, head_turn) >= (first_level, first_turn) LIMIT 1
    ) IS TRUE AS has_groups,
    CASE WHEN is_paused THEN 0
        ELSE coalesce(limits.max_running, own.max_running) - coalesce(running + cancelling, 0)
    END AS limit_room,
    -- Starts are numbered, so counting them takes two lookups.
    CASE WHEN coalesce(limits.max_starts, own.max_starts) IS NOT NULL
    THEN coalesce(limits.max_starts, own.max_starts) - coalesce((
        SELECT last FROM sluicegate.starts WHERE kind = own.kind AND first >= first_start
        ORDER BY first DESC LIMIT 1
    ) - (
        SELECT first FROM sluicegate.starts WHERE kind = own.kind AND first >= first_start
        ORDER BY first LIMIT 1
    ) + 1, 0) END AS rate_room
FROM sluicegate.node_kinds AS own LEFT JOIN sluicegate.lanes USING (kind)
    LEFT JOIN sluicegate.limits ON NOT is_group AND name = ANY (ARRAY[own.kind]);

-- How many more tasks a group may start. In `starts`, a group's name has a space in front, which no
-- kind can have.
CREATE FUNCTION rules.group_room(its_name text, group_limit integer) RETURNS TABLE (room bigint)
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN is_paused THEN 0 ELSE least(
        {NO_BOUND},
        CASE WHEN coalesce(max_running, group_limit) IS NOT NULL
        THEN coalesce(max_running, group_limit)
            - (SELECT sum(running) FROM sluicegate.group_lanes WHERE group_name = its_name) END,
        CASE WHEN max_starts IS NOT NULL THEN max_starts - coalesce((
            SELECT last FROM sluicegate.starts WHERE kind = ' ' || name ORDER BY first DESC LIMIT 1
        ) - (
            SELECT first FROM sluicegate.starts WHERE kind = ' ' || name ORDER BY first LIMIT 1
        ) + 1, 0) END
    ) END
    FROM (SELECT) AS one LEFT JOIN sluicegate.limits ON is_group AND name = its_name
$$;

-- What a ready task of each kind waits for on each node. Readers take max(reason), as the alphabet
-- puts the most hopeful last: limit, rate, worker.
CREATE VIEW rules.kind_waits AS
SELECT kind,
    CASE WHEN limit_room <= 0 THEN 'limit' WHEN rate_room <= 0 THEN 'rate' ELSE 'worker' END
        AS reason
FROM rules.allowances;

-- What each unfinished task waits for once nothing blocks it, and who holds the key that it lacks.
CREATE VIEW rules.waits AS
SELECT seq, blockers, run_at,
    CASE
        WHEN (SELECT is_paused FROM sluicegate.limits WHERE NOT is_group AND name = live.kind)
            OR (SELECT is_paused FROM sluicegate.limits WHERE is_group AND name = live.group_name)
            THEN 'paused'
        WHEN (SELECT is_held FROM sluicegate.group_lanes WHERE group_name = live.group_name LIMIT 1)
            THEN 'group'
        ELSE (SELECT max(reason) FROM rules.kind_waits WHERE kind = live.kind)
    END AS reason,
    CASE WHEN blockers & ({KEY} | {STAGED}) = {KEY} THEN (
        SELECT id FROM sluicegate.tasks WHERE seq = (SELECT holder FROM rules.key_queue(live.key))
    ) END AS ahead
FROM sluicegate.live;

-- The tasks under a cancelled one that the cancel has yet to reach. A cancel never reaches an undo.
CREATE VIEW rules.awaiting_cancel AS
SELECT seq FROM sluicegate.live WHERE state NOT IN {CANCELLED} AND (
    WITH RECURSIVE above (parent, record) AS (
        SELECT parent, record FROM sluicegate.tasks WHERE seq = live.seq AND record IS NOT NULL
        UNION ALL SELECT tasks.parent, tasks.record
        FROM above JOIN sluicegate.tasks ON tasks.seq = ANY (ARRAY[above.parent])
        WHERE tasks.record IS NOT NULL
    )
    SELECT true FROM above WHERE (
        SELECT true FROM sluicegate.cancels
        WHERE parent = above.parent AND record IN ('', above.record) LIMIT 1
    ) LIMIT 1
);

-- Each id that `unique` answered with another task, and that task's id while it is stored.
CREATE VIEW rules.aliased AS
SELECT aliases.id AS alias, tasks.id
FROM sluicegate.aliases JOIN sluicegate.tasks ON tasks.seq = ANY (ARRAY[aliases.seq]);

-- The number of tasks by kind and state. Staged tasks are in no lane yet, and their kind may have
-- none.
CREATE VIEW rules.counts AS
SELECT kind, state COLLATE "C" AS state, sum(held + parked)::bigint AS tasks,
    sum(parked)::bigint AS waiting
FROM (
    SELECT kind, counted.* FROM sluicegate.lanes, LATERAL (VALUES
        ('Queued', queued + queued_children, 0),
        ('Running', running, waiting + sleeping + waiting_children),
        ('Cancelling', cancelling, unwinding),
        ('Succeeded', succeeded, 0), ('Failed', failed, 0), ('Cancelled', cancelled, 0)
    ) AS counted (state, held, parked)
    UNION ALL SELECT kind, 'Queued', 1, 0 FROM rules.staged
) AS parts GROUP BY 1, 2;

CREATE VIEW rules.next_due AS
SELECT least(
    (SELECT 0 FROM rules.staged ORDER BY seq LIMIT 1),
    (SELECT 0 FROM rules.cancels_in_order ORDER BY asked_at DESC LIMIT 1),
    (SELECT 0 FROM rules.to_review ORDER BY seq LIMIT 1),
    (SELECT run_at FROM rules.delayed ORDER BY run_at LIMIT 1),
    (SELECT min(expires_at) FROM rules.expiring),
    (SELECT frees_at FROM rules.starts_by_expiry ORDER BY frees_at LIMIT 1)
) AS due_at;

-- When each node may next have something to do, if nothing but time passes.
CREATE VIEW rules.next_due_for AS
SELECT id AS node, CASE WHEN due_at > 0 THEN least(
    (SELECT min(expires_at) FROM rules.expiring),
    coalesce((
        SELECT run_at FROM (
            SELECT kind, run_at FROM rules.delayed ORDER BY run_at LIMIT {LOOK_AHEAD}
        ) AS soon
        WHERE (SELECT true FROM sluicegate.node_kinds WHERE kind = soon.kind AND node = nodes.id) LIMIT 1
    ), (
        SELECT run_at FROM rules.delayed
        ORDER BY run_at LIMIT 1 OFFSET {LOOK_AHEAD}
    )),
    coalesce((
        SELECT frees_at FROM (
            SELECT kind, frees_at FROM rules.starts_by_expiry ORDER BY frees_at LIMIT {LOOK_AHEAD}
        ) AS soon
        WHERE starts_with(kind, ' ')
            OR (SELECT true FROM sluicegate.node_kinds WHERE kind = soon.kind AND node = nodes.id)
        LIMIT 1
    ), (
        SELECT frees_at FROM rules.starts_by_expiry
        ORDER BY frees_at LIMIT 1 OFFSET {LOOK_AHEAD}
    ))
) ELSE due_at END AS due_at
FROM sluicegate.nodes, (SELECT * FROM rules.next_due OFFSET 0) AS for_anyone;

-- The suspects that each node may claim beside those that it runs. constants.py explains the
-- weights.
CREATE VIEW rules.claimable_suspects AS
SELECT own.node, seq, process
FROM (
    SELECT seq, kind, crashes FROM sluicegate.live
    WHERE blockers & {SUSPECT} <> 0 AND node IS NULL AND blockers = {SUSPECT} AND (
        SELECT is_held FROM sluicegate.group_lanes WHERE group_name = live.group_name LIMIT 1
    ) IS NOT TRUE
) AS suspect, LATERAL (SELECT * FROM rules.allowances WHERE kind = suspect.kind OFFSET 0) AS own
WHERE least(limit_room, rate_room, 1) > 0
    AND (1 << least(crashes, {CRASHES_TO_RUN_ALONE})) + (
        SELECT coalesce(sum(1 << least(crashes, {CRASHES_TO_RUN_ALONE})), 0) FROM sluicegate.live
        WHERE blockers & {SUSPECT} <> 0 AND node = own.node
    ) <= {SUSPECT_WEIGHT};

CREATE VIEW rules.snapshots AS
SELECT true AS fits, tasks.seq, id, tasks.kind, coalesce({SHOWN_STATE}, endings.state) AS state,
    -- A task that waits in memory is shown as one that is parked.
    CASE WHEN {MAY_WAIT_IN_MEMORY} THEN blockers | {TREE} ELSE blockers END AS blockers,
    CASE WHEN live.seq IS NOT NULL AND node IS NULL THEN
        (SELECT reason FROM rules.waits WHERE seq = tasks.seq)
    END AS waits_for,
    priority, tasks.key, coalesce(live.attempt, endings.attempt) AS attempt,
    coalesce(endings.cleanup, 'not_started') AS cleanup,
    coalesce(
        (SELECT progress FROM sluicegate.reports
            WHERE seq = tasks.seq AND attempt = coalesce(live.attempt, endings.attempt)),
        (SELECT '{"fraction":' || (1.0 * sum(spawned - unfinished) / sum(total)) || ',"message":"'
                || sum(spawned - unfinished) || ' of ' || sum(total) || '"}'
            FROM sluicegate.records WHERE seq = tasks.seq AND type = 'map' AND total > 0)
    ) AS progress,
    coalesce(live.error, endings.error) AS error, accepted_at,
    coalesce(live.run_at, endings.run_at) AS run_at,
    CASE WHEN {IS_AHEAD} THEN NULL ELSE coalesce(live.started_at, endings.started_at) END
        AS started_at, ended_at,
    coalesce(live.size, endings.size) AS size, is_named, meta, note, input, result,
    CASE WHEN tasks.parent IS NOT NULL THEN coalesce(
        (SELECT id FROM sluicegate.tasks AS above WHERE above.seq = tasks.parent),
        (SELECT pruned_id FROM sluicegate.journals WHERE seq = tasks.parent)
    ) END AS parent,
    tasks.parent IS NOT NULL AND record IS NULL AS is_undo,
    CASE WHEN blockers & {TIME} <> 0 AND held_claim = live.claim THEN 'code'
        WHEN node IS NULL THEN wait_reason
        WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_REASON} FROM sluicegate.records {FIRST_WAIT})
    END AS wait_reason,
    CASE WHEN blockers & {KEY} <> 0 THEN (SELECT ahead FROM rules.waits WHERE seq = tasks.seq)
        WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_DETAIL} FROM sluicegate.records {FIRST_WAIT})
        ELSE wait_detail END AS wait_detail,
    (SELECT CASE
        WHEN EXISTS (SELECT 1 FROM sluicegate.failed_undos WHERE ancestor = tasks.seq) THEN 'failed'
        WHEN tree_has_undone AND endings.state <> 'Succeeded' THEN 'finished'
    END FROM sluicegate.journals WHERE seq = tasks.seq) AS undo,
    (SELECT max(number) FROM sluicegate.chunks WHERE seq = tasks.seq) AS chunks,
    tasks.group_name, first_input, first_is_named, restarts
FROM sluicegate.tasks
    LEFT JOIN sluicegate.live ON live.seq = ANY (ARRAY[tasks.seq])
    LEFT JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq]);
