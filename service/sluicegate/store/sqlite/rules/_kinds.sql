-- Brings `kinds` up to date after a node has joined or gone. The longest retention wins, and any
-- node's hook counts. A value is lowered only while some node runs the kind, so that a web process
-- cannot shorten the retention of workers that are restarting.
CREATE TEMP VIEW agree_on_kinds (unused) AS SELECT NULL;

CREATE TEMP TRIGGER agree_on_kinds INSTEAD OF INSERT ON agree_on_kinds BEGIN
    INSERT INTO kinds (kind, retention, has_done_hook)
    SELECT value, max(retention), max(has_done_hook) FROM nodes, json_each(declared) GROUP BY value
    ON CONFLICT (kind) DO UPDATE SET (retention, has_done_hook) = (
        SELECT max(excluded.retention, kinds.retention * is_idle),
            max(excluded.has_done_hook, kinds.has_done_hook * is_idle)
        FROM (SELECT NOT EXISTS (SELECT 1 FROM node_kinds WHERE kind = kinds.kind) AS is_idle)
    );
END;
