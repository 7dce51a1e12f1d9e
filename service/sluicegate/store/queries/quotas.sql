QUERY () RETURNS (
    name text, is_paused integer, max_running integer, max_units integer, period bigint,
    held_until bigint, running integer, spent bigint
) AS
SELECT quotas.name, CAST(is_paused IS TRUE AS integer),
    coalesce(limits.max_running, quotas.max_running), coalesce(max_starts, max_units),
    coalesce(limits.period, quotas.period), held_until, running, spent
FROM sluicegate.quotas LEFT JOIN sluicegate.limits
    ON is_group = false AND limits.name = ANY (ARRAY['{QUOTA_PREFIX}' || quotas.name])
