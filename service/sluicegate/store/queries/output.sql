-- The next chunks of a task's output that are kept, within the byte budget. The first always fits.
QUERY (task bigint, after integer, most integer)
RETURNS (number integer, attempt integer, value text) AS
WITH next AS (
    SELECT number AS first, bytes - {VALUE_BYTES} AS bytes_before FROM sluicegate.chunks
    WHERE seq = :task AND number > :after ORDER BY number LIMIT 1
)
SELECT number, attempt, value FROM sluicegate.chunks
WHERE seq = :task AND number > :after AND number < (SELECT first FROM next) + :most AND (
    number = (SELECT first FROM next) OR bytes <= {BYTE_BUDGET} + (SELECT bytes_before FROM next)
)
