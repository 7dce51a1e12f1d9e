-- One kind's rollups, added up in periods. The kind '' is all of them, and says when a node ran.
-- There is always a row, which has the time.
QUERY (of_kind text, minutes integer, periods integer, now bigint DEFAULT rules.clock()) RETURNS (
    read_at bigint, start_at bigint, accepted bigint, succeeded bigint, failed bigint,
    cancelled bigint, backlog bigint, timed bigint, total_wait bigint, max_wait bigint,
    total_run bigint, max_run bigint, buckets_by_minute json
) AS
SELECT * FROM (SELECT :now) AS head LEFT JOIN (
    SELECT minute / :minutes * :minutes * {MINUTE}, sum(accepted * is_own), sum(succeeded * is_own),
        sum(failed * is_own), sum(cancelled * is_own), max(backlog * is_own), sum(timed * is_own),
        sum(total_wait * is_own), max(max_wait * is_own), sum(total_run * is_own),
        max(max_run * is_own),
        {JSON_OBJECT_AGG}(CAST(minute AS text), buckets) FILTER (WHERE is_own = 1)
    FROM (
        SELECT *, CAST(kind = :of_kind AS integer) AS is_own FROM sluicegate.rollups
        WHERE kind IN ('', :of_kind)
    ) AS rollups
    WHERE minute BETWEEN (:now / {MINUTE} / :minutes - :periods + 1) * :minutes AND :now / {MINUTE}
    GROUP BY minute / :minutes
) AS summed ON true
