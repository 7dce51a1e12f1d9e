-- Adds what has ended since `rolled_up_to` to the rollups, so that no other rule has to count
-- anything. What was accepted is worked out: it is the growth of the unfinished tasks, plus those
-- that ended.
CREATE FUNCTION rules.rollup(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    most integer := body -> 'limit';
    since bigint := greatest((SELECT rolled_up_to FROM sluicegate.store), now - {ROLLUPS_KEPT});
    -- A rollup stops short of this microsecond, in which more tasks may still end.
    until bigint := least(now - 1, (
        SELECT ended_at FROM sluicegate.endings WHERE NOT is_child AND ended_at > since
        ORDER BY ended_at LIMIT 1 OFFSET most
    ), (
        SELECT ended_at FROM sluicegate.endings WHERE is_child AND ended_at > since
        ORDER BY ended_at LIMIT 1 OFFSET most
    ));
    has_caught_up boolean := until = now - 1
        AND NOT EXISTS (SELECT FROM sluicegate.endings WHERE NOT is_child AND ended_at = now)
        AND NOT EXISTS (SELECT FROM sluicegate.endings WHERE is_child AND ended_at = now);
BEGIN
    WITH ended AS (
        SELECT kind, ended_at / {MINUTE} AS minute, state, count(*) AS tasks, count(run) AS timed,
            sum(wait) AS total_wait, max(wait) AS max_wait,
            sum(run) AS total_run, max(run) AS max_run,
            width_bucket(wait, CAST(ARRAY{TIME_BOUNDS} AS bigint[])) AS wait_bucket,
            width_bucket(run, CAST(ARRAY{TIME_BOUNDS} AS bigint[])) AS run_bucket
        FROM (
            SELECT * FROM sluicegate.endings
            WHERE NOT is_child AND ended_at > since AND ended_at <= until
            UNION ALL SELECT * FROM sluicegate.endings
            WHERE is_child AND ended_at > since AND ended_at <= until
        ) AS endings, LATERAL (
            SELECT CASE WHEN {IS_TIMED} THEN greatest(started_at - run_at, 0) END AS wait,
                CASE WHEN {IS_TIMED} THEN greatest(ended_at - started_at, 0) END AS run
        ) AS times
        GROUP BY 1, 2, 3, wait_bucket, run_bucket
    ), spread AS MATERIALIZED (
        SELECT owner, minute, jsonb_object_agg(bucket, tasks)::text AS buckets FROM (
            SELECT owner, minute, bucket, sum(timed) AS tasks
            FROM ended, LATERAL (VALUES (kind), ('')) AS owners (owner),
                LATERAL (VALUES ('w' || wait_bucket), ('r' || run_bucket)) AS both_times (bucket)
            WHERE timed > 0 GROUP BY 1, 2, 3
        ) AS counted GROUP BY 1, 2
    ), sampled AS (
        SELECT kind, sum(queued) AS queued, sum(unfinished) AS unfinished, sum(balance) AS balance
        FROM (
            SELECT kind, tasks * (state = 'Queued')::int, tasks, 0 FROM rules.counts
            WHERE state IN ('Queued', 'Running', 'Cancelling') AND tasks > 0
            UNION ALL SELECT kind, 0, 0, unfinished FROM sluicegate.rollup_balances
            UNION ALL SELECT kind, 0, 0, -tasks FROM ended
        ) AS parts (kind, queued, unfinished, balance)
        GROUP BY kind
    ), balanced AS (
        INSERT INTO sluicegate.rollup_balances AS old (kind, unfinished)
        SELECT * FROM (
            SELECT kind, CASE WHEN has_caught_up THEN unfinished ELSE balance END AS next
            FROM sampled
        ) AS each
        WHERE next <> coalesce(
            (SELECT unfinished FROM sluicegate.rollup_balances WHERE kind = each.kind), 0
        )
        ON CONFLICT (kind) DO UPDATE SET unfinished = excluded.unfinished
    ), additions AS (
        SELECT *, 0 AS accepted, NULL::bigint AS backlog FROM ended
        UNION ALL SELECT kind, now / {MINUTE}, '', 0, 0, 0, 0, 0, 0, 0, 0, accepted, queued
        FROM sampled, greatest((unfinished - balance) * has_caught_up::int, 0) AS accepted
        WHERE accepted > 0 OR queued > 0
        -- The row of all kinds has a backlog for each minute in which a node ran, even if it is 0.
        UNION ALL SELECT '', now / {MINUTE}, '', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0
    )
    INSERT INTO sluicegate.rollups AS old (kind, minute, accepted, succeeded, failed, cancelled,
        backlog, timed, total_wait, max_wait, total_run, max_run, buckets)
    SELECT *, coalesce((SELECT buckets FROM spread WHERE (owner, minute) = (its_kind, at)), '{}')
    FROM (
        SELECT CASE WHEN is_total THEN '' ELSE kind END, minute, sum(accepted),
            sum(tasks * (state = 'Succeeded')::int), sum(tasks * (state = 'Failed')::int),
            sum(tasks * (state = 'Cancelled')::int), sum(backlog), sum(timed),
            coalesce(sum(total_wait), 0), coalesce(max(max_wait), 0),
            coalesce(sum(total_run), 0), coalesce(max(max_run), 0)
        FROM additions, (VALUES (false), (true)) AS copies (is_total) WHERE is_total OR kind <> ''
        GROUP BY 1, 2
    ) AS summed (its_kind, at)
    ON CONFLICT (kind, minute) DO UPDATE SET accepted = old.accepted + excluded.accepted,
        succeeded = old.succeeded + excluded.succeeded, failed = old.failed + excluded.failed,
        cancelled = old.cancelled + excluded.cancelled,
        backlog = greatest(old.backlog, excluded.backlog), timed = old.timed + excluded.timed,
        total_wait = old.total_wait + excluded.total_wait,
        max_wait = greatest(old.max_wait, excluded.max_wait),
        total_run = old.total_run + excluded.total_run,
        max_run = greatest(old.max_run, excluded.max_run),
        buckets = CASE WHEN excluded.timed = 0 THEN old.buckets ELSE (
            SELECT jsonb_object_agg(key, tasks)::text FROM (
                SELECT key, sum(value::bigint) AS tasks FROM (
                    SELECT * FROM jsonb_each(old.buckets::jsonb)
                    UNION ALL SELECT * FROM jsonb_each(excluded.buckets::jsonb)
                ) AS parts GROUP BY key
            ) AS merged
        ) END;

    DELETE FROM sluicegate.rollup_balances WHERE unfinished = 0;
    DELETE FROM sluicegate.rollups WHERE ctid = ANY (array(
        SELECT ctid FROM sluicegate.rollups WHERE minute < (now - {ROLLUPS_KEPT}) / {MINUTE}
        ORDER BY minute LIMIT most
    ));

    -- If the clock has stepped back, `rolled_up_to` follows it, so that the counting goes on.
    UPDATE sluicegate.store SET rolled_up_to = until;
    RETURN to_json(until < now - 1);
END $$;
