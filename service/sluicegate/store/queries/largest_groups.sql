-- Of the groups with tasks or limits, the largest whose names hold a text. One with exactly that
-- name comes first. It reads every group. `folded` is the text with ASCII in lower case.
QUERY (exact text, folded text, most integer) RETURNS (
    name text, queued bigint, running bigint, waiting bigint, is_paused integer,
    max_running integer, max_starts integer, period bigint, capacity integer
) AS
SELECT group_name, queued, running, tasks - queued - running, CAST(is_paused AS integer),
    max_running, max_starts, period, capacity
FROM (
    SELECT group_name, sum(queued) AS queued, sum(running) AS running, sum(tasks) AS tasks FROM (
        SELECT group_name, queued, running, tasks FROM sluicegate.group_lanes
        UNION ALL SELECT name, 0, 0, 0 FROM sluicegate.limits WHERE is_group = true
    ) AS known
    WHERE :folded = '' OR replace(lower(group_name), :folded, '') <> lower(group_name)
    GROUP BY group_name ORDER BY group_name = :exact DESC, sum(tasks) DESC, group_name LIMIT :most
) AS largest LEFT JOIN sluicegate.limits ON is_group = true AND name = ANY (ARRAY[group_name])
