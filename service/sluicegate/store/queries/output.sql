-- The next chunks of a task's output that are kept, within the byte budget. The first always fits.
QUERY (task bigint, after integer, most integer)
RETURNS (number integer, attempt integer, value text) AS
SELECT number, attempt, value FROM (
    SELECT number AS first, bytes - {VALUE_BYTES} AS bytes_before FROM sluicegate.chunks
    WHERE seq = :task AND number > :after ORDER BY number LIMIT 1
) AS next CROSS JOIN sluicegate.chunks
WHERE seq = :task AND number >= first AND number < first + :most
    AND (number = first OR bytes <= {BYTE_BUDGET} + bytes_before)
