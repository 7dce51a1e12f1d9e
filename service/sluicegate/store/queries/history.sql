-- Only attempts that gave no result have rows. A running or successful one is read from its task.
QUERY (task_id text) RETURNS (
    number integer, started_at bigint, ended_at bigint, outcome text, cleanup text, error text,
    traceback text, logs text, ran_on text, retried_at bigint, from_step text, has_new_input boolean
) AS
WITH task AS (SELECT seq FROM sluicegate.tasks WHERE id = :task_id)
SELECT attempt.*, retried_at, from_step, has_new_input FROM (
    SELECT number, started_at, ended_at, outcome, cleanup, error, traceback, logs, ran_on
    FROM task LEFT JOIN sluicegate.attempts ON attempts.seq = ANY (ARRAY[task.seq])
    UNION ALL
    SELECT attempt, started_at, NULL, NULL, NULL, NULL, NULL, NULL, ran_on
    FROM sluicegate.live WHERE seq = (SELECT seq FROM task)
        AND (({IS_CLAIMED} AND NOT is_ahead) OR (wait_reason IS NOT NULL AND verdict IS NULL))
    UNION ALL
    SELECT attempt, started_at, ended_at, 'succeeded', cleanup, NULL, NULL, NULL, ran_on
    FROM sluicegate.endings WHERE seq = (SELECT seq FROM task) AND (state = 'Succeeded') IS TRUE
) AS attempt LEFT JOIN sluicegate.retries
    ON retries.seq = (SELECT seq FROM task) AND retries.number = attempt.number
