-- The records after `cut` are about to be forgotten, so the signals that no run has acted on go back
-- to the mailbox. Those came after the last record and, unless the task is held, the last attempt
-- that failed. One that was stopped from outside may have ended before it saw them.
CREATE FUNCTION rules.return_unseen_signals(task bigint, cut bigint, is_held boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    last_place bigint := (SELECT max(place) FROM sluicegate.records WHERE seq = task);
    last_failure bigint := (
        SELECT coalesce(max(ended_at), 0) FROM sluicegate.attempts WHERE seq = task AND {HAS_FAILED}
    );
    returned integer;
BEGIN
    UPDATE sluicegate.signals SET is_read = false, value = records.value FROM sluicegate.records
    WHERE records.seq = task AND place > cut AND change >= last_place
        AND (is_held OR ended_at > last_failure)
        AND signals.number = ANY (ARRAY[signal]) AND reply IS NULL;
    GET DIAGNOSTICS returned = ROW_COUNT;
    UPDATE sluicegate.journals SET unread = unread + returned WHERE seq = task AND returned > 0;
END $$;

-- Queues those of the tasks again that ended without success, and returns their ids. A task's
-- records stand, unless its undos have taken their work back.
CREATE FUNCTION rules.requeue_ended(seqs bigint[], due bigint, now bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    ids json;
    movements rules.movement[];
    keys text[];
    siblings record;
BEGIN
    WITH requeued AS (
        DELETE FROM sluicegate.endings USING sluicegate.tasks
        WHERE tasks.seq = ANY (seqs) AND endings.seq = ANY (ARRAY[tasks.seq])
            AND state <> 'Succeeded'
        RETURNING tasks.seq, id, tasks.kind, state, key, parent, claim, attempt, size, started_at,
            cleanup, CASE WHEN is_child THEN 'QueuedChild' ELSE 'Queued' END AS target,
            -2::bigint * priority - is_child::integer AS rank,
            CASE WHEN key IS NULL THEN 0 ELSE {KEY} END
                | CASE WHEN due > now THEN {TIME} ELSE 0 END AS blockers,
            CASE
                WHEN NOT is_child THEN group_name
                WHEN record IS NOT NULL
                    THEN (SELECT group_name FROM sluicegate.live WHERE seq = tasks.parent)
            END AS group_name
    ), queued AS (
        INSERT INTO sluicegate.live (seq, kind, state, blockers, rank, key, claim, attempt, size,
            run_at, started_at, parent, has_journal, retried_at, cleanup, group_name)
        SELECT seq, kind, target, blockers, rank, key, claim, attempt, size, due, started_at,
            parent,
            (SELECT true FROM sluicegate.journals WHERE seq = requeued.seq) IS TRUE, now, cleanup,
            group_name
        FROM requeued
    )
    SELECT coalesce(json_agg(id), '[]'), array_agg(seq),
        array_agg(rules.moved(kind, state, target, blockers, rank, seq, group_name)),
        array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO ids, seqs, movements, keys FROM requeued;

    PERFORM rules.return_unseen_signals(seq, 0, false), rules.count_descendants(seq, -descendants)
    FROM sluicegate.journals WHERE seq = ANY (seqs) AND has_undone;
    DELETE FROM sluicegate.records
    WHERE seq = ANY (array(
        SELECT seq FROM sluicegate.journals WHERE seq = ANY (seqs) AND has_undone
    ));

    UPDATE sluicegate.journals SET worst_cleanup = 0, has_undone = false, tree_has_undone = false
    WHERE seq = ANY (seqs);

    FOR siblings IN
        SELECT parent, record AS name, count(*) AS tasks
        FROM (
            SELECT parent, record FROM sluicegate.tasks WHERE seq = ANY (seqs) OFFSET 0
        ) AS queued
        WHERE parent IS NOT NULL GROUP BY parent, record
    LOOP
        UPDATE sluicegate.journals SET children = children + siblings.tasks
        WHERE seq = siblings.parent;
        UPDATE sluicegate.records SET unfinished = unfinished + siblings.tasks
        WHERE (seq, name, number) = (siblings.parent, siblings.name, 0);
    END LOOP;

    PERFORM rules.move(movements), rules.pass_keys(keys);
    RETURN ids;
END $$;

-- The ended tasks among these that a caller may queue again.
CREATE FUNCTION rules.retryable(ids text[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN array(
        SELECT seq FROM sluicegate.tasks WHERE id = ANY (ids) AND record IS NULL
            AND (SELECT state FROM sluicegate.endings WHERE seq = tasks.seq) <> 'Succeeded'
            AND (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = seq) IS NULL
            AND (root IS NULL
                OR (SELECT true FROM sluicegate.tasks AS top WHERE top.seq = tasks.root))
    );
END $$;

-- Notes a retry by hand of queued tasks. Several with no attempt between them add up to one.
CREATE FUNCTION rules.note_retries(seqs bigint[], step text, is_new_input boolean, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH noted AS (
        INSERT INTO sluicegate.retries
        SELECT seq, attempt + 1, now, step, is_new_input FROM sluicegate.live WHERE seq = ANY (seqs)
        ON CONFLICT (seq, number) DO UPDATE SET retried_at = now,
            from_step = coalesce(step, retries.from_step),
            has_new_input = retries.has_new_input OR is_new_input
        RETURNING seq, number
    )
    DELETE FROM sluicegate.retries USING noted
    WHERE retries.seq = ANY (ARRAY[noted.seq]) AND retries.number < noted.number - {KEPT_ATTEMPTS};
END $$;

CREATE FUNCTION rules.requeue(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[] := rules.retryable(array(SELECT jsonb_array_elements_text(body -> 'ids')));
    ids json := rules.requeue_ended(seqs, now, now);
BEGIN
    PERFORM rules.note_retries(seqs, NULL, false, now);
    RETURN ids;
END $$;
