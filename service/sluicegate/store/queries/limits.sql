QUERY (after_group boolean, after text, most integer) RETURNS (
    is_group integer, name text, is_paused integer, max_running integer, max_starts integer,
    period bigint, capacity integer
) AS
SELECT CAST(is_group AS integer), name, CAST(is_paused AS integer), max_running, max_starts, period,
    capacity
FROM sluicegate.limits WHERE (is_group, name) > (:after_group, :after)
ORDER BY limits.is_group, name LIMIT :most
