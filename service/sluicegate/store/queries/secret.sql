QUERY () RETURNS (secret text) AS
SELECT secret FROM sluicegate.secrets
