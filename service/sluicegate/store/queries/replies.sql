-- How each request stands, by its place among those given. The states are `rows.RequestState`.
QUERY (requests text) RETURNS (place bigint, state text, reply text) AS
SELECT place, CASE
    WHEN tasks.seq IS NULL THEN 'no task'
    WHEN is_rejected THEN 'rejected'
    WHEN reply IS NOT NULL THEN 'answered'
    WHEN is_read IS NOT FALSE AND (
        SELECT true FROM sluicegate.records
        WHERE seq = tasks.seq AND name = signals.name AND signal = signals.number
        ORDER BY number DESC LIMIT 1
    ) IS NULL THEN 'dropped'
    WHEN (SELECT true FROM sluicegate.live WHERE seq = tasks.seq) IS NULL THEN 'ended'
    ELSE 'open'
END, reply
FROM ({EACH_REQUEST}) AS given
    LEFT JOIN sluicegate.tasks ON tasks.id = ANY (ARRAY[task_id])
    -- A join on both columns may be planned with `seq` alone, and read all of the task's signals.
    LEFT JOIN sluicegate.signals ON signals.number = ANY (ARRAY[(
        SELECT number FROM sluicegate.signals WHERE seq = tasks.seq AND signal_id = given.signal_id
    )])
