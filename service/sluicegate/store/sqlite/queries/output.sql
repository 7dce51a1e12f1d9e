-- The next chunks of a task's output, within the byte budget. The first always fits.
SELECT number, attempt, value FROM chunks
WHERE seq = :task AND number > :after AND number <= :after + :most AND (
    number = :after + 1 OR bytes <= {BYTE_BUDGET} + coalesce(
        (SELECT bytes FROM chunks WHERE seq = :task AND number = :after), 0
    )
)
