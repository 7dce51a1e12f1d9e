QUERY (after text, most integer)
RETURNS (name text, queued bigint, running bigint, waiting bigint) AS
SELECT group_name, sum(queued), sum(running), sum(tasks - queued - running)
FROM sluicegate.group_lanes WHERE group_name > :after
GROUP BY group_name ORDER BY group_name LIMIT :most
