-- A prune may take roots that are past their kind's retention, and children that restarts have left
-- behind. But a failed undo is work that someone still has to do, so it keeps the tasks above it.
-- There may be any number of those, so a search notes the ones that it passes, and later ones skip
-- them: a root by `is_kept`, and children by their parent's `kept_to`.

CREATE TEMP VIEW ended_roots AS
SELECT seq, ended_at, retention,
    EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = endings.seq) AS has_failed_undo
FROM kinds CROSS JOIN endings INDEXED BY endings_by_kind_and_time USING (kind)
WHERE NOT is_child AND NOT is_kept;

CREATE TEMP VIEW first_detached AS
SELECT tasks.seq, parent,
    EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = tasks.seq) AS has_failed_undo
FROM journals INDEXED BY journals_detached
    CROSS JOIN tasks ON parent = journals.seq AND tasks.seq > kept_to AND tasks.seq <= detached_to
WHERE detached_to > kept_to AND pruned_id IS NULL LIMIT {PASSED_AT_ONCE};

-- Fills `prunable` with some of the tasks that a prune may take, with the roots first.
CREATE TEMP TABLE prunable (seq);
CREATE TEMP VIEW find_prunable (now, most) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER find_prunable INSTEAD OF INSERT ON find_prunable BEGIN
    INSERT INTO note_kept SELECT new.now WHERE EXISTS (SELECT 1 FROM failed_undos);

    DELETE FROM prunable;
    INSERT INTO prunable SELECT seq FROM (
        SELECT * FROM ended_roots WHERE ended_at <= new.now - retention LIMIT {PASSED_AT_ONCE}
    ) WHERE NOT has_failed_undo
    UNION ALL SELECT seq FROM first_detached WHERE NOT has_failed_undo LIMIT new.most;
END;

CREATE TEMP VIEW note_kept (now) AS SELECT NULL;

CREATE TEMP TRIGGER note_kept INSTEAD OF INSERT ON note_kept BEGIN
    UPDATE endings SET is_kept = 1 WHERE seq IN (
        SELECT seq FROM (
            SELECT * FROM ended_roots WHERE ended_at <= new.now - retention LIMIT {PASSED_AT_ONCE}
        ) WHERE has_failed_undo
    );
    UPDATE journals SET kept_to = last_kept FROM (
        SELECT parent, coalesce(min(seq) FILTER (WHERE NOT has_failed_undo) - 1, max(seq)) AS last_kept
        FROM first_detached GROUP BY parent HAVING max(has_failed_undo)
    ) WHERE seq = parent AND kept_to < last_kept;
END;

-- Lets searches look again at a task and its children, as an undo under it has run again.
CREATE TEMP VIEW stop_keeping (seq) AS SELECT NULL;

CREATE TEMP TRIGGER stop_keeping INSTEAD OF INSERT ON stop_keeping BEGIN
    UPDATE journals SET kept_to = 0 WHERE seq = new.seq AND kept_to > 0;
    UPDATE endings SET is_kept = 0 WHERE seq = new.seq AND is_kept;
END;
