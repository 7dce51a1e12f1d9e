-- What the nodes' code declares. A kind has several rows only if its nodes differ.
QUERY () RETURNS (
    kind text, max_running integer, max_starts integer, period bigint, group_limit integer
) AS
SELECT DISTINCT kind, max_running, max_starts, period, (SELECT group_limit FROM sluicegate.store)
FROM sluicegate.node_kinds
