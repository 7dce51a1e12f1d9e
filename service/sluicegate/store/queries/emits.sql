-- For each durable call, how many chunks of one attempt follow it, and how far the output had got.
QUERY (task bigint, of_attempt integer)
RETURNS (anchor text, emits bigint, chunks integer, size integer) AS
SELECT anchor, count(*) FILTER (WHERE attempt = :of_attempt), max(number), max(bytes)
FROM sluicegate.chunks WHERE seq = :task GROUP BY anchor
