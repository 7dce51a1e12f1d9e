-- The order lets PostgreSQL use the index, as its planner may not scan a table.
QUERY () RETURNS (metric text, kind text, label text, bucket text, events bigint, micros bigint) AS
SELECT metric, kind, label, bucket, events, micros FROM sluicegate.totals ORDER BY 1, 2, 3, 4
