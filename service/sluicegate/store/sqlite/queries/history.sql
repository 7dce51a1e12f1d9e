-- Only attempts that gave no result have rows. A running or successful one is read from its task.
SELECT number, started_at, ended_at, outcome, cleanup, error, traceback
FROM tasks LEFT JOIN attempts USING (seq) WHERE id = :task_id
UNION ALL
SELECT attempt, started_at, NULL, NULL, NULL, NULL, NULL
FROM tasks CROSS JOIN live USING (seq) WHERE id = :task_id
    AND (node IS NOT NULL OR (wait_reason IS NOT NULL AND verdict IS NULL))
UNION ALL
SELECT attempt, started_at, ended_at, 'succeeded', cleanup, NULL, NULL
FROM tasks CROSS JOIN endings USING (seq) WHERE id = :task_id AND state = 'Succeeded'
