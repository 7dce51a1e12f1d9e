-- How much output a task has, and how many chunks of one attempt follow each durable call.
CREATE FUNCTION rules.emits(task bigint, of_attempt integer)
RETURNS TABLE (chunks integer, size integer, by_anchor json) LANGUAGE sql STABLE {PLANNER} AS $$
    SELECT coalesce(max(number), 0), coalesce(max(bytes), 0), (
        SELECT coalesce(json_object_agg(anchor, emits), '{}') FROM (
            SELECT anchor, count(*) AS emits FROM sluicegate.chunks
            WHERE seq = task AND attempt = of_attempt AND anchor IS NOT NULL GROUP BY anchor
        ) AS counted
    ) FROM sluicegate.chunks WHERE seq = task
$$;
