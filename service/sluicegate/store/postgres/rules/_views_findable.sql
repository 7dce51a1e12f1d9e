CREATE TYPE rules.filter AS (
    state text, waiting text, kind text, "group" text, key text, parent text, error text,
    id_prefix text, since bigint, until bigint, roots boolean, ids text[], action text, began bigint,
    kinds text, tree bigint, namespace text
);

-- The sequence numbers of a task and of its ancestors, each between spaces.
CREATE FUNCTION rules.lineage(task bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    line text := ' ';
BEGIN
    WHILE task IS NOT NULL LOOP
        line := line || task || ' ';
        task := (SELECT parent FROM sluicegate.tasks WHERE seq = task);
    END LOOP;
    RETURN line;
END $$;

-- What a filter can ask about a task. A subquery here runs only if the filter needs it.
CREATE VIEW rules.findable AS
SELECT tasks.seq, id, tasks.kind, coalesce({SHOWN_STATE}, endings.state) AS state,
    ltrim(tasks.key) AS key, tasks.parent,
    tasks.group_name, accepted_at, ended_at, retried_at,
    sluicegate.error_type(coalesce(live.error, endings.error)) AS error_type,
    (SELECT id FROM sluicegate.tasks AS above WHERE above.seq = tasks.parent) AS parent_id,
    rules.lineage(tasks.seq) AS lineage,
    CASE WHEN live.seq IS NOT NULL AND node IS NULL THEN coalesce(
        nullif({HOLD}, ''), (SELECT reason FROM rules.waits WHERE seq = tasks.seq), 'node'
    ) WHEN {MAY_WAIT_IN_MEMORY} THEN (SELECT {RECORD_REASON} FROM sluicegate.records {FIRST_WAIT})
    END AS waiting,
    greatest(live.started_at, (SELECT max(ended_at) FROM sluicegate.attempts WHERE seq = tasks.seq))
        AS moved_at,
    (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = tasks.seq) IS NOT NULL
        AS has_failed_undo,
    (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = tasks.seq
        AND (SELECT true FROM sluicegate.live AS undoing WHERE undoing.seq = undo)
    ) IS NOT NULL AS has_live_undo
FROM sluicegate.tasks
    LEFT JOIN sluicegate.live ON live.seq = ANY (ARRAY[tasks.seq])
    LEFT JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq]);

CREATE FUNCTION rules.matching(asked rules.filter, seqs bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN array(SELECT seq FROM rules.findable AS task WHERE seq = ANY (seqs) AND {MATCHES});
END $$;
