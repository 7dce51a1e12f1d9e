-- Adds what has ended since `rolled_up_to` to the rollups, so that no other rule has to count
-- anything. What was accepted is worked out: it is the growth of the unfinished tasks, plus those
-- that ended.
CREATE TEMP TABLE rolling (since, until, has_caught_up);
CREATE TEMP TABLE additions (
    kind, minute, accepted DEFAULT 0, succeeded DEFAULT 0, failed DEFAULT 0, cancelled DEFAULT 0,
    backlog, timed DEFAULT 0, total_wait DEFAULT 0, max_wait DEFAULT 0, total_run DEFAULT 0,
    max_run DEFAULT 0, wait_bucket, run_bucket
);
CREATE TEMP TABLE sampled (kind, queued, unfinished);

CREATE TEMP TRIGGER rollup INSTEAD OF INSERT ON rollup_command BEGIN
    -- A rollup stops short of this microsecond, in which more tasks may still end.
    INSERT INTO rolling (since, until)
    SELECT since, min(new.now - 1, coalesce((
        SELECT ended_at FROM endings WHERE NOT is_child AND ended_at > since
        ORDER BY ended_at LIMIT 1 OFFSET json_extract(new.body, '$.limit')
    ), new.now), coalesce((
        SELECT ended_at FROM endings WHERE is_child AND ended_at > since
        ORDER BY ended_at LIMIT 1 OFFSET json_extract(new.body, '$.limit')
    ), new.now))
    FROM (SELECT max(rolled_up_to, new.now - {ROLLUPS_KEPT}) AS since FROM store);

    UPDATE rolling SET has_caught_up = until = new.now - 1
        AND NOT EXISTS (SELECT 1 FROM endings WHERE NOT is_child AND ended_at = new.now)
        AND NOT EXISTS (SELECT 1 FROM endings WHERE is_child AND ended_at = new.now);

    INSERT INTO additions (kind, minute, succeeded, failed, cancelled, timed, total_wait, max_wait,
        total_run, max_run, wait_bucket, run_bucket)
    SELECT kind, minute, tasks * (state = 'Succeeded'), tasks * (state = 'Failed'),
        tasks * (state = 'Cancelled'), tasks * is_timed, iif(is_timed, total_wait, 0),
        iif(is_timed, max(max_wait, 0), 0), iif(is_timed, total_run, 0),
        iif(is_timed, max(max_run, 0), 0), wait_bucket, run_bucket
    FROM (
        -- This select runs once for each task, so it leaves all that it can to the sums.
        SELECT kind, state, ended_at / {MINUTE} AS minute, {IS_TIMED} AS is_timed,
            count(*) AS tasks, sum(max(started_at - run_at, 0)) AS total_wait,
            max(started_at - run_at) AS max_wait, sum(max(ended_at - started_at, 0)) AS total_run,
            max(ended_at - started_at) AS max_run, {WAIT_BUCKET} AS wait_bucket,
            {RUN_BUCKET} AS run_bucket
        FROM rolling CROSS JOIN endings
        WHERE (NOT is_child AND ended_at > since AND ended_at <= until)
            OR (is_child AND ended_at > since AND ended_at <= until)
        -- Sorting is most of the cost, and one number sorts faster than four.
        GROUP BY kind, state, ((minute * 128 + wait_bucket) * 128 + run_bucket) * 2 + (attempt > 0)
    );

    INSERT INTO rollup_balances (kind, unfinished)
    SELECT kind, -sum(succeeded + failed + cancelled) FROM additions GROUP BY kind
    ON CONFLICT (kind) DO UPDATE SET unfinished = unfinished + excluded.unfinished;

    INSERT INTO sampled SELECT kind, sum(tasks * (state = 'Queued')), sum(tasks) FROM counts
    WHERE state IN ('Queued', 'Running', 'Cancelling') AND tasks > 0 GROUP BY kind;

    INSERT INTO additions (kind, minute, accepted, backlog)
    SELECT kind, new.now / {MINUTE}, max(sum(unfinished), 0) * has_caught_up, sum(queued)
    FROM rolling, (
        SELECT * FROM sampled UNION ALL SELECT kind, 0, -unfinished FROM rollup_balances
    ) GROUP BY kind HAVING sum(queued) > 0 OR sum(unfinished) * has_caught_up > 0;

    DELETE FROM rollup_balances WHERE (SELECT has_caught_up FROM rolling)
        AND (kind, unfinished) NOT IN (SELECT kind, unfinished FROM sampled);
    INSERT OR IGNORE INTO rollup_balances (kind, unfinished)
    SELECT kind, unfinished FROM rolling, sampled WHERE has_caught_up;

    -- The row of all kinds has a backlog for each minute in which a node ran, even if it is 0.
    INSERT INTO additions (kind, minute, backlog) VALUES ('', new.now / {MINUTE}, 0);

    INSERT INTO rollups (kind, minute, accepted, succeeded, failed, cancelled, backlog, timed,
        total_wait, max_wait, total_run, max_run)
    SELECT iif(is_total, '', kind), minute, sum(accepted), sum(succeeded), sum(failed),
        sum(cancelled), sum(backlog), sum(timed), sum(total_wait), max(max_wait), sum(total_run),
        max(max_run)
    FROM additions, (SELECT 0 AS is_total UNION ALL SELECT 1) WHERE is_total OR kind <> ''
    GROUP BY 1, 2
    ON CONFLICT (kind, minute) DO UPDATE SET accepted = accepted + excluded.accepted,
        succeeded = succeeded + excluded.succeeded, failed = failed + excluded.failed,
        cancelled = cancelled + excluded.cancelled,
        backlog = coalesce(max(backlog, excluded.backlog), backlog, excluded.backlog),
        timed = timed + excluded.timed,
        total_wait = total_wait + excluded.total_wait, max_wait = max(max_wait, excluded.max_wait),
        total_run = total_run + excluded.total_run, max_run = max(max_run, excluded.max_run);

    UPDATE rollups SET buckets = (
        SELECT json_group_object(key, tasks) FROM (
            SELECT key, sum(value) AS tasks FROM (
                SELECT key, value FROM json_each(rollups.buckets)
                UNION ALL SELECT key, value FROM json_each(added.buckets)
            ) GROUP BY key
        )
    ) FROM (
        SELECT owner, minute, json_group_object(bucket, tasks) AS buckets FROM (
            SELECT iif(is_total, '', kind) AS owner, minute, sum(timed) AS tasks,
                iif(is_wait, 'w' || wait_bucket, 'r' || run_bucket) AS bucket
            FROM additions, (SELECT 0 AS is_total UNION ALL SELECT 1),
                (SELECT 0 AS is_wait UNION ALL SELECT 1)
            WHERE timed > 0 GROUP BY owner, minute, bucket
        ) GROUP BY owner, minute
    ) AS added WHERE (rollups.kind, rollups.minute) = (owner, added.minute);

    DELETE FROM rollups WHERE (kind, minute) IN (
        SELECT kind, minute FROM rollups WHERE minute < (new.now - {ROLLUPS_KEPT}) / {MINUTE}
        LIMIT json_extract(new.body, '$.limit')
    );

    -- If the clock has stepped back, `rolled_up_to` follows it, so that the counting goes on.
    UPDATE store SET rolled_up_to = (SELECT until FROM rolling);

    INSERT INTO results SELECT iif(until < new.now - 1, 'true', 'false') FROM rolling;
    DELETE FROM rolling;
    DELETE FROM additions;
    DELETE FROM sampled;
END;
