QUERY (wanted text) RETURNS (is_known boolean) AS
SELECT EXISTS (SELECT 1 FROM sluicegate.lanes WHERE kind = :wanted)
    OR EXISTS (SELECT 1 FROM sluicegate.node_kinds WHERE kind = :wanted)
    OR EXISTS (SELECT 1 FROM sluicegate.limits WHERE is_group = false AND name = :wanted)
