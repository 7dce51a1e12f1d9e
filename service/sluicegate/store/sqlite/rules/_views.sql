-- How many more tasks each node's limit and rate allow for each kind. NULL is no bound. A limit
-- that was set at run time overrides the one in the node's code.
CREATE TEMP VIEW allowances AS
SELECT kind, node, process, rerun, head_rank, head_seq,
    EXISTS (SELECT 1 FROM group_lanes) AND EXISTS (
        SELECT 1 FROM group_lanes WHERE kind = own.kind AND head_rank IS NOT NULL AND NOT is_held
    ) AS has_groups,
    iif(is_paused, 0,
        coalesce(limits.max_running, own.max_running) - coalesce(running + cancelling, 0)
    ) AS limit_room,
    -- Starts are numbered, so counting them takes two lookups.
    iif(coalesce(limits.max_starts, own.max_starts) IS NULL, NULL,
        coalesce(limits.max_starts, own.max_starts) - coalesce(
            (SELECT last FROM starts WHERE kind = own.kind ORDER BY first DESC LIMIT 1)
            - (SELECT min(first) FROM starts WHERE kind = own.kind) + 1,
            0
        )
    ) AS rate_room
FROM node_kinds AS own LEFT JOIN lanes USING (kind)
    LEFT JOIN limits ON is_group = 0 AND name = own.kind;

-- How many more tasks the group of each lane may start. In `starts`, a group's name has a space in
-- front, which no kind can have.
CREATE TEMP VIEW group_rooms AS
SELECT group_name, kind, CASE WHEN is_paused THEN 0 ELSE min(
    CASE WHEN coalesce(max_running, group_limit) IS NULL THEN {NO_BOUND}
    ELSE coalesce(max_running, group_limit)
        - (SELECT sum(running) FROM group_lanes WHERE group_name = lane.group_name) END,
    CASE WHEN max_starts IS NULL THEN {NO_BOUND} ELSE max_starts - coalesce(
        (SELECT last FROM starts WHERE kind = ' ' || name ORDER BY first DESC LIMIT 1)
        - (SELECT min(first) FROM starts WHERE kind = ' ' || name) + 1,
        0
    ) END
) END AS room
FROM group_lanes AS lane CROSS JOIN store LEFT JOIN limits ON is_group = 1 AND name = group_name;

-- What a ready task of each kind waits for on each node. Readers take max(reason), as the alphabet
-- puts the most hopeful last: limit, rate, worker.
CREATE TEMP VIEW kind_waits AS
SELECT kind,
    CASE WHEN limit_room <= 0 THEN 'limit' WHEN rate_room <= 0 THEN 'rate' ELSE 'worker' END
        AS reason
FROM allowances;

-- What each unfinished task waits for once nothing blocks it, and who holds the key that it lacks.
CREATE TEMP VIEW waits AS
SELECT seq, blockers, run_at,
    CASE
        WHEN (SELECT is_paused FROM limits WHERE is_group = 0 AND name = live.kind)
            OR (SELECT is_paused FROM limits WHERE is_group = 1 AND name = live.group_name)
            THEN 'paused'
        WHEN (SELECT is_held FROM group_lanes WHERE group_name = live.group_name) THEN 'group'
        ELSE (SELECT max(reason) FROM kind_waits WHERE kind = live.kind)
    END AS reason,
    CASE WHEN blockers & {KEY} THEN (
        SELECT id FROM live AS holder CROSS JOIN tasks USING (seq)
        WHERE holder.key = live.key AND holder.blockers & {KEY} = 0
    ) END AS ahead
FROM live;

-- The tasks under a cancelled one that the cancel has yet to reach. A cancel never reaches an undo.
CREATE TEMP VIEW awaiting_cancel AS
SELECT seq FROM live WHERE state NOT IN {CANCELLED} AND (
    WITH RECURSIVE above (parent, record) AS (
        SELECT parent, record FROM tasks WHERE seq = live.seq AND record IS NOT NULL
        UNION ALL SELECT tasks.parent, tasks.record
        FROM above JOIN tasks ON tasks.seq = above.parent
        WHERE tasks.record IS NOT NULL
    )
    SELECT true FROM above WHERE (
        SELECT true FROM cancels
        WHERE parent = above.parent AND record IN ('', above.record) LIMIT 1
    ) LIMIT 1
);

-- Each id that `unique` answered with another task, and that task's id while it is stored.
CREATE TEMP VIEW aliased AS
SELECT aliases.id AS alias, tasks.id FROM aliases CROSS JOIN tasks USING (seq);

CREATE TEMP VIEW counts AS
SELECT kind, 'Queued' AS state, queued + queued_children AS tasks, 0 AS waiting FROM lanes
UNION ALL SELECT kind, 'Running', running + waiting + sleeping + waiting_children,
    waiting + sleeping + waiting_children FROM lanes
UNION ALL SELECT kind, 'Cancelling', cancelling + unwinding, unwinding FROM lanes
UNION ALL SELECT kind, 'Succeeded', succeeded, 0 FROM lanes
UNION ALL SELECT kind, 'Failed', failed, 0 FROM lanes
UNION ALL SELECT kind, 'Cancelled', cancelled, 0 FROM lanes;

-- When each node may next have something to do, if nothing but time passes.
CREATE TEMP VIEW next_due_for AS
SELECT id AS node, (SELECT min(due_at) FROM (
    SELECT coalesce((
        SELECT run_at FROM (
            SELECT kind, run_at FROM live WHERE blockers & {TIME} ORDER BY run_at LIMIT {LOOK_AHEAD}
        ) AS soon
        WHERE (SELECT true FROM node_kinds WHERE kind = soon.kind AND node = nodes.id) LIMIT 1
    ), (
        SELECT run_at FROM live WHERE blockers & {TIME}
        ORDER BY run_at LIMIT 1 OFFSET {LOOK_AHEAD}
    )) AS due_at
    UNION ALL SELECT coalesce((
        SELECT frees_at FROM (
            SELECT kind, frees_at FROM starts ORDER BY frees_at LIMIT {LOOK_AHEAD}
        ) AS soon
        WHERE kind GLOB ' *'
            OR (SELECT true FROM node_kinds WHERE kind = soon.kind AND node = nodes.id) LIMIT 1
    ), (
        SELECT frees_at FROM starts
        ORDER BY frees_at LIMIT 1 OFFSET {LOOK_AHEAD}
    ))
    UNION ALL SELECT min(expires_at) FROM live WHERE {MAY_EXPIRE}
    UNION ALL SELECT 0 WHERE EXISTS (SELECT 1 FROM live WHERE blockers & {REVIEW})
        OR EXISTS (SELECT 1 FROM cancels)
)) AS due_at
FROM nodes;

-- The suspects that each node may claim beside those that it runs. constants.py explains the
-- weights.
CREATE TEMP VIEW claimable_suspects AS
SELECT allowances.node, seq, kind, group_name, state, size, process
FROM live INDEXED BY live_suspects CROSS JOIN allowances USING (kind)
WHERE blockers & {SUSPECT} AND live.node IS NULL AND blockers = {SUSPECT}
    AND min(coalesce(limit_room, 1), coalesce(rate_room, 1)) > 0
    AND (SELECT is_held FROM group_lanes WHERE group_name = live.group_name) IS NOT 1
    AND (1 << min(crashes, {CRASHES_TO_RUN_ALONE})) + (
        SELECT total(1 << min(crashes, {CRASHES_TO_RUN_ALONE}))
        FROM live AS running INDEXED BY live_suspects
        WHERE running.blockers & {SUSPECT} AND running.node = allowances.node
    ) <= {SUSPECT_WEIGHT};

CREATE TEMP VIEW snapshots AS
SELECT tasks.seq, id, tasks.kind, coalesce({SHOWN_STATE}, endings.state) AS state,
    -- A task that waits in memory is shown as one that is parked.
    CASE WHEN {MAY_WAIT_IN_MEMORY} THEN blockers | {TREE} ELSE blockers END AS blockers,
    CASE WHEN live.seq IS NOT NULL AND node IS NULL THEN
        (SELECT reason FROM waits WHERE seq = tasks.seq)
    END AS waits_for,
    priority, tasks.key, coalesce(live.attempt, endings.attempt) AS attempt,
    coalesce(endings.cleanup, 'not_started') AS cleanup,
    coalesce(
        (SELECT progress FROM reports
            WHERE seq = tasks.seq AND attempt = coalesce(live.attempt, endings.attempt)),
        (SELECT '{"fraction":' || (1.0 * sum(spawned - unfinished) / sum(total)) || ',"message":"'
                || sum(spawned - unfinished) || ' of ' || sum(total) || '"}'
            FROM records INDEXED BY records_of_maps
            WHERE seq = tasks.seq AND type = 'map' AND total > 0)
    ) AS progress,
    coalesce(live.error, endings.error) AS error, accepted_at,
    coalesce(live.run_at, endings.run_at) AS run_at,
    CASE WHEN {IS_AHEAD} THEN NULL ELSE coalesce(live.started_at, endings.started_at) END
        AS started_at, ended_at,
    coalesce(live.size, endings.size) AS size, is_named, meta, note, input, result,
    CASE WHEN tasks.parent IS NOT NULL THEN coalesce(
        (SELECT id FROM tasks AS above WHERE above.seq = tasks.parent),
        (SELECT pruned_id FROM journals WHERE seq = tasks.parent)
    ) END AS parent,
    tasks.parent IS NOT NULL AND record IS NULL AS is_undo,
    CASE WHEN blockers & {TIME} <> 0 AND held_claim = live.claim THEN 'code'
        WHEN node IS NULL THEN wait_reason
        WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_REASON} FROM records {FIRST_WAIT})
    END AS wait_reason,
    CASE WHEN blockers & {KEY} THEN (SELECT ahead FROM waits WHERE seq = tasks.seq)
        WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_DETAIL} FROM records {FIRST_WAIT})
        ELSE wait_detail END AS wait_detail,
    (SELECT CASE
        WHEN EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = tasks.seq) THEN 'failed'
        WHEN tree_has_undone AND endings.state <> 'Succeeded' THEN 'finished'
    END FROM journals WHERE seq = tasks.seq) AS undo,
    (SELECT max(number) FROM chunks WHERE seq = tasks.seq) AS chunks, tasks.group_name,
    first_input, first_is_named, restarts
FROM tasks
    LEFT JOIN live ON live.seq = tasks.seq
    LEFT JOIN endings ON endings.seq = tasks.seq;
