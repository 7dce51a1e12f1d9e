-- The next chunks of a task's output, within the byte budget. The first always fits.
QUERY (task bigint, after integer, most integer)
RETURNS (number integer, attempt integer, value text) AS
SELECT number, attempt, value FROM sluicegate.chunks
WHERE seq = :task AND number > :after AND number <= :after + :most AND (
    number = :after + 1 OR bytes <= {BYTE_BUDGET} + coalesce(
        (SELECT bytes FROM sluicegate.chunks WHERE seq = :task AND number = :after), 0
    )
)
