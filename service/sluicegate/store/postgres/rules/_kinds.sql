-- Brings `kinds` up to date after a node has joined or gone. The longest retention wins, and any
-- node's hook counts. A value is lowered only while some node runs the kind, so that a web process
-- cannot shorten the retention of workers that are restarting.
CREATE FUNCTION rules.agree_on_kinds() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sluicegate.kinds (kind, retention, has_done_hook)
    SELECT kind, max(retention), bool_or(has_done_hook)
    FROM sluicegate.nodes, unnest(declared) AS kind GROUP BY kind
    ON CONFLICT (kind) DO UPDATE SET (retention, has_done_hook) = (
        SELECT greatest(excluded.retention, CASE WHEN is_idle THEN kinds.retention END),
            excluded.has_done_hook OR (is_idle AND kinds.has_done_hook)
        FROM (
            SELECT NOT EXISTS (SELECT FROM sluicegate.node_kinds WHERE kind = kinds.kind)
        ) AS found (is_idle)
    );
END $$;
