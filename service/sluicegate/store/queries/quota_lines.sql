-- How many steps wait in each line.
QUERY () RETURNS (line text, steps bigint) AS
SELECT line, (SELECT count(*) FROM sluicegate.records WHERE quota_line = line AND {IS_IN_LINE})
FROM sluicegate.quota_lines
