-- How much output a task has, and how many chunks of one attempt follow each durable call.
SELECT coalesce(max(number), 0), coalesce(max(bytes), 0), (
    SELECT json_group_object(anchor, emits) FROM (
        SELECT anchor, count(*) AS emits FROM chunks
        WHERE seq = :task AND attempt = :of_attempt AND anchor IS NOT NULL GROUP BY anchor
    )
) FROM chunks WHERE seq = :task
