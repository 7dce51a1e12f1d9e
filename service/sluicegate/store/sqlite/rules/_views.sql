-- How many more tasks each node's limit and rate allow for each kind. NULL is no bound.
CREATE TEMP VIEW allowances AS
SELECT kind, node, process, period, head_rank, head_seq,
    max_running - coalesce(running + cancelling, 0) AS limit_room,
    -- Starts are numbered, so counting them takes two lookups.
    iif(max_starts IS NULL, NULL, max_starts - coalesce(
        (SELECT last FROM starts WHERE kind = node_kinds.kind ORDER BY first DESC LIMIT 1)
        - (SELECT min(first) FROM starts WHERE kind = node_kinds.kind) + 1,
        0
    )) AS rate_room
FROM node_kinds LEFT JOIN lanes USING (kind);

-- Where nodes differ, max(reason) is the most hopeful: worker, then rate, then limit.
CREATE TEMP VIEW kind_waits AS
SELECT kind,
    CASE WHEN limit_room <= 0 THEN 'limit' WHEN rate_room <= 0 THEN 'rate' ELSE 'worker' END
        AS reason
FROM allowances;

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
        WHERE (SELECT true FROM node_kinds WHERE kind = soon.kind AND node = nodes.id) LIMIT 1
    ), (
        SELECT frees_at FROM starts
        ORDER BY frees_at LIMIT 1 OFFSET {LOOK_AHEAD}
    ))
    UNION ALL SELECT 0 WHERE EXISTS (SELECT 1 FROM live WHERE blockers & {REVIEW})
)) AS due_at
FROM nodes;

-- Each node with each suspect that is light enough to join the ones that it runs.
CREATE TEMP VIEW claimable_suspects AS
SELECT allowances.node, seq, kind, state, rank, size, process
FROM live INDEXED BY live_suspects CROSS JOIN allowances USING (kind)
WHERE blockers & {SUSPECT} AND live.node IS NULL AND blockers = {SUSPECT}
    AND min(coalesce(limit_room, 1), coalesce(rate_room, 1)) > 0
    AND (1 << min(crashes, {CRASHES_TO_RUN_ALONE})) + (
        SELECT total(1 << min(crashes, {CRASHES_TO_RUN_ALONE}))
        FROM live AS running INDEXED BY live_suspects
        WHERE running.blockers & {SUSPECT} AND running.node = allowances.node
    ) <= {SUSPECT_WEIGHT};

CREATE TEMP VIEW snapshots AS
SELECT tasks.seq, id, tasks.kind, coalesce({SHOWN_STATE}, endings.state) AS state,
    blockers,
    CASE WHEN live.seq IS NOT NULL AND node IS NULL THEN
        (SELECT max(reason) FROM kind_waits WHERE kind = tasks.kind)
    END AS kind_waits_for,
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
    coalesce(live.started_at, endings.started_at) AS started_at, ended_at,
    coalesce(live.size, endings.size) AS size, is_named, meta, note, input, result,
    (SELECT id FROM tasks AS above WHERE above.seq = tasks.parent) AS parent,
    tasks.parent IS NOT NULL AND record IS NULL AS is_undo,
    CASE WHEN node IS NULL THEN wait_reason END AS wait_reason, wait_detail,
    (SELECT CASE
        WHEN EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = tasks.seq) THEN 'failed'
        WHEN tree_has_undone AND endings.state <> 'Succeeded' THEN 'finished'
    END FROM journals WHERE seq = tasks.seq) AS undo,
    (SELECT max(number) FROM chunks WHERE seq = tasks.seq) AS chunks
FROM tasks
    LEFT JOIN live ON live.seq = tasks.seq
    LEFT JOIN endings ON endings.seq = tasks.seq;
