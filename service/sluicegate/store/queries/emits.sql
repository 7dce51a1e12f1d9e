-- For each durable call since the last restart, how many chunks of one attempt follow it, and how
-- far the output had got. One row also has how far it had got at that restart.
QUERY (task bigint, of_attempt integer)
RETURNS (anchor text, emits bigint, chunks integer, size bigint, earlier_size bigint) AS
SELECT anchor, count(*) FILTER (WHERE attempt = :of_attempt AND number > earlier_chunks),
    max(number), max(bytes), max(bytes) FILTER (WHERE number = earlier_chunks)
FROM sluicegate.journals CROSS JOIN sluicegate.chunks
WHERE journals.seq = :task AND chunks.seq = :task AND number >= earlier_chunks GROUP BY anchor
