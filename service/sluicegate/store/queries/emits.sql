-- For each durable call since the last restart, how many chunks of one attempt follow it, and how
-- far the output had got. One row also has how far it had got at that restart.
QUERY (task bigint, of_attempt integer)
RETURNS (anchor text, emits bigint, chunks integer, size bigint, earlier_size bigint) AS
WITH restart AS (SELECT earlier_chunks FROM sluicegate.journals WHERE seq = :task)
SELECT anchor, count(*) FILTER (WHERE attempt = :of_attempt AND number > (SELECT * FROM restart)),
    max(number), max(bytes), max(bytes) FILTER (WHERE number = (SELECT * FROM restart))
FROM sluicegate.chunks WHERE seq = :task AND number >= (SELECT * FROM restart) GROUP BY anchor
